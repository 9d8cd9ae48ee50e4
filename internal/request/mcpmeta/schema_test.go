package mcpmeta

import "testing"

func TestAnArgumentIsLackingOnlyIfTheSchemaShowsIt(t *testing.T) {
	const schema = `{"type":"object","additionalProperties":false,"$defs":{"line":{"properties":{"sku":{"type":"string"}}}},"properties":{
		"text":{"type":"string"},"free":{"type":"object"},"map":{"properties":{"a":{}},"additionalProperties":true},
		"lines":{"type":"array","items":{"$ref":"#/$defs/line"}},"maybe":{"anyOf":[{"$ref":"#/$defs/line"},{"type":"null"}]}}}`
	for path, want := range map[string]bool{
		"text": false, "Text": false, "free.any": false, "map.any": false, "lines.sku": false, "maybe.sku": false,
		"txet": true, "text.part": true, "lines.suk": true, "maybe.suk": true,
	} {
		if got := Lacks([]byte(schema), path); got != want {
			t.Errorf("%s is lacking: %v", path, got)
		}
	}
	for _, open := range []string{``, `{"type":"object"}`, `{"$ref":"#"}`} {
		if Lacks([]byte(open), "any") {
			t.Errorf("%q lacks an argument", open)
		}
	}
}
