package task

import "bytes"

// Sent describes the bytes of an HTTP request. It is never stored, and only serves to
// recognise a record from schema version 1 or 2, whose fingerprint is that of the bytes.
// A new key has only [Stored.Content], so that no request matches it by its bytes.
type Sent struct {
	Fingerprint []byte
	// Bodiless is set if no body was read. A form that outer middleware has parsed
	// leaves none, so such bytes do not tell one form from another.
	Bodiless bool
}

// Stored is the fingerprints of a key, or of a proxy's call. Either may be nil.
type Stored struct {
	Fingerprint []byte
	// Content is that of an HTTP request's content.
	Content []byte
}

// Differs reports whether the record is for other content. nil, on either side, matches any.
func (s Stored) Differs(fingerprint []byte) bool {
	known := s.Content
	if known == nil {
		known = s.Fingerprint
	}
	return known != nil && fingerprint != nil && !bytes.Equal(known, fingerprint)
}

// HasBytesOf reports whether the record was stored for the very bytes of an HTTP request.
func (s Stored) HasBytesOf(sent *Sent) bool {
	if sent == nil || sent.Bodiless && s.Content != nil {
		return false
	}
	return bytes.Equal(s.Fingerprint, sent.Fingerprint)
}
