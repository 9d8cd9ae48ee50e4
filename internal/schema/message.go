package schema

import (
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"time"
)

// Message is a NATS message, whole.
type Message struct {
	Subject string
	Header  map[string][]string
	Payload []byte

	// Where an incoming message was stored.
	Stream   string
	Sequence uint64
	StoredAt time.Time
}

// Size is the bytes of the subject, the headers and the payload.
func (m *Message) Size() int {
	size := len(m.Subject) + len(m.Payload)
	for name, values := range m.Header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	return size
}

const envelopeVersion = 1

// Envelope is the subject and headers as bytes, since they may hold what a text
// column refuses. After a version byte come the subject and each name and
// value, every one behind its length as a varint.
func (m *Message) Envelope() []byte {
	put := func(b []byte, s string) []byte { return append(binary.AppendUvarint(b, uint64(len(s))), s...) }
	b := put(append(make([]byte, 0, 256), envelopeVersion), m.Subject)
	names := slices.AppendSeq(make([]string, 0, 8), maps.Keys(m.Header))
	slices.Sort(names)
	for _, name := range names {
		for _, value := range m.Header[name] {
			b = put(put(b, name), value)
		}
	}
	return b
}

var errEnvelope = errors.New("a stored message has a damaged envelope, or one from a later release")

// OpenEnvelope sets the subject and the headers from what [Message.Envelope] wrote.
func (m *Message) OpenEnvelope(b []byte) error {
	if len(b) == 0 || b[0] != envelopeVersion {
		return errEnvelope
	}
	var parts []string
	for b = b[1:]; len(b) > 0; {
		length, n := binary.Uvarint(b)
		if n <= 0 || length > uint64(len(b)-n) {
			return errEnvelope
		}
		end := n + int(length)
		parts, b = append(parts, string(b[n:end])), b[end:]
	}
	if len(parts)%2 != 1 {
		return errEnvelope
	}
	m.Subject, m.Header = parts[0], make(map[string][]string, len(parts)/2)
	for i := 1; i < len(parts); i += 2 {
		m.Header[parts[i]] = append(m.Header[parts[i]], parts[i+1])
	}
	return nil
}
