package canon

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"
)

type tree struct {
	Name   string          `json:"name"`
	At     time.Time       `json:"at"`
	Any    any             `json:"any"`
	Raw    json.RawMessage `json:"raw"`
	Next   *tree           `json:"next"`
	List   []tree          `json:"list"`
	ByName map[string]tree `json:"by_name"`
	Leaf   struct{ N int } `json:"leaf"`
}

// spellTree writes a tree, which now and then has a member that fills no field.
func spellTree(random *rand.Rand, depth int) string {
	free, inner := func() string { return spell(random, random, 2) }, func() string { return spellTree(random, depth-1) }
	var members []string
	for range random.IntN(2*depth + 1) {
		members = append(members, []func() string{
			func() string { return `"name" : "a\\\"},{\"b\":[\\"` },
			func() string { return `"NAME":"","at":"2020-01-02T03:04:05Z"` },
			func() string { return `"any":` + free() },
			func() string { return `"raw":` + free() },
			func() string { return `"next":null, "list":[ ],"by_name":{ }` },
			func() string { return `"next": ` + inner() },
			func() string { return `"list":[` + inner() + " ,\n" + inner() + `]` },
			func() string { return `"by_name":{"a":` + inner() + `,"\"":` + inner() + `}` },
			func() string {
				return []string{`"leaf":{"N":1 }`, `"leaf":{}`, `"leaf":{"name":""}`, `"N":1`}[random.IntN(4)]
			},
		}[random.IntN(9)]())
	}
	return "{" + strings.Join(members, " , ") + " }"
}

func TestQuickPassFindsTheStraysThatEncodingJSONDoes(t *testing.T) {
	random, withStrays := rand.New(rand.NewPCG(5, 6)), 0
	const documents = 3000
	for range documents {
		document := spellTree(random, 3)
		decoder := json.NewDecoder(strings.NewReader(document))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(new(tree))
		p := parser{in: []byte(document)}
		if got := p.mayHaveStrays(reflect.TypeFor[*tree]()); got != (err != nil) {
			t.Fatalf("%s: got %t, and encoding/json says %v", document, got, err)
		}
		if err != nil {
			withStrays++
		}
	}
	if withStrays < documents/10 || withStrays > documents*9/10 {
		t.Errorf("%d of %d documents have strays", withStrays, documents)
	}
}

func TestUntypedValuesAreSparedOnlyAComparisonThatFindsNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	for range 1000 {
		var decoded any
		if err := json.Unmarshal([]byte(spell(random, random, 4)), &decoded); err != nil {
			t.Fatal(err)
		}
		value := map[string]any{"a": []any{decoded, random.Int(), random.Int64(), float64(random.Uint64())}}
		data, _ := Store(value)
		back, err := Load[map[string]any](data)
		if loss := compare(reflect.ValueOf(value), reflect.ValueOf(back)); !isUntyped(value, 0) || err != nil || loss != nil {
			t.Fatalf("%s: got %v and %+v", data, err, loss)
		}
	}
	for _, part := range []any{"\xff", struct{ hidden int }{1}} {
		if _, err := Store(map[string]any{"a": []any{1, part}}); err == nil {
			t.Errorf("%#v was stored", part)
		}
	}
}
