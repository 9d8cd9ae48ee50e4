package canon

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode"
)

// eachStrayObject shows visit each object that fills a struct, if the document may
// have a member that fills no field.
func eachStrayObject(document []byte, t reflect.Type, visit func(object node, t reflect.Type)) {
	if p := (parser{in: document}); !p.mayHaveStrays(t) {
		return
	}
	rootOf(document).walk(t, func(n node, t reflect.Type) {
		if n.isPlainStruct(t) {
			visit(n, t)
		}
	})
}

// mayHaveStrays reads a value that has been decoded into a t. It is one quick pass, which
// spares nearly all values the slower walk.
func (p *parser) mayHaveStrays(t reflect.Type) bool {
	opening := p.peek()
	if opening != '{' && opening != '[' {
		p.passValue()
		return false
	}
	t = pointee(t)
	var fields []field
	isList, isObject := t.Kind() == reflect.Slice || t.Kind() == reflect.Array, t.Kind() == reflect.Struct || t.Kind() == reflect.Map
	switch {
	case opening == '[' && !isList, opening == '{' && !isObject, decodesItself(t):
		p.passValue()
		return false
	case t.Kind() == reflect.Struct:
		fields = fieldsOf(t)
	}
	for more := true; more; more = p.peek() == ',' {
		p.at++
		var name []byte
		switch c := p.peek(); {
		case c == '}' || c == ']':
			continue
		case opening == '{':
			name = p.passString()
			p.peek()
			p.skip(":")
		}
		if inner := typeOfPart(t, fields, name); inner == nil || p.mayHaveStrays(inner) {
			return true
		}
	}
	p.skip("}]")
	return false
}

// typeOfPart is the type of an element or a member of a t, or nil if no field has the name as it is written.
func typeOfPart(t reflect.Type, fields []field, name []byte) reflect.Type {
	if t.Kind() != reflect.Struct {
		return t.Elem()
	}
	if i := fieldFor(fields, string(name)); i >= 0 {
		return fields[i].typ
	}
	return nil
}

// passValue moves to the comma or the bracket behind a value, without checking it.
func (p *parser) passValue() {
	for depth := 0; p.at < len(p.in); p.at++ {
		switch c := p.in[p.at]; {
		case c == '"':
			p.passString()
			p.at--
		case c == '{' || c == '[':
			depth++
		case depth == 0 && (c == ',' || c == '}' || c == ']'):
			return
		case c == '}' || c == ']':
			depth--
		}
	}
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
