package canon

import (
	"fmt"
	"reflect"
	"slices"
)

// RenamedError says that a stored value has a member which its type no longer has,
// and lacks one that the type has now. Reading it would put a zero in place of data.
type RenamedError struct {
	Type            reflect.Type
	Stored, Missing Members
}

func (e *RenamedError) Error() string {
	return fmt.Sprintf("the stored value has %s, which %s does not, and lacks %s; "+
		"if a field was renamed, give it its old JSON name in a tag, and if one was removed, put it back", e.Stored, e.Type, e.Missing)
}

// Load decodes a value that Semel stored, perhaps for an earlier version of T. It
// returns the zero T with an error.
func Load[T any](stored []byte) (T, error) {
	var value, zero T
	if err := decodeExactly(stored, &value); err != nil {
		return zero, err
	}
	if renamed := findRenamed(stored, reflect.TypeFor[T]()); renamed != nil {
		return zero, renamed
	}
	return value, nil
}

func findRenamed(stored []byte, t reflect.Type) (renamed *RenamedError) {
	eachStrayObject(stored, t, func(object node, t reflect.Type) {
		strays, unfilled := object.match(fieldsOf(t))
		strays = slices.DeleteFunc(strays, node.isEmpty)
		if encodesItself(t) { // It may write members that it has no fields for.
			unfilled = slices.DeleteFunc(unfilled, func(f field) bool { return !f.required })
		}
		if renamed == nil && len(strays) > 0 && len(unfilled) > 0 {
			renamed = &RenamedError{Type: t, Stored: pathsOf(strays), Missing: object.pathsOf(unfilled)}
		}
	})
	return renamed
}

// Rewrite returns a stored value as T would write it today. A part that is written
// anew each time, as a cipher's is, takes its spelling from like, the JSON of another
// T, if the two decode alike.
func Rewrite[T any](stored, like []byte) ([]byte, error) {
	value, err := Load[T](stored)
	if err != nil {
		return nil, err
	}
	data, err := Store(value)
	if data == nil {
		return nil, err
	}
	spellings := map[string][]node{}
	rootOf(like).walk(reflect.TypeFor[T](), func(n node, t reflect.Type) {
		if decodesItself(t) {
			spellings[n.path] = append(spellings[n.path], n)
		}
	})
	var out []byte
	copied := 0
	rootOf(data).walk(reflect.TypeFor[T](), func(n node, t reflect.Type) {
		others := spellings[n.path] // The elements of a list share a path.
		if !decodesItself(t) || len(others) == 0 {
			return
		}
		spellings[n.path] = others[1:]
		if areRespellings(t, n.text, others[0].text) {
			out = append(append(out, data[copied:n.offset]...), others[0].text...)
			copied = n.offset + len(n.text)
		}
	})
	return append(out, data[copied:]...), nil
}

// areRespellings reports whether two texts are one value of a type that does not write
// it the same way twice.
func areRespellings(t reflect.Type, first, second []byte) bool {
	a, b := reflect.New(t), reflect.New(t)
	if isNull(first) || isNull(second) || decodeExactly(first, a.Interface()) != nil || decodeExactly(second, b.Interface()) != nil {
		return false
	}
	return reflect.DeepEqual(a.Interface(), b.Interface()) && !encodeAlike(a, a)
}

// isEmpty reports a value that reads the same under any name.
func (n node) isEmpty() bool {
	return slices.Contains([]string{"null", "false", "0", `""`, "[]", "{}"}, string(n.text))
}
