package canon

import (
	"cmp"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// typeCache remembers an answer for each type.
type typeCache[V any] struct{ answers sync.Map }

func (c *typeCache[V]) get(t reflect.Type, find func(reflect.Type) V) V {
	answer, ok := c.answers.Load(t)
	if !ok {
		answer, _ = c.answers.LoadOrStore(t, find(t))
	}
	return answer.(V)
}

func implements[I any](t reflect.Type) bool {
	return t.Kind() != reflect.Interface && reflect.PointerTo(t).Implements(reflect.TypeFor[I]())
}

var encoderCache, decoderCache typeCache[bool]

func encodesItself(t reflect.Type) bool {
	return encoderCache.get(t, func(t reflect.Type) bool {
		return implements[json.Marshaler](t) || implements[encoding.TextMarshaler](t)
	})
}

func decodesItself(t reflect.Type) bool {
	return decoderCache.get(t, func(t reflect.Type) bool {
		return implements[json.Unmarshaler](t) || implements[encoding.TextUnmarshaler](t)
	})
}

func pointee(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer && t.Elem() != t {
		t = t.Elem()
	}
	return t
}

func isNumeric(t reflect.Type) bool {
	zero := reflect.Zero(t)
	return !decodesItself(t) && (zero.CanInt() || zero.CanUint() || zero.CanFloat())
}

// field is a member of a struct's JSON.
type field struct {
	name     string
	typ      reflect.Type
	index    []int
	tagged   bool
	required bool // no pointer, and neither omitempty nor omitzero
	numeric  bool
	quoted   bool // the option "string"
}

var fieldCache typeCache[[]field]

// fieldsOf returns the members that encoding/json gives a struct.
func fieldsOf(t reflect.Type) []field {
	return fieldCache.get(t, func(t reflect.Type) (fields []field) {
		candidates := candidateFields(t, nil, nil)
		for _, f := range candidates {
			if !slices.ContainsFunc(candidates, f.yieldsTo) {
				fields = append(fields, f)
			}
		}
		return fields
	})
}

// yieldsTo has encoding/json's rule for fields of one name: the shallowest wins,
// then the one with a tag, and in a tie none does.
func (f field) yieldsTo(rival field) bool {
	switch {
	case rival.name != f.name || slices.Equal(rival.index, f.index):
		return false
	case len(rival.index) != len(f.index):
		return len(rival.index) < len(f.index)
	}
	return rival.tagged || !f.tagged
}

func candidateFields(t reflect.Type, index []int, outer []reflect.Type) (fields []field) {
	if slices.Contains(outer, t) {
		return nil
	}
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("json"), ",")
		at := slices.Concat(index, f.Index)
		switch {
		case isLeftOut(f):
		case embedsStruct(f) && name == "":
			fields = append(fields, candidateFields(pointee(f.Type), at, append(outer, t))...)
		case f.IsExported() || embedsStruct(f):
			omitted := strings.Contains(options, "omitempty") || strings.Contains(options, "omitzero")
			fields = append(fields, field{
				name: cmp.Or(name, f.Name), typ: f.Type, index: at, tagged: name != "",
				required: !omitted && f.Type.Kind() != reflect.Pointer, quoted: strings.Contains(options, "string"),
				numeric: isNumeric(pointee(f.Type)),
			})
		}
	}
	return fields
}

// isLeftOut reports a field that its author keeps out of the JSON on purpose.
func isLeftOut(f reflect.StructField) bool { return f.Tag.Get("json") == "-" }

func embedsStruct(f reflect.StructField) bool {
	return f.Anonymous && pointee(f.Type).Kind() == reflect.Struct
}

// fieldFor returns the index of the field that a member fills, or -1.
func fieldFor(fields []field, name string) int {
	for i := range fields {
		if fields[i].name == name {
			return i
		}
	}
	return slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.name, name) })
}

// anyPart reports whether is holds for t, or for a type that t's JSON is made of.
func anyPart(t reflect.Type, is func(reflect.Type) bool) bool {
	seen := map[reflect.Type]bool{}
	var search func(t reflect.Type) bool
	search = func(t reflect.Type) bool {
		if seen[t] {
			return false
		}
		seen[t] = true
		if is(t) {
			return true
		}
		switch t.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Array:
			return search(t.Elem())
		case reflect.Map:
			return search(t.Key()) || search(t.Elem())
		case reflect.Struct:
			return slices.ContainsFunc(fieldsOf(t), func(f field) bool { return search(f.typ) })
		}
		return false
	}
	return search(t)
}

// CanHave reports whether the JSON of a t can have anything at a dotted path, as
// Fingerprint follows it. It is true wherever the type does not say.
func CanHave(t reflect.Type, path string) bool {
	for name := range strings.SplitSeq(path, ".") {
		t = elementOf(t)
		switch {
		case t.Kind() == reflect.Interface, encodesItself(t), decodesItself(t):
			return true
		case t.Kind() == reflect.Map:
			t = t.Elem()
		case t.Kind() == reflect.Struct:
			i := fieldFor(fieldsOf(t), name)
			if i < 0 {
				return false
			}
			t = fieldsOf(t)[i].typ
		default:
			return false
		}
	}
	return true
}

// elementOf looks through pointers and lists, as a path does.
func elementOf(t reflect.Type) reflect.Type {
	for range MaxDepth { // A type can be a list of itself.
		t = pointee(t)
		isList := t.Kind() == reflect.Slice || t.Kind() == reflect.Array
		if !isList || encodesItself(t) || decodesItself(t) {
			break
		}
		t = t.Elem()
	}
	return t
}
