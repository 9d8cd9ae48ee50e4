package canon

import (
	"bytes"
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"unicode/utf8"
)

// unread stands for the value that comes back, where the reader's type is not known.
// Only what the encoding leaves out can then be found.
var unread reflect.Value

// compare returns the first part of given that is not in back, which its JSON decodes to.
func compare(given, back reflect.Value) *Loss {
	t := given.Type()
	switch {
	case isKnownToLast(t), isMachinery(t):
		return nil
	case usesOwnEncoder(given) && !back.IsValid():
		return hiddenByEmbedded(given)
	case usesOwnEncoder(given) && decodesItself(t):
		if !comesBack(given, back) {
			return &Loss{reason: reasonChanged}
		}
		return hiddenByEmbedded(given)
	case decodesItself(t) && !back.IsValid():
		back = roundTrip(given) // Such a type is made to be read as itself.
	}
	switch t.Kind() {
	case reflect.Pointer:
		if given.IsNil() {
			return nil // A decoder of its own may fill in a default.
		}
		return compare(given.Elem(), elemOrZero(back))
	case reflect.Interface:
		return compareHeld(given, back)
	case reflect.Struct:
		return compareStructs(given, back)
	case reflect.Slice, reflect.Array:
		return compareLists(given, back)
	case reflect.Map:
		return compareMaps(given, back)
	case reflect.String:
		return compareStrings(given, back)
	}
	return lossUnless(!back.IsValid() || given.Equal(back))
}

func elemOrZero(pointer reflect.Value) reflect.Value {
	switch {
	case !pointer.IsValid():
		return unread
	case pointer.IsNil():
		return reflect.New(pointer.Type().Elem()).Elem()
	}
	return pointer.Elem()
}

func fieldOrZero(v reflect.Value, index []int) reflect.Value {
	if !v.IsValid() {
		return unread
	}
	value, err := v.FieldByIndexErr(index)
	if err != nil { // It is behind an embedded pointer that is nil.
		return reflect.Zero(v.Type().FieldByIndex(index).Type)
	}
	return value
}

func isBlank(v reflect.Value) bool {
	hasLength := v.Kind() == reflect.Map || v.Kind() == reflect.Slice
	return !v.IsValid() || v.IsZero() || hasLength && v.Len() == 0
}

func lossUnless(same bool) *Loss {
	if same {
		return nil
	}
	return &Loss{reason: reasonChanged}
}

// usesOwnEncoder has encoding/json's rule: a method of the pointer counts only where
// the value has an address.
func usesOwnEncoder(v reflect.Value) bool {
	t := v.Type()
	if !encodesItself(t) {
		return false
	}
	return v.CanAddr() || t.Implements(reflect.TypeFor[json.Marshaler]()) || t.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

func encodeValue(v reflect.Value) ([]byte, error) {
	if !v.CanInterface() {
		return []byte("null"), nil // An unexported struct that is embedded under a name.
	}
	if v.CanAddr() {
		v = v.Addr()
	}
	return json.Marshal(v.Interface())
}

// roundTrip returns what a value's JSON decodes to as its own type, or else unread.
func roundTrip(given reflect.Value) reflect.Value {
	back := reflect.New(given.Type())
	encoded, err := encodeValue(given)
	if err != nil || decodeExactly(encoded, back.Interface()) != nil {
		return unread
	}
	return back.Elem()
}

// comesBack compares two values by their JSON. That says nothing of one which is
// written anew each time, as a cipher's is, so such a value is taken at its word.
func comesBack(given, back reflect.Value) bool {
	return encodeAlike(given, back) || !encodeAlike(given, given)
}

func encodeAlike(first, second reflect.Value) bool {
	a, errA := encodeValue(first)
	b, errB := encodeValue(second)
	switch {
	case errA != nil || errB != nil:
		return errA != nil && errB != nil
	case bytes.Equal(a, b):
		return true
	}
	a, errA = JSON(a)
	b, errB = JSON(b)
	return errA == nil && errB == nil && bytes.Equal(a, b)
}

// hiddenByEmbedded finds the Cents of a struct{ time.Time; Cents int }, which has the
// time's methods and so is written as the time alone.
func hiddenByEmbedded(given reflect.Value) *Loss {
	if given.Kind() != reflect.Struct {
		return nil
	}
	for embedded, part := range given.Fields() {
		if !embedded.Anonymous || !encodesItself(pointee(embedded.Type)) || !encodeAlike(given, part) {
			continue
		}
		back := roundTrip(given)
		for f, value := range given.Fields() {
			isSibling := f.Name != embedded.Name && f.IsExported() && holdsData(f)
			if isSibling && !isBlank(value) && isBlank(fieldOrZero(back, f.Index)) {
				return &Loss{Path: "." + f.Name, reason: fmt.Sprintf(reasonEmbedded, embedded.Type)}
			}
		}
	}
	return nil
}

// compareHeld compares what an interface holds by its JSON, since it comes back
// as maps and lists, and looks in it for what that JSON leaves out.
func compareHeld(given, back reflect.Value) *Loss {
	switch {
	case given.IsNil():
		return nil
	case !back.IsValid():
	case !back.IsNil() && back.Elem().Type() == given.Elem().Type():
		return compare(given.Elem(), back.Elem())
	case !comesBack(given, back):
		return &Loss{reason: reasonChanged}
	}
	return compare(given.Elem(), unread)
}

func compareStructs(given, back reflect.Value) *Loss {
	t := given.Type()
	for _, f := range unstoredFields(t) {
		// A decoder of its own may fill the field again.
		if !isBlank(fieldOrZero(given, f.Index)) && isBlank(fieldOrZero(back, f.Index)) {
			return unstored(t, f)
		}
	}
	for _, f := range fieldsOf(t) {
		value, err := given.FieldByIndexErr(f.index)
		if err != nil {
			continue
		}
		if loss := compare(value, fieldOrZero(back, f.index)); loss != nil {
			return loss.under("." + t.FieldByIndex(f.index).Name)
		}
	}
	return nil
}

func compareLists(given, back reflect.Value) *Loss {
	switch {
	case given.Len() == 0:
		return nil
	case back.IsValid() && given.Len() != back.Len():
		return &Loss{reason: reasonChanged}
	case given.Kind() == reflect.Slice && given.Type().Elem().Kind() == reflect.Uint8:
		return lossUnless(!back.IsValid() || bytes.Equal(given.Bytes(), back.Bytes()))
	}
	for i := range given.Len() {
		other := unread
		if back.IsValid() {
			other = back.Index(i)
		}
		if loss := compare(given.Index(i), other); loss != nil {
			return loss.under(fmt.Sprintf("[%d]", i))
		}
	}
	return nil
}

// compareMaps names a key only in a map that stands for an object: other keys are data.
func compareMaps(given, back reflect.Value) *Loss {
	if back.IsValid() && given.Len() > 0 && given.Len() != back.Len() {
		return &Loss{reason: reasonChanged}
	}
	for key, value := range given.Seq2() {
		if loss := compare(key, unread); loss != nil {
			return loss.under("[key]")
		}
		other := unread
		if back.IsValid() {
			other = back.MapIndex(key)
		}
		// A key that encodes itself, such as a time, may come back in another form.
		if back.IsValid() && !other.IsValid() && !encodesItself(key.Type()) {
			return &Loss{Path: "[key]", reason: reasonChanged}
		}
		loss := compare(value, other)
		switch {
		case loss == nil:
		case key.Kind() == reflect.String && value.Kind() == reflect.Interface:
			return loss.under("[" + Members{key.String()}.String() + "]")
		default:
			return loss.under("[key]")
		}
	}
	return nil
}

// compareStrings lets a decoder of its own fill an empty string with a default.
func compareStrings(given, back reflect.Value) *Loss {
	if !utf8.ValidString(given.String()) {
		return &Loss{reason: reasonBadText}
	}
	return lossUnless(!back.IsValid() || given.String() == "" || given.String() == back.String())
}
