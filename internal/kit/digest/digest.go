// Package digest is the one hash behind every derived key, id and fingerprint.
// Its output is stored, so it can never change.
package digest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// Sum is SHA-256 over the domain and the parts. Each is preceded by its length
// in four big-endian bytes, so that no two lists share an input.
func Sum(domain string, parts ...string) [sha256.Size]byte {
	buf := appendPart(make([]byte, 0, 256), domain)
	for _, part := range parts {
		buf = appendPart(buf, part)
	}
	return sha256.Sum256(buf)
}

// Hex is the first 16 bytes of Sum in lower-case hexadecimal.
func Hex(domain string, parts ...string) string {
	sum := Sum(domain, parts...)
	return hex.EncodeToString(sum[:16])
}

func appendPart(buf []byte, part string) []byte {
	return append(binary.BigEndian.AppendUint32(buf, uint32(len(part))), part...)
}
