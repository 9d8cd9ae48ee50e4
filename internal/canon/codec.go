package canon

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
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
// alike: a BOM is skipped, 1.0 fills an integer, and of two members that fill one
// field the same one wins in either order.
func (Codec) Unmarshal(data []byte, v any) error {
	if raw, ok := v.(*[]byte); ok {
		*raw = bytes.Clone(data) // The original may yet be parked.
		return nil
	}
	if _, ok := v.(*struct{}); ok && len(data) == 0 {
		return nil
	}
	t := reflect.TypeOf(v)
	if t == nil {
		return json.Unmarshal(data, v) // For its error.
	}
	data = TrimBOM(data)
	if hasRivalMembers(data, t) {
		if canonical, err := JSON(data); err == nil {
			data = canonical
		}
	}
	err := decodeExactly(data, v)
	for _, insideDecoders := range [...]bool{false, true} {
		if _, wrongType := errors.AsType[*json.UnmarshalTypeError](err); wrongType {
			err = decodeExactly(respellIntegers(data, t, insideDecoders), v)
		}
	}
	return err
}
