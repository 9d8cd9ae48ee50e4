package mcpmeta

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
)

// Lacks reports whether a tool's input schema shows that it takes no argument at
// a dotted path. It is false of a schema that does not list its members.
func Lacks(inputSchema json.RawMessage, path string) bool {
	var root jsonschema.Schema
	return json.Unmarshal(inputSchema, &root) == nil && lacks(&root, &root, strings.Split(path, "."), 0)
}

// lacks follows a path as [Fingerprint] does: through arrays, and in any letter case.
func lacks(root, s *jsonschema.Schema, path []string, depth int) bool {
	const maxDepth = 12 // Schemas may refer to themselves.
	if len(path) == 0 || s == nil || depth > maxDepth {
		return false
	}
	isFalse := func(s *jsonschema.Schema) bool { return s == nil || s.Not != nil }
	if s.PatternProperties != nil || !isFalse(s.AdditionalProperties) || s.If != nil {
		return false
	}
	for name, member := range s.Properties {
		if strings.EqualFold(name, path[0]) && !lacks(root, member, path[1:], depth+1) {
			return false
		}
	}
	parts := slices.Concat(s.AnyOf, s.OneOf, s.AllOf)
	if s.Items != nil {
		parts = append(parts, s.Items)
	}
	if s.Ref != "" {
		name := s.Ref[strings.LastIndex(s.Ref, "/")+1:]
		definitions := map[string]*jsonschema.Schema{}
		maps.Copy(definitions, root.Definitions)
		maps.Copy(definitions, root.Defs)
		parts = append(parts, definitions[name])
	}
	for _, part := range parts {
		if !lacks(root, part, path, depth+1) {
			return false
		}
	}
	return len(s.Properties) > 0 || len(parts) > 0 || slices.Contains([]string{"string", "number", "integer", "boolean", "null"}, s.Type)
}

// Fits reports whether a value is valid under a schema.
func Fits(schema, value json.RawMessage) bool {
	var root jsonschema.Schema
	var decoded any
	if json.Unmarshal(schema, &root) != nil || json.Unmarshal(value, &decoded) != nil {
		return false
	}
	resolved, err := root.Resolve(nil)
	return err == nil && resolved.Validate(decoded) == nil
}
