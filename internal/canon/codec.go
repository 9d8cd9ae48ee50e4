package canon

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
)

// Encoding is a handler's way to write payloads and results: [Codec], or a user's.
type Encoding interface {
	Marshal(v any) ([]byte, error)
	Unmarshal(data []byte, v any) error
}

type encodingKey struct{}

// WithEncoding returns a context for a handler that has this encoding.
func WithEncoding(ctx context.Context, e Encoding) context.Context {
	return context.WithValue(ctx, encodingKey{}, e)
}

// EncodingFor returns the encoding of the handler of ctx, except for a []byte, which
// is encoded already.
func EncodingFor(ctx context.Context, value any) Encoding {
	e, ok := ctx.Value(encodingKey{}).(Encoding)
	if _, raw := value.([]byte); raw || !ok {
		return Codec{}
	}
	return e
}

// ErrNoResult means that a task gave no result to a reader that needs one.
var ErrNoResult = errors.New("its handler gave none; ask for a struct{} if you need none")

// ReadResult decodes a task's result. Under a user's encoding, no bytes may be a value.
func ReadResult[T any](e Encoding, result []byte, into *T) error {
	if len(result) == 0 && NeedsResult[T](e) {
		return ErrNoResult
	}
	switch any(into).(type) {
	case *struct{}:
		return nil
	case *[]byte, *any:
		if len(result) == 0 {
			return nil
		}
	}
	return e.Unmarshal(result, into)
}

// NeedsResult reports whether no bytes are no value of T.
func NeedsResult[T any](e Encoding) bool {
	switch any((*T)(nil)).(type) {
	case *struct{}, *[]byte, *any:
		return false
	}
	_, isJSON := e.(Codec)
	return isJSON
}

// Codec is the default encoding of payloads and results: JSON, with []byte
// passed through as it is.
type Codec struct{}

// Marshal encodes v, or returns the [Loss] that its JSON would have.
func (Codec) Marshal(v any) ([]byte, error) {
	if raw, ok := v.([]byte); ok {
		return raw, nil
	}
	return send(v)
}

// Unmarshal decodes data into v, unless it was plainly meant for another type: it is
// null, or its members are misnamed.
func (Codec) Unmarshal(data []byte, v any) error {
	if err := Decode(data, v); err != nil {
		return err
	}
	if t := reflect.TypeOf(v).Elem(); isNull(TrimBOM(data)) && needsValue(t) {
		return fmt.Errorf("it is null, which would be read as an empty %s", t)
	}
	return nil
}

// Decode is [Codec.Unmarshal], but takes null for any type. Spellings that share a
// fingerprint decode alike: a BOM is skipped, 1.0 fills an integer, and of two members
// that fill one field the same one wins in either order.
func Decode(data []byte, v any) error {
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
	if err != nil {
		return err
	}
	return findMisnamed(data, t)
}
