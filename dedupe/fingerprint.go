package dedupe

import (
	"encoding/hex"

	"github.com/semel/semel/internal/canon"
)

// Fingerprint stands for the content that a key was used for. Fingerprints can
// be compared with ==. The inbox takes the zero Fingerprint to match any, which
// gives up the report of a key that is reused.
type Fingerprint struct{ sum string }

// FingerprintOf returns the fingerprint that a worker gives a message.
//
// A JSON payload counts by its value: member order, white space, escapes, a BOM
// and the spelling of numbers make no difference. Any other counts byte for
// byte. If fields are named, as dotted paths, only they count; a payload that
// has none of them counts whole.
func FingerprintOf(subject string, payload []byte, fields ...string) Fingerprint {
	sum, _ := canon.Fingerprint(subject, payload, fields...) // The error only says that it is not JSON.
	return Fingerprint{sum: string(sum)}
}

// String is the fingerprint in hexadecimal, as it is stored: a version byte and
// a SHA-256.
func (f Fingerprint) String() string { return hex.EncodeToString([]byte(f.sum)) }
