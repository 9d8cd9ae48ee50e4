package canon

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"unicode/utf8"
)

// roundTrip compares a value with what its JSON decodes to.
func roundTrip(given reflect.Value, encoded []byte) *Loss {
	back := reflect.New(given.Type())
	if decodeExactly(encoded, back.Interface()) != nil {
		return &Loss{reason: reasonChanged}
	}
	return compare(given, back.Elem(), true)
}

func compare(given, back reflect.Value, isRoot bool) *Loss {
	t := given.Type()
	switch {
	case isKnownToLast(t):
		return nil
	case encodesItself(t) && decodesItself(t):
		return lossUnless(encodeAlike(given, back))
	}
	switch t.Kind() {
	case reflect.Pointer:
		if given.IsNil() {
			return nil // A decoder of its own may fill in a default.
		}
		return compare(given.Elem(), elemOrZero(back), isRoot)
	case reflect.Interface:
		return compareHeld(given, back, isRoot)
	case reflect.Struct:
		return compareStructs(given, back, isRoot)
	case reflect.Slice, reflect.Array:
		return compareLists(given, back)
	case reflect.Map:
		return compareMaps(given, back)
	case reflect.Func, reflect.Chan:
		return nil
	case reflect.String:
		return compareStrings(given, back)
	}
	return lossUnless(given.Equal(back))
}

func elemOrZero(pointer reflect.Value) reflect.Value {
	if pointer.IsNil() {
		return reflect.Zero(pointer.Type().Elem())
	}
	return pointer.Elem()
}

func lossUnless(same bool) *Loss {
	if same {
		return nil
	}
	return &Loss{reason: reasonChanged}
}

// worse keeps the first loss, unless only the second is whole.
func worse(first, second *Loss) *Loss {
	if first == nil || second != nil && second.Whole && !first.Whole {
		return second
	}
	return first
}

// encodeValue encodes through a pointer, so that methods on either receiver count.
func encodeValue(v reflect.Value) ([]byte, error) {
	if !v.CanInterface() {
		return []byte("null"), nil // An unexported struct that is embedded under a name.
	}
	pointer := reflect.New(v.Type())
	pointer.Elem().Set(v)
	return json.Marshal(pointer.Interface())
}

func encodeAlike(given, back reflect.Value) bool {
	a, errA := encodeValue(given)
	b, errB := encodeValue(back)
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

// compareHeld compares what an interface holds by its JSON, since it comes back
// as maps and lists, and looks in it for what that JSON leaves out.
func compareHeld(given, back reflect.Value, isRoot bool) *Loss {
	if given.IsNil() {
		return nil
	}
	held := given.Elem()
	if !back.IsNil() && back.Elem().Type() == held.Type() {
		return compare(held, back.Elem(), isRoot)
	}
	encoded, err := json.Marshal(held.Interface())
	if err != nil || !encodeAlike(reflect.ValueOf(json.RawMessage(encoded)), back) {
		return &Loss{reason: reasonChanged}
	}
	return lostOfOwnType(held, encoded, isRoot)
}

// lostOfOwnType finds nothing in a value that is not meant to be decoded as its own type.
func lostOfOwnType(held reflect.Value, encoded []byte, isRoot bool) *Loss {
	own := reflect.New(held.Type())
	if encodesItself(pointee(held.Type())) || decodeExactly(encoded, own.Interface()) != nil {
		return nil
	}
	return compare(held, own.Elem(), isRoot)
}

func compareStructs(given, back reflect.Value, isRoot bool) (loss *Loss) {
	t := given.Type()
	for _, f := range unstoredFields(t) {
		value, err := given.FieldByIndexErr(f.Index)
		if err != nil || isBlank(value) {
			continue
		}
		loss = &Loss{Path: "." + f.Name, reason: reasonUnexported}
		loss.Whole = len(fieldsOf(t)) == 0 && !encodesItself(t) && (isRoot || isPlainData(t))
		if f.IsExported() && !f.Anonymous {
			loss.reason = reasonShadowed
		}
		break
	}
	for _, f := range fieldsOf(t) {
		value, err := given.FieldByIndexErr(f.index)
		if err != nil || pointee(f.typ).PkgPath() == "sync" {
			continue
		}
		other, err := back.FieldByIndexErr(f.index)
		if err != nil {
			other = reflect.Zero(f.typ)
		}
		if found := compare(value, other, false); found != nil {
			loss = worse(loss, found.under("."+t.FieldByIndex(f.index).Name))
		}
	}
	return loss
}

func isBlank(v reflect.Value) bool {
	hasLength := v.Kind() == reflect.Map || v.Kind() == reflect.Slice
	return v.IsZero() || hasLength && v.Len() == 0
}

// isPlainData tells a value, such as an amount of money, from a cache or a client,
// which has locks, maps or pointers. A program can do without the second sort.
func isPlainData(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Slice, reflect.Array:
		return t.Elem().Kind() != reflect.Slice && t.Elem().Kind() != reflect.Struct && isPlainData(t.Elem())
	case reflect.Struct:
		for f := range t.Fields() {
			if !isKnownToLast(t) && !isPlainData(f.Type) {
				return false
			}
		}
		return t.PkgPath() != "sync" && t.PkgPath() != "sync/atomic"
	case reflect.Pointer, reflect.Map, reflect.Interface, reflect.Func, reflect.Chan, reflect.UnsafePointer:
		return false
	}
	return true
}

func compareLists(given, back reflect.Value) (loss *Loss) {
	if given.Len() != back.Len() {
		return &Loss{reason: reasonChanged}
	}
	if given.Kind() == reflect.Slice && given.Type().Elem().Kind() == reflect.Uint8 {
		return lossUnless(bytes.Equal(given.Bytes(), back.Bytes()))
	}
	for i := range given.Len() {
		if found := compare(given.Index(i), back.Index(i), false); found != nil {
			loss = worse(loss, found.under(fmt.Sprintf("[%d]", i)))
		}
	}
	return loss
}

// compareMaps names a key only in a map that stands for an object: other keys are data.
func compareMaps(given, back reflect.Value) (loss *Loss) {
	if given.Len() != back.Len() {
		return &Loss{reason: reasonChanged}
	}
	for key, value := range given.Seq2() {
		other := back.MapIndex(key)
		if !other.IsValid() {
			// A key that encodes itself, such as a time, may come back in another form.
			loss = worse(loss, lossUnless(encodesItself(key.Type())).under("[key]"))
			continue
		}
		found := compare(value, other, false)
		switch {
		case found == nil:
		case key.Kind() == reflect.String && value.Kind() == reflect.Interface:
			loss = worse(loss, found.under("["+Members{key.String()}.String()+"]"))
		default:
			loss = worse(loss, found.under("[key]"))
		}
	}
	return loss
}

func compareStrings(given, back reflect.Value) *Loss {
	switch {
	case given.String() == back.String():
		return nil
	case !utf8.ValidString(given.String()):
		return &Loss{reason: reasonBadText}
	}
	isUnsetNumber := given.Type() == reflect.TypeFor[json.Number]() && given.String() == ""
	return lossUnless(isUnsetNumber)
}
