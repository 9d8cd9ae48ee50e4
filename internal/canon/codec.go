package canon

import (
	"bytes"
	"encoding/json"
	"errors"
)

// Codec is the default encoding of payloads and results: JSON, with []byte
// passed through as it is.
type Codec struct{}

// Marshal encodes v.
func (Codec) Marshal(v any) ([]byte, error) {
	if raw, ok := v.([]byte); ok {
		return raw, nil
	}
	return json.Marshal(v)
}

// Unmarshal decodes data into v. Spellings that share a fingerprint decode
// alike: a BOM is skipped, and 1.0 fills an integer.
func (Codec) Unmarshal(data []byte, v any) error {
	if raw, ok := v.(*[]byte); ok {
		*raw = bytes.Clone(data) // The original may yet be parked.
		return nil
	}
	if _, ok := v.(*struct{}); ok && len(data) == 0 {
		return nil
	}
	err := json.Unmarshal(TrimBOM(data), v)
	if _, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if canonical, cerr := JSON(data); cerr == nil {
			return json.Unmarshal(canonical, v)
		}
	}
	return err
}
