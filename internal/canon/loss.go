package canon

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"time"
)

// Loss is a part of a value that would not come back from its JSON.
type Loss struct {
	// Type is the type of the value, and Path leads from it to the part, in Go's names.
	Type reflect.Type
	Path string
	// Whole is set if the part is in a struct of which nothing at all is stored.
	Whole  bool
	reason string
}

const (
	reasonUnexported = "it is not exported; export it, or tag it `json:\"-\"` if it need not be stored"
	reasonShadowed   = "another field has its JSON name; give each its own"
	reasonChanged    = "it decodes to another value; store the fields that you need in a struct of your own, or an SDK's raw JSON as a json.RawMessage"
	reasonBadText    = "it is not valid UTF-8; store it as a []byte"
)

func (l *Loss) Error() string {
	return fmt.Sprintf("%s%s would be lost in storage: %s", l.Type, l.Path, l.reason)
}

func (l *Loss) under(step string) *Loss {
	if l != nil {
		l.Path = step + l.Path
	}
	return l
}

// Lost returns what of a value would not come back from encoded, its JSON, or nil.
// A loss of a whole value is named before any other.
//
// These are no loss: a field tagged "-", a lock or a function, the difference between
// nil and empty, and the Go type of what an interface holds. A type with both JSON
// methods of its own is taken at its word, if it encodes the same way twice.
func Lost[T any](value T, encoded []byte) *Loss {
	t := reflect.TypeFor[T]()
	if isSafe(t, encoded) {
		return nil
	}
	return roundTrip(reflect.ValueOf(new(value)).Elem(), encoded).in(t)
}

// LostInSending is Lost for a value that its receiver may read as another type, so
// that it need not decode into its own.
func LostInSending(value any, encoded []byte) *Loss {
	_, isRaw := value.([]byte)
	if value == nil || isRaw || isSafe(reflect.TypeOf(value), encoded) {
		return nil
	}
	return lostOfOwnType(reflect.ValueOf(value), encoded, true).in(reflect.TypeOf(value))
}

// isSafe looks for the character that encoding/json writes in place of invalid UTF-8.
func isSafe(t reflect.Type, encoded []byte) bool {
	return !mayLose(t) && !bytes.Contains(encoded, []byte(`\ufffd`))
}

func (l *Loss) in(t reflect.Type) *Loss {
	if l != nil {
		l.Type = t
	}
	return l
}

// AlwaysLost returns the loss of a struct type that has data and stores none of it.
func AlwaysLost(t reflect.Type) *Loss { return alwaysLostCache.get(t, findAlwaysLost) }

var alwaysLostCache typeCache[*Loss]

func findAlwaysLost(t reflect.Type) *Loss {
	s := pointee(t)
	if s.Kind() != reflect.Struct || len(fieldsOf(s)) > 0 || encodesItself(s) || keepsOwnState(s) {
		return nil
	}
	for f := range s.Fields() {
		if !f.IsExported() && holdsData(f) && f.Type.Size() > 0 {
			return &Loss{Type: t, Path: "." + f.Name, Whole: true, reason: reasonUnexported}
		}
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

// keepsOwnState reports a type whose unexported fields are its own affair: one that
// decodes itself, or a protobuf message.
func keepsOwnState(t reflect.Type) bool {
	_, isProtobuf := reflect.PointerTo(t).MethodByName("ProtoReflect")
	return isProtobuf || decodesItself(t)
}

func holdsData(f reflect.StructField) bool {
	t := pointee(f.Type)
	isMachinery := t.Kind() == reflect.Func || t.Kind() == reflect.Chan || t.PkgPath() == "sync"
	return !isMachinery && !isLeftOut(f) && f.Name != "_"
}

var unstoredCache typeCache[[]reflect.StructField]

// unstoredFields returns the fields of a struct that hold data and are not in its
// JSON, with those of the structs that it embeds.
func unstoredFields(t reflect.Type) []reflect.StructField {
	return unstoredCache.get(t, func(t reflect.Type) []reflect.StructField {
		if keepsOwnState(t) {
			return nil
		}
		return unstoredBelow(t, nil, fieldsOf(t))
	})
}

func unstoredBelow(t reflect.Type, index []int, stored []field) (fields []reflect.StructField) {
	for f := range t.Fields() {
		f.Index = slices.Concat(index, f.Index)
		isAt := func(s field) bool { return slices.Equal(s.index, f.Index) }
		isBelow := func(s field) bool {
			return len(s.index) > len(f.Index) && slices.Equal(s.index[:len(f.Index)], f.Index)
		}
		switch {
		case !holdsData(f), slices.ContainsFunc(stored, isAt):
		case !slices.ContainsFunc(stored, isBelow):
			fields = append(fields, f)
		case !keepsOwnState(pointee(f.Type)):
			fields = append(fields, unstoredBelow(pointee(f.Type), f.Index, stored)...)
		}
	}
	return fields
}
