package canon

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"math/rand/v2"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"
)

func TestJSONNamesWhatIsWrong(t *testing.T) {
	nested := func(n int) string { return strings.Repeat("[", n) + strings.Repeat("]", n) }
	for in, want := range map[string]string{
		"": "too early", `{"a":`: "too early", `"a`: "too early", "[1,]": "']' at offset 3", "01": "too early", "1 2": "'2' at offset 2",
		"{a:1}": "'a'", "NaN": "'N'", "1.": "too early", "\"\n\"": `'\n'`, "1\x00": "NUL", `"\x"`: "escape", `"\u12g4"`: "escape",
		"\"\xff\"": "UTF-8", "1e2147483648": "exponent", "10e2147483647": "exponent",
		nested(MaxDepth): "", nested(MaxDepth + 1): "nested", strings.Repeat(`{"a":`, 1<<20): "nested",
	} {
		if _, err := JSON([]byte(in)); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %q", in, err, want)
		}
	}
}

// spell writes the value that shape generates, in a way that style chooses.
func spell(shape, style *rand.Rand, depth int) string {
	space := func() string { return []string{"", " ", "\n\t"}[style.IntN(3)] }
	text := func(suffix string) string {
		var b strings.Builder
		for range shape.IntN(3) {
			r := []rune("aé\"\\/\n😀")[shape.IntN(7)]
			if plain, _ := json.Marshal(string(r)); style.IntN(2) == 0 {
				b.Write(plain[1 : len(plain)-1])
				continue
			}
			for _, unit := range utf16.AppendRune(nil, r) {
				fmt.Fprintf(&b, []string{`\u%04x`, `\u%04X`}[style.IntN(2)], unit)
			}
		}
		return `"` + b.String() + suffix + `"`
	}
	var items []string
	switch kind := shape.IntN(3 + 2*min(depth, 1)); kind {
	case 0:
		return []string{"true", "false", "null"}[shape.IntN(3)]
	case 1:
		return text("")
	case 2:
		digits, power, shift := shape.Int64()-1<<62, shape.IntN(50)-25, style.IntN(4)
		return fmt.Sprintf("%d%s%se%d", digits, "000"[:shift], []string{"", ".0"}[style.IntN(2)], power-shift)
	case 3:
		for range shape.IntN(4) {
			items = append(items, space()+spell(shape, style, depth-1))
		}
		return "[" + strings.Join(items, ",") + space() + "]"
	}
	for i := range shape.IntN(5) {
		items = append(items, text(fmt.Sprint(i))+space()+":"+spell(shape, style, depth-1))
	}
	style.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return "{" + space() + strings.Join(items, ",") + "}"
}

func TestSpellingsOfOneValueAgree(t *testing.T) {
	style := rand.New(rand.NewPCG(1, 2))
	for seed := range uint64(2000) {
		a, b := spell(rand.New(rand.NewPCG(seed, 0)), style, 4), spell(rand.New(rand.NewPCG(seed, 0)), style, 4)
		if first, second := checkJSON(t, []byte(a)), checkJSON(t, []byte("\ufeff"+b)); first == nil || !bytes.Equal(first, second) {
			t.Fatalf("%s and %s became %s and %s", a, b, first, second)
		}
	}
}

func FuzzJSON(f *testing.F) {
	for _, seed := range []string{`{"b":[1.50,-0,1E+2],"a":"\u00e9\ud800","a":null}`, "\ufeff 9007199254740993", `"\ud83d\ude00\/"`, "[1e21,0.1e-7,tru]"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) { checkJSON(t, data) })
}

// hugePower finds numbers that would take too long to write out in full.
var hugePower = regexp.MustCompile(`[eE][-+]?\d{4}`)

// checkJSON holds the canonical form against encoding/json: the two accept the
// same input, and the form has the input's value.
func checkJSON(t *testing.T, data []byte) []byte {
	wantAsReleased(t, data)
	canonical, err := JSON(data)
	data = TrimBOM(data)
	limited := err != nil && (strings.Contains(err.Error(), "nested") || strings.Contains(err.Error(), "exponent"))
	if valid := json.Valid(data) && utf8.Valid(data); (err == nil) != valid && !limited {
		t.Fatalf("%q: got %v, and encoding/json says that valid is %t", data, err, valid)
	}
	if err != nil {
		return nil
	}
	if again, err := JSON(canonical); err != nil || !bytes.Equal(again, canonical) {
		t.Fatalf("%q became %q, and then %q (%v)", data, canonical, again, err)
	}
	// encoding/json reads all unpaired surrogates as one character, so that two
	// names may become one, and their order matter.
	if hugePower.Match(data) || bytes.Contains(canonical, []byte(`\ud`)) {
		return canonical
	}
	if !reflect.DeepEqual(exactValue(t, data), exactValue(t, canonical)) {
		t.Fatalf("%q became %q, which is another value", data, canonical)
	}
	return canonical
}

func exactValue(t *testing.T, data []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if decoder.UseNumber(); decoder.Decode(&value) != nil {
		t.Fatalf("%q does not decode", data)
	}
	return exact(value)
}

// exact spells the numbers in a decoded value as fractions in lowest terms.
func exact(value any) any {
	switch v := value.(type) {
	case json.Number:
		fraction, _ := new(big.Rat).SetString(string(v))
		return json.Number(fraction.String())
	case []any:
		for i := range v {
			v[i] = exact(v[i])
		}
	case map[string]any:
		for name := range v {
			v[name] = exact(v[name])
		}
	}
	return value
}
