package canon

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

var outputShapes typeCache[[]byte]

// OutputShape returns the stored form of what a person must give as an output of type T.
func OutputShape[T any]() []byte {
	return outputShapes.get(reflect.TypeFor[T](), func(t reflect.Type) []byte {
		s := shapeOf(t, 3)
		takesAnything := t.Kind() == reflect.Interface || t == reflect.TypeFor[json.RawMessage]()
		holdsNothing := s.Members != nil && len(s.Required)+len(s.Optional) == 0
		s.Needed = !takesAnything && !holdsNothing
		s.NotNull = needsValue(pointee(t))
		data, _ := json.Marshal(s) // A shape always encodes.
		return data
	})
}

// FitsOutput says why an output, which is JSON or was left out, does not have a stored shape.
func FitsOutput(stored, output []byte) error {
	var s shape
	switch {
	case json.Unmarshal(stored, &s) != nil:
		return nil
	case len(output) > 0:
		return s.fits("the output", "the effect's output type", output)
	case s.Needed:
		return errors.New("it needs an output, or the handler would go on with an empty one")
	}
	return nil
}

// describedMembers is the most members that a description names.
const describedMembers = 20

// DescribeOutput says what a stored shape takes. It is empty if no output is needed.
func DescribeOutput(stored []byte) string {
	var s shape
	if json.Unmarshal(stored, &s) != nil || !s.Needed {
		return ""
	}
	var members []string
	for _, name := range slices.Concat(s.Required, s.Optional) {
		member := fmt.Sprintf("%q", name)
		if m := s.Members[name]; m != nil && m.Kind != "" {
			member += " (" + m.Kind + ")"
		}
		members = append(members, member)
	}
	if more := len(members) - describedMembers; more > 0 {
		members = append(members[:describedMembers], fmt.Sprintf("and %d more", more))
	}
	if len(members) == 0 {
		return cmp.Or(s.Kind, "JSON that the effect's output type decodes")
	}
	return "an object with " + strings.Join(members, ", ")
}
