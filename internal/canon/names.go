package canon

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode"
)

// eachStrayObject shows visit each object that fills a struct, if the document may
// have a member that fills no field.
func eachStrayObject(document []byte, t reflect.Type, visit func(object node, t reflect.Type)) {
	if !mayHaveStrays(document, t) {
		return
	}
	rootOf(document).walk(t, func(n node, t reflect.Type) {
		if n.isPlainStruct(t) {
			visit(n, t)
		}
	})
}

var flatCache typeCache[bool]

// mayHaveStrays spares most values the slower walk, and a flat struct a second decoding.
func mayHaveStrays(document []byte, t reflect.Type) bool {
	t = pointee(t)
	if bytes.IndexByte(document, '{') < 0 || decodesItself(t) {
		return false
	}
	if flatCache.get(t, isFlat) && hasOnly(document, fieldsOf(t)) {
		return false
	}
	decoder := json.NewDecoder(bytes.NewReader(document))
	decoder.DisallowUnknownFields()
	return decoder.Decode(reflect.New(t).Interface()) != nil
}

func isFlat(t reflect.Type) bool {
	isPlainStruct := func(t reflect.Type) bool { return t.Kind() == reflect.Struct && !decodesItself(t) }
	return isPlainStruct(t) && !slices.ContainsFunc(fieldsOf(t), func(f field) bool { return anyPart(f.typ, isPlainStruct) })
}

func hasOnly(document []byte, fields []field) bool {
	for name, rest := nextName(document); name != nil; name, rest = nextName(rest) {
		if !slices.ContainsFunc(fields, func(f field) bool { return f.name == string(name) }) {
			return false
		}
	}
	return true
}

// match returns an object's members that fill no field, and the fields that none fills.
func (n node) match(fields []field) (strays []node, unfilled []field) {
	filled := make([]bool, len(fields))
	for _, member := range n.children() {
		if i := fieldFor(fields, member.name); i >= 0 {
			filled[i] = true
		} else {
			strays = append(strays, member)
		}
	}
	for i, f := range fields {
		if !filled[i] {
			unfilled = append(unfilled, f)
		}
	}
	return strays, unfilled
}

func pathsOf(members []node) (paths Members) {
	for _, member := range members {
		paths = append(paths, member.path)
	}
	return paths
}

func (n node) pathsOf(fields []field) (paths Members) {
	for _, f := range fields {
		paths = append(paths, joinPath(n.path, f.name))
	}
	return paths
}

// findMisnamed returns an error if a payload has data that its sender meant for a field
// of t, and that would leave the field empty.
func findMisnamed(payload []byte, t reflect.Type) (err error) {
	eachStrayObject(payload, t, func(object node, t reflect.Type) {
		if err == nil {
			err = object.forUnexported(t)
		}
		if err == nil {
			err = object.misnamed(fieldsOf(t), t.String())
		}
	})
	return err
}

func (n node) forUnexported(t reflect.Type) error {
	if len(unstoredFields(t)) == 0 {
		return nil
	}
	strays, _ := n.match(fieldsOf(t))
	for _, stray := range slices.DeleteFunc(strays, node.isEmpty) {
		for _, f := range unstoredFields(t) {
			if strings.Join(words(stray.name), "") == strings.Join(words(f.Name), "") {
				return fmt.Errorf("it has %s, but %w", Members{stray.path}, unstored(t, f).in(t))
			}
		}
	}
	return nil
}

// misnamed lets sender and reader each have members that the other lacks. Only at the top
// must they share one: an inner object is often a bag of whatever its sender had.
func (n node) misnamed(fields []field, reader string) error {
	strays, unfilled := n.match(fields)
	if n.path == "" && len(strays) > 0 && len(fields) > 0 && len(unfilled) == len(fields) {
		return fmt.Errorf("it has %s, and none of the members of %s: %s", pathsOf(strays), reader, n.pathsOf(fields))
	}
	for _, stray := range slices.DeleteFunc(strays, node.isEmpty) {
		for _, f := range unfilled {
			if stray.nearlyNames(f) {
				return fmt.Errorf("it has %s and lacks %s, which %s would read as empty; correct the name, or give the type a field for each",
					Members{stray.path}, n.pathsOf([]field{f}), reader)
			}
		}
	}
	return nil
}

// nearlyNames reports whether a member was probably meant for a field. More words, as in
// amount_cents for cents, count only for a required field or between numbers:
// internal_note is no misspelling of a note that was left out.
func (n node) nearlyNames(f field) bool {
	short, long := words(n.name), words(f.name)
	if isSlip(strings.Join(short, ""), strings.Join(long, "")) {
		return true
	}
	if len(short) > len(long) {
		short, long = long, short
	}
	extends := slices.Equal(short, long[:len(short)]) || slices.Equal(short, long[len(long)-len(short):])
	return len(short) > 0 && extends && (f.required || f.numeric && n.kind() == aNumber)
}

// words splits a name in snake, kebab or camel case, and puts it in lower case.
func words(name string) []string {
	var spaced strings.Builder
	var last rune
	for _, r := range name {
		if unicode.IsUpper(r) && unicode.IsLower(last) {
			spaced.WriteByte(' ')
		}
		spaced.WriteRune(unicode.ToLower(r))
		last = r
	}
	return strings.FieldsFunc(spaced.String(), func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
}

// isSlip reports whether two names are equal, or one slip of the hand apart. Short
// names (date, rate) and numbered ones (line1, line2) differ so on purpose.
func isSlip(a, b string) bool {
	if a == b {
		return true
	}
	shortest := min(len(a), len(b))
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	switch {
	case shortest < 4, strings.ContainsAny(a+b, "0123456789"):
		return false
	case len(a) == 2 && len(b) == 2:
		return a[0] == b[1] && a[1] == b[0]
	case len(a) == 1 && len(b) == 1:
		return shortest > 5
	}
	return len(a)+len(b) == 1
}

func isNull(document []byte) bool { return string(bytes.TrimSpace(document)) == "null" }

// needsValue reports a type that no sender writes as null, and that would take null
// for its zero value.
func needsValue(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Pointer, reflect.Interface, reflect.Slice, reflect.Map:
		return false
	case reflect.Struct:
		return !decodesItself(t) && len(fieldsOf(t)) > 0
	}
	return !decodesItself(t)
}
