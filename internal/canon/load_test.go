package canon_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/semel/semel/internal/canon"
)

type line struct {
	SKU   string `json:"sku"`
	Cents int    `json:"amount_cents"`
	Note  string `json:"note,omitempty"`
}

type basket struct {
	Lines []line         `json:"lines"`
	Extra map[string]any `json:"extra,omitempty"`
}

func TestLoadNoticesARenamedMember(t *testing.T) {
	for stored, want := range map[string]string{
		`{"lines":[{"sku":"a","cents":900}]}`:                              `["lines.cents"] ["lines.amount_cents" "lines.note"]`,
		`{"items":[{"sku":"a"}]}`:                                          `["items"] ["lines" "extra"]`,
		`{"lines":[{"sku":"a"}]}`:                                          "", // One was added.
		`{"lines":[{"sku":"a","amount_cents":1,"note":"n","colour":"r"}]}`: "", // One was removed.
		`{"lines":[{"sku":"a","cents":0}]}`:                                "",
		`{"LINES":[{"SKU":"a","amount_cents":1}],"gone":1}`:                `["gone"] ["extra"]`,
	} {
		_, err := canon.Load[basket]([]byte(stored))
		got := ""
		if renamed, ok := errors.AsType[*canon.RenamedError](err); ok {
			got = fmt.Sprintf("%q %q", []string(renamed.Stored), []string(renamed.Missing))
		}
		if got != want || (err == nil) != (want == "") {
			t.Errorf("%s: got %s (%v), want %s", stored, got, err, want)
		}
	}
}

func TestAPayloadForAnotherTypeIsRefusedWithTheNames(t *testing.T) {
	type item struct {
		Cents int `json:"cents"`
		rate  int //nolint:unused // A payload may have it.
	}
	type order struct {
		ID       string `json:"id"`
		Approved bool   `json:"approved"`
		Items    []item `json:"items"`
		Note     string `json:"note,omitempty"`
		Line2    string `json:"line2,omitempty"`
		Date     string `json:"date,omitempty"`
		PayeeID  string `json:"payee_id,omitempty"`
	}
	for payload, want := range map[string]string{
		`{"total":500}`:                             `has "total", and none of the members of canon_test.order: "id", "approved"`,
		`{"id":"a","approve":true}`:                 `has "approve" and lacks "approved"`,
		`{"id":"a","aprpoved":true}`:                `has "aprpoved" and lacks "approved"`,
		`{"id":"a","isApproved":true}`:              `has "isApproved" and lacks "approved"`,
		`{"id":"a","payeeId":"p"}`:                  `has "payeeId" and lacks "payee_id"`,
		`{"id":"a","items":[{"amount_cents":500}]}`: `has "items.amount_cents" and lacks "items.cents"`,
		`{"items":[{"cents":1,"rate":5}]}`:          `item.rate would be lost`,
		` null `:                                    "it is null",

		`{}`: "", `{"id":"a"}`: "", `{"id":"a","colour":"red"}`: "", `{"id":"a","approve":false}`: "",
		`{"approved":true,"approved_by":"ada"}`:                       "",
		`{"id":"a","internal_note":"n","line1":"l","data":1,"_":"x"}`: "",
		`{"id":"a","items":[{"colour":"red"},null]}`:                  "",
	} {
		err := canon.Codec{}.Unmarshal([]byte(payload), new(order))
		if (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %s", payload, err, want)
		}
	}
	for _, into := range []any{new(struct{}), new(*order), new(any), new(map[string]int), new(json.RawMessage)} {
		if err := (canon.Codec{}).Unmarshal([]byte(`null`), into); err != nil {
			t.Errorf("null for a %T: %v", into, err)
		}
	}
}

func TestAShapeThatNamesOnlySomeMembersRefusesNoName(t *testing.T) {
	const released = `{"kind":"an object","members":{"note":{"kind":"a string"}}}` // It left out embedded structs.
	if err := canon.Fits([]byte(released), []byte(`{"approved":true}`)); err != nil {
		t.Error(err)
	}
}

func TestOnlyLargeIntegersChangeTheirType(t *testing.T) {
	got, err := canon.Load[[]any]([]byte(`[9007199254740993,9007199254740992,18446744073709551615,123456789012345678901234,5,0.5,1e30,{"a":[-9007199254740993]}]`))
	want := []any{int64(9007199254740993), 9007199254740992.0, uint64(18446744073709551615), json.Number("123456789012345678901234"),
		5.0, 0.5, 1e30, map[string]any{"a": []any{int64(-9007199254740993)}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, %v", got, err)
	}
}

// counted decodes itself, through a type that has no methods.
type counted struct{ N int }

func (c *counted) UnmarshalJSON(data []byte) error {
	type plain counted
	return json.Unmarshal(data, (*plain)(c))
}

func TestAWholeNumberIsRespelledAndNothingElse(t *testing.T) {
	type order struct {
		Quantity int
		Sizes    map[string][]uint8
		Counted  counted
		Price    json.Number
		Signed   json.RawMessage
	}
	const rest = `"price":19.90,"signed":{"b":0.5, "a":1.0}}`
	for _, start := range []string{`{"quantity":2,`, ` {"quantity": 2.0 ,`, `{"quantity":2e0,"sizes":{"a":[1.0,20e-1]},`, `{"quantity":2.0,"counted":{"n":3.0},`} {
		var got order
		err := canon.Codec{}.Unmarshal([]byte(start+rest), &got)
		if err != nil || got.Quantity != 2 || got.Price != "19.90" || string(got.Signed) != `{"b":0.5, "a":1.0}` {
			t.Errorf("%s: got %+v, %v", start, got, err)
		}
	}
	if err := (canon.Codec{}).Unmarshal([]byte(`{"quantity":2.5}`), new(order)); err == nil {
		t.Error("2.5 filled an integer")
	}
}

func TestPayloadsWithOneFingerprintDecodeAlike(t *testing.T) {
	for _, pair := range [][2]string{
		{`{"lines":[{"amount_cents":1,"AMOUNT_CENTS":900}]}`, `{"lines":[{"AMOUNT_CENTS":900,"amount_cents":1}]}`},
		{`{"lines":[{"sku":"a","\u017fku":"b"}]}`, `{"lines":[{"ſku":"b","sku":"a"}]}`},
		{`{"extra":{"id":9007199254740993}}`, `{"extra":{"id":9007199254740993.0}}`},
	} {
		var seen [2]basket
		var fingerprints [2][]byte
		for i, payload := range pair {
			fingerprints[i], _ = canon.Fingerprint("s", []byte(payload))
			if err := (canon.Codec{}).Unmarshal([]byte(payload), &seen[i]); err != nil {
				t.Fatal(err)
			}
		}
		if !reflect.DeepEqual(fingerprints[0], fingerprints[1]) || !reflect.DeepEqual(seen[0], seen[1]) {
			t.Errorf("%s: a handler sees %+v", pair, seen)
		}
	}
}

func TestCanHaveFollowsAPath(t *testing.T) {
	for path, want := range map[string]bool{
		"lines.amount_cents": true, "Lines.SKU": true, "extra.any.thing": true, "lines.cents": false, "lines.sku.part": false, "": false,
	} {
		if got := canon.CanHave(reflect.TypeFor[*basket](), path); got != want {
			t.Errorf("%q: got %t", path, got)
		}
	}
}

func TestDifferencesNamesMembersAndNoValues(t *testing.T) {
	first, second := []byte(`{"a":1,"b":{"c":[{"d":"x"}],"e":2.0},"f":1}`), []byte(`{"b":{"e":2,"c":[{"d":"y"}]},"a":2,"g":1}`)
	if got := canon.Differences(first, second).String(); got != `"a", "b.c.d", "f", "g"` {
		t.Errorf("got %s", got)
	}
	if got := canon.Differences(first, second, "a", "b.e").String(); got != `"a"` {
		t.Errorf("with fields, got %s", got)
	}
}

func FuzzCodec(f *testing.F) {
	f.Add([]byte(`{"lines":[{"amount_cents":2.0,"SKU":"a","sku":"\""}],"extra":{"id":9007199254740993}}`))
	f.Fuzz(func(t *testing.T, payload []byte) {
		var direct, viaCanonical basket
		err := canon.Codec{}.Unmarshal(payload, &direct)
		_, _ = canon.Load[basket](payload)
		canonical, malformed := canon.JSON(payload)
		if malformed != nil || err != nil {
			return
		}
		if err := (canon.Codec{}).Unmarshal(canonical, &viaCanonical); err != nil || !reflect.DeepEqual(direct, viaCanonical) {
			t.Errorf("%s decodes to %+v, and %s to %+v (%v)", payload, direct, canonical, viaCanonical, err)
		}
	})
}
