package canon

import (
	"bytes"
	"encoding/json"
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
		"if a field was renamed, give it its old JSON name in a tag", e.Stored, e.Type, e.Missing)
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
	if !hasUnknownMember(stored, t) {
		return nil
	}
	rootOf(stored).walk(t, func(n node, t reflect.Type) {
		if renamed == nil && n.isPlainStruct(t) {
			renamed = renamedIn(n, t)
		}
	})
	return renamed
}

// hasUnknownMember spares most values the slower walk.
func hasUnknownMember(stored []byte, t reflect.Type) bool {
	if bytes.IndexByte(stored, '{') < 0 || decodesItself(pointee(t)) {
		return false
	}
	decoder := json.NewDecoder(bytes.NewReader(stored))
	decoder.DisallowUnknownFields()
	return decoder.Decode(reflect.New(t).Interface()) != nil
}

func renamedIn(object node, t reflect.Type) *RenamedError {
	fields := fieldsOf(t)
	filled := make([]bool, len(fields))
	e := &RenamedError{Type: t}
	for _, member := range object.children() {
		i := fieldFor(fields, member.name)
		switch {
		case i >= 0:
			filled[i] = true
		case !member.isEmpty(): // An empty one reads the same under any name.
			e.Stored = append(e.Stored, member.path)
		}
	}
	for i, f := range fields {
		if !filled[i] && !f.optional {
			e.Missing = append(e.Missing, joinPath(object.path, f.name))
		}
	}
	if len(e.Stored) == 0 || len(e.Missing) == 0 {
		return nil
	}
	return e
}

func (n node) isEmpty() bool {
	return slices.Contains([]string{"null", "false", "0", `""`, "[]", "{}"}, string(n.text))
}
