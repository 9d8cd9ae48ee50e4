package journal

import (
	"bytes"
	"encoding"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// shape is enough of a Go type for a sender in another program to be told that
// its payload will not decode. The zero shape takes anything, and so does a shape
// wherever encoding/json has a rule that it does not follow: the wait has the
// last word.
type shape struct {
	Kind    string            `json:"kind,omitempty"`
	Members map[string]*shape `json:"members,omitempty"`
	// Each is for the elements of an array, or the members of a map.
	Each *shape `json:"each,omitempty"`
}

// ShapeOf returns the stored form of the shape of T.
func ShapeOf[T any]() []byte {
	data, _ := json.Marshal(shapeOf(reflect.TypeFor[T](), 4)) // A shape always encodes.
	return data
}

func shapeOf(t reflect.Type, depth int) *shape {
	pointer := reflect.PointerTo(t)
	decodesItself := pointer.Implements(reflect.TypeFor[json.Unmarshaler]()) || pointer.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
	isList := t.Kind() == reflect.Slice || t.Kind() == reflect.Array
	switch zero := reflect.Zero(t); {
	case depth == 0, decodesItself, t == reflect.TypeFor[json.Number](), isList && t.Elem().Kind() == reflect.Uint8:
		return new(shape)
	case t.Kind() == reflect.Pointer:
		return shapeOf(t.Elem(), depth-1)
	case t.Kind() == reflect.Bool:
		return &shape{Kind: "a boolean"}
	case t.Kind() == reflect.String:
		return &shape{Kind: "a string"}
	case zero.CanInt(), zero.CanUint(), zero.CanFloat():
		return &shape{Kind: "a number"}
	case isList:
		return &shape{Kind: "an array", Each: shapeOf(t.Elem(), depth-1)}
	case t.Kind() == reflect.Map:
		return &shape{Kind: "an object", Each: shapeOf(t.Elem(), depth-1)}
	case t.Kind() != reflect.Struct:
		return new(shape)
	}
	s := &shape{Kind: "an object", Members: map[string]*shape{}}
	for field := range t.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" {
			name = field.Name
		}
		if field.IsExported() && !field.Anonymous && name != "-" && !strings.Contains(options, "string") {
			s.Members[name] = shapeOf(field.Type, depth-1)
		}
	}
	return s
}

// Fits says why a JSON payload does not have a stored shape.
func Fits(stored, payload []byte) error {
	var s shape
	if json.Unmarshal(stored, &s) != nil {
		return nil // No wait has said what it expects.
	}
	return s.check("the payload", payload)
}

func (s *shape) check(path string, value json.RawMessage) error {
	kind := kindOf(value)
	if s == nil || s.Kind == "" || kind == "null" {
		return nil
	}
	if kind != s.Kind {
		return fmt.Errorf("%s is %s, and the task expects %s", path, kind, s.Kind)
	}
	var elements []json.RawMessage
	var members map[string]json.RawMessage
	// At most one of them is of the value's kind.
	_, _ = json.Unmarshal(value, &elements), json.Unmarshal(value, &members)
	for i, element := range elements {
		if err := s.Each.check(fmt.Sprintf("%s[%d]", path, i), element); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		if err := s.member(name).check(fmt.Sprintf("member %.60q of %s", name, path), members[name]); err != nil {
			return err
		}
	}
	return nil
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

func kindOf(value json.RawMessage) string {
	switch bytes.TrimSpace(value)[0] {
	case '{':
		return "an object"
	case '[':
		return "an array"
	case '"':
		return "a string"
	case 't', 'f':
		return "a boolean"
	case 'n':
		return "null"
	}
	return "a number"
}
