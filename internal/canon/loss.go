package canon

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"time"
)

// Loss is a part of a value that would not come back from its JSON.
//
// These are no loss: a field tagged "-", a lock or a function, the difference between
// nil and empty, and the Go type of what an interface holds. A type with both JSON
// methods of its own is taken at its word, unless it decodes to what encodes otherwise.
type Loss struct {
	// Type is the type of the value, and Path leads from it to the part, in Go's names.
	Type   reflect.Type
	Path   string
	reason string
}

const (
	adviceCopy       = "store the fields that you need in a struct of your own, or an SDK's raw JSON as a json.RawMessage"
	reasonUnexported = "it is not exported; export it, or tag it `json:\"-\"` if it need not be stored. If the type is not yours, " + adviceCopy
	reasonShadowed   = "another field has its JSON name; give each its own"
	reasonNoAddress  = "its type is encoded by a method of its pointer; hold it by a pointer"
	reasonEmbedded   = "the embedded %s encodes the whole struct; give that field a name"
	reasonChanged    = "it decodes to another value; " + adviceCopy
	reasonUnreadable = "it does not decode (%v); " + adviceCopy
	reasonBadText    = "it is not valid UTF-8; store it as a []byte, or mend it with strings.ToValidUTF8"
)

func (l *Loss) Error() string {
	return fmt.Sprintf("%s%s would be lost in storage: %s", l.Type, l.Path, l.reason)
}

func (l *Loss) under(step string) *Loss {
	l.Path = step + l.Path
	return l
}

// in makes the error for a value of type t, which is nil if there is no loss.
func (l *Loss) in(t reflect.Type) error {
	if l == nil {
		return nil
	}
	l.Type = t
	return l
}

// unstored is the loss of a field of t that is not in its JSON.
func unstored(t reflect.Type, f reflect.StructField) *Loss {
	loss := &Loss{Path: "." + f.Name, reason: reasonUnexported}
	switch {
	case f.IsExported() && !f.Anonymous:
		loss.reason = reasonShadowed
	case encodesItself(t) && decodesItself(t):
		loss.reason = reasonNoAddress
	}
	return loss
}

// Store encodes a value that [Load] will read as a T. With a [Loss], it returns the
// JSON of the rest.
func Store[T any](value T) ([]byte, error) {
	t := reflect.TypeFor[T]()
	given := addressed(reflect.ValueOf(value))
	if t.Kind() == reflect.Interface {
		given = reflect.ValueOf(new(value)).Elem()
	}
	data, err := encodeValue(given)
	if err != nil || isSafe(t, value, data) {
		return data, err
	}
	back, err := Load[T](data)
	if err != nil {
		return data, cmp.Or(compare(given, unread), &Loss{reason: fmt.Sprintf(reasonUnreadable, err)}).in(t)
	}
	return data, compare(given, reflect.ValueOf(&back).Elem()).in(t)
}

// send encodes a value that its receiver may read as another type, so that it need
// not decode into its own.
func send(value any) ([]byte, error) {
	if value == nil {
		return []byte("null"), nil
	}
	given := addressed(reflect.ValueOf(value))
	data, err := encodeValue(given)
	if err != nil || isSafe(given.Type(), value, data) {
		return data, err
	}
	if err := compare(given, unread).in(given.Type()); err != nil {
		return nil, err
	}
	return data, nil
}

var addressCache typeCache[bool]

// addressed gives a value an address if it has a part, such as a big.Int, that
// encoding/json would otherwise write as {}. Any other keeps the JSON that
// json.Marshal gives it, which its receivers and its fingerprints know.
func addressed(v reflect.Value) reflect.Value {
	needsAddress := v.IsValid() && v.Kind() != reflect.Pointer && addressCache.get(v.Type(), func(t reflect.Type) bool {
		return anyPart(t, func(t reflect.Type) bool {
			return t.Kind() == reflect.Struct && len(fieldsOf(t)) == 0 && encodesItself(t) && !usesOwnEncoder(reflect.Zero(t))
		})
	})
	if !needsAddress {
		return v
	}
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

// isSafe looks for the character that encoding/json writes in place of invalid UTF-8.
func isSafe(t reflect.Type, value any, encoded []byte) bool {
	return (!mayLose(t) || isUntyped(value, 0)) && !bytes.Contains(encoded, []byte(`\ufffd`))
}

// isUntyped reports a value that has only what JSON decodes to where it is given no type, and ints.
func isUntyped(value any, depth int) bool {
	isTyped := func(part any) bool { return depth == MaxDepth || !isUntyped(part, depth+1) }
	switch value := value.(type) {
	case nil, bool, string, float64, int, int64:
		return true
	case []any:
		return !slices.ContainsFunc(value, isTyped)
	case map[string]any:
		for _, member := range value {
			if isTyped(member) {
				return false
			}
		}
		return true
	}
	return false
}

// AlwaysLost returns the [Loss] of a struct type that has data and stores none of it.
func AlwaysLost(t reflect.Type) error {
	s := pointee(t)
	if s.Kind() != reflect.Struct || len(fieldsOf(s)) > 0 || encodesItself(s) || decodesItself(s) {
		return nil
	}
	for _, f := range unstoredFields(s) {
		return unstored(s, f).in(t)
	}
	return nil
}

var lossCache typeCache[bool]

// mayLose is false for the types that most programs use, and for them nothing is compared.
func mayLose(t reflect.Type) bool {
	return lossCache.get(t, func(t reflect.Type) bool {
		return anyPart(t, func(t reflect.Type) bool {
			switch {
			case isKnownToLast(t):
				return false
			case t.Kind() == reflect.Interface, encodesItself(t), decodesItself(t):
				return true
			}
			return t.Kind() == reflect.Struct && len(unstoredFields(t)) > 0
		})
	})
}

func isKnownToLast(t reflect.Type) bool {
	return t == reflect.TypeFor[time.Time]() || t == reflect.TypeFor[json.RawMessage]()
}

// isMachinery reports a type that is no part of a value. AWS's SDK has a Metadata in
// each of its outputs, about the HTTP exchange.
func isMachinery(t reflect.Type) bool {
	isAWSMetadata := t.PkgPath() == "github.com/aws/smithy-go/middleware" && t.Name() == "Metadata"
	return t.Kind() == reflect.Func || t.Kind() == reflect.Chan || t.PkgPath() == "sync" || isAWSMetadata
}

// holdsData is also false for the response's headers, which some SDKs embed unexported.
func holdsData(f reflect.StructField) bool {
	isHeader := f.Anonymous && !f.IsExported() && f.Type.ConvertibleTo(reflect.TypeFor[map[string][]string]())
	return !isMachinery(pointee(f.Type)) && !isHeader && !isLeftOut(f) && f.Name != "_" && f.Type.Size() > 0
}

// isProtobufState reports a field that the protobuf runtime keeps in a message of
// type t. The opaque API also hides the message's own fields, under a prefix.
func isProtobufState(t reflect.Type, f reflect.StructField) bool {
	_, isMessage := reflect.PointerTo(t).MethodByName("ProtoReflect")
	return isMessage && !f.Anonymous && slices.Contains([]string{"state", "sizeCache", "unknownFields", "extensionFields", "weakFields"}, f.Name)
}

var unstoredCache typeCache[[]reflect.StructField]

// unstoredFields returns the fields of a struct that hold data and are not in its
// JSON, with those of the structs that it embeds.
func unstoredFields(t reflect.Type) []reflect.StructField {
	return unstoredCache.get(t, func(t reflect.Type) []reflect.StructField { return unstoredBelow(t, nil, fieldsOf(t)) })
}

func unstoredBelow(t reflect.Type, index []int, stored []field) (fields []reflect.StructField) {
	for f := range t.Fields() {
		f.Index = slices.Concat(index, f.Index)
		isAt := func(s field) bool { return slices.Equal(s.index, f.Index) }
		isBelow := func(s field) bool {
			return len(s.index) > len(f.Index) && slices.Equal(s.index[:len(f.Index)], f.Index)
		}
		switch {
		case !holdsData(f), isProtobufState(t, f), slices.ContainsFunc(stored, isAt):
		case slices.ContainsFunc(stored, isBelow):
			fields = append(fields, unstoredBelow(pointee(f.Type), f.Index, stored)...)
		case embedsStruct(f) && !hasData(pointee(f.Type)):
		default:
			fields = append(fields, f)
		}
	}
	return fields
}

// hasData is false for a struct whose fields are all left out on purpose, as an SDK's
// record of the HTTP response is.
func hasData(t reflect.Type) bool {
	return slices.ContainsFunc(slices.Collect(t.Fields()), func(f reflect.StructField) bool { return holdsData(f) && !isProtobufState(t, f) })
}
