package canon

import (
	"bytes"
	"strings"
	"testing"
)

func TestFingerprint(t *testing.T) {
	for _, c := range []struct {
		a, b, fields string
		same         bool
	}{
		{`{"a":1,"b":2}`, `{"b":2.0, "a":1}`, "", true},
		{`9007199254740993`, `9007199254740992`, "", false},
		{`"1"`, `1`, "", false},
		{`[1,2]`, `[2,1]`, "", false},
		{`{"a":1,"a":2}`, `{"a":2,"a":1}`, "", false},
		{`not json`, `not  json`, "", false},
		{`{"a":1,"b":2}`, `{"A":1,"b":3}`, "a", true},
		{`{"a":1}`, `{"a":2}`, "a", false},
		{`{"a":1}`, `{"b":1}`, "a b", false},
		{`{"a":1}`, `{"a":1,"b":null}`, "a b", false},
		{`{"a":1}`, `{"a":1,"A":2}`, "a", false},
		{`{"x":1}`, `{"x":2}`, "a", false},
		{`{"a":[{"x":1}]}`, `{"a":[{"x":2}]}`, "a.b", false},
		{`{"a":[{"b":1,"x":1}]}`, `{"a":[{"b":1,"x":2}]}`, "a.b", true},
		{`{"a":[{"b":1},{"b":2}]}`, `{"a":[{"b":1,"b":2}]}`, "a.b", false},
		{`{"a":[[{"b":1}],[{"b":2}]]}`, `{"a":[[{"b":1},{"b":2}],[]]}`, "a.b", false},
		{`[{"sku":"a","off":5},{"sku":"b"}]`, `[{"sku":"a"},{"sku":"b","off":5}]`, "sku off", false},
	} {
		a, _ := Fingerprint("s", []byte(c.a), strings.Fields(c.fields)...)
		b, _ := Fingerprint("s", []byte(c.b), strings.Fields(c.fields)...)
		if bytes.Equal(a, b) != c.same {
			t.Errorf("%s and %s by the fields %q: want same to be %t", c.a, c.b, c.fields, c.same)
		}
	}
}

func FuzzFingerprint(f *testing.F) {
	f.Add([]byte(`{"b":[{"c":1.0},[{"C":2}]],"a":"\u0041"}`), "a", "b.c")
	f.Fuzz(func(t *testing.T, payload []byte, one, two string) {
		sum, err := Fingerprint("s", payload, one, two)
		if err == nil {
			payload, _ = JSON(payload)
		}
		same, _ := Fingerprint("s", payload, two, one, two)
		other, _ := Fingerprint("t", payload, one, two)
		if len(sum) != 33 || sum[0] != version || !bytes.Equal(sum, same) || bytes.Equal(sum, other) {
			t.Errorf("got %x, %x for the same content and %x for another subject", sum, same, other)
		}
	})
}

func TestCodec(t *testing.T) {
	type order struct{ Cents int64 }
	for _, data := range []string{`{"Cents":100}`, "\ufeff" + `{"cents":100.0}`, `{"Cents":1e2}`} {
		var got order
		if err := (Codec{}).Unmarshal([]byte(data), &got); err != nil || got.Cents != 100 {
			t.Errorf("%s: got %+v (%v)", data, got, err)
		}
	}
	for _, data := range []string{`{"Cents":1.5}`, `{"Cents":"1"}`, `{"Cents":1e19}`, ""} {
		if err := (Codec{}).Unmarshal([]byte(data), new(order)); err == nil {
			t.Errorf("%q decodes", data)
		}
	}
	var raw []byte
	data, err := Codec{}.Marshal([]byte("\xff"))
	if err != nil || (Codec{}).Unmarshal(data, &raw) != nil || string(raw) != "\xff" || (Codec{}).Unmarshal(nil, new(struct{})) != nil {
		t.Errorf("bytes came back as %q (%v), or an empty payload is not an empty struct", raw, err)
	}
}
