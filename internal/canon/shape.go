package canon

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// shape is enough of a Go type for a signal's sender, in another program, to be told
// that its payload will not decode. It is stored. The zero shape takes anything, and so
// does a shape wherever encoding/json has a rule that it does not follow: the wait has
// the last word.
type shape struct {
	Kind    string            `json:"kind,omitempty"`
	Members map[string]*shape `json:"members,omitempty"`
	// Each is for the elements of an array, or the members of a map.
	Each *shape `json:"each,omitempty"`
	// Required and Optional together name all of a struct's members.
	Required []string `json:"required,omitempty"`
	Optional []string `json:"optional,omitempty"`
	// NotNull is set only at the top.
	NotNull bool `json:"not_null,omitempty"`
	// Needed is set at the top of an output that a person may not leave out.
	Needed bool `json:"needed,omitempty"`
}

const aNumber = "a number"

// ShapeOf returns the stored form of the shape of T.
func ShapeOf[T any]() []byte {
	t := reflect.TypeFor[T]()
	s := shapeOf(t, 4)
	s.NotNull = needsValue(t)
	data, _ := json.Marshal(s) // A shape always encodes.
	return data
}

func shapeOf(t reflect.Type, depth int) *shape {
	t = pointee(t)
	isList := t.Kind() == reflect.Slice || t.Kind() == reflect.Array
	switch {
	case depth == 0, decodesItself(t), t == reflect.TypeFor[json.Number](), isList && t.Elem().Kind() == reflect.Uint8:
		return new(shape)
	case t.Kind() == reflect.Bool:
		return &shape{Kind: "a boolean"}
	case t.Kind() == reflect.String:
		return &shape{Kind: "a string"}
	case isNumeric(t):
		return &shape{Kind: aNumber}
	case isList:
		return &shape{Kind: "an array", Each: shapeOf(t.Elem(), depth-1)}
	case t.Kind() == reflect.Map:
		return &shape{Kind: "an object", Each: shapeOf(t.Elem(), depth-1)}
	case t.Kind() != reflect.Struct:
		return new(shape)
	}
	s := &shape{Kind: "an object", Members: map[string]*shape{}}
	for _, f := range fieldsOf(t) {
		if !f.quoted {
			s.Members[f.name] = shapeOf(f.typ, depth-1)
		}
		if f.required {
			s.Required = append(s.Required, f.name)
		} else {
			s.Optional = append(s.Optional, f.name)
		}
	}
	return s
}

// Fits says why a signal's payload, which is JSON, does not have a stored shape. A
// signal is an answer, so unlike a task's payload it may not leave out all that is asked.
func Fits(stored, payload []byte) error {
	var s shape
	if json.Unmarshal(stored, &s) != nil {
		return nil // No wait has said what it expects.
	}
	return s.fits("the payload", "the wait's type", payload)
}

func (s *shape) fits(what, reader string, value []byte) error {
	root := rootOf(value)
	switch {
	case s.NotNull && isNull(value):
		return fmt.Errorf("%s is null, and the task expects %s", what, s.Kind)
	case len(s.Required) > 0 && root.startsWith('{') && len(root.children()) == 0:
		return fmt.Errorf("%s is empty, and the task expects %s", what, Members(s.Required))
	}
	return s.check(what, reader, root)
}

func (s *shape) check(what, reader string, n node) error {
	kind := n.kind()
	if s == nil || s.Kind == "" || kind == "null" {
		return nil
	}
	if kind != s.Kind {
		return fmt.Errorf("%s is %s, and the task expects %s", what, kind, s.Kind)
	}
	for i, child := range n.children() {
		expected, part := s.Each, fmt.Sprintf("%s[%d]", what, i)
		if n.startsWith('{') {
			expected, part = s.member(child.name), fmt.Sprintf("member %.60q of %s", child.name, what)
		}
		if err := expected.check(part, reader, child); err != nil {
			return err
		}
	}
	var fields []field
	for i, name := range slices.Concat(s.Required, s.Optional) {
		numeric := s.Members[name] != nil && s.Members[name].Kind == aNumber
		fields = append(fields, field{name: name, required: i < len(s.Required), numeric: numeric})
	}
	return n.misnamed(fields, reader)
}

// member finds a member as encoding/json does, in any letter case.
func (s *shape) member(name string) *shape {
	if exact, ok := s.Members[name]; ok {
		return exact
	}
	for field, member := range s.Members {
		if strings.EqualFold(field, name) {
			return member
		}
	}
	return s.Each
}

func (n node) kind() string {
	switch {
	case n.startsWith('{'):
		return "an object"
	case n.startsWith('['):
		return "an array"
	case n.startsWith('"'):
		return "a string"
	case n.startsWith('t'), n.startsWith('f'):
		return "a boolean"
	case n.startsWith('n'):
		return "null"
	}
	return aNumber
}
