package canon_test

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/big"
	"net/http"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	"github.com/semel/semel/internal/canon"
)

func init() {
	// The command line is parsed later, and wins.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
}

type money struct{ cents int }

type cache struct {
	mu      sync.Mutex
	entries map[string]int
}

type header struct {
	ID     string
	secret int
}

// union is like an SDK's: it reads a string, and writes an object.
type union struct{ OfString string }

func (u *union) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, &u.OfString) != nil {
		u.OfString = string(data)
	}
	return nil
}

// dated has the JSON methods of its time.
type dated struct {
	time.Time
	Cents int
}

// nullTime embeds a time too, and has methods of its own.
type nullTime struct {
	time.Time
	Valid bool
}

func (n *nullTime) UnmarshalJSON(data []byte) error {
	n.Valid = true
	return n.Time.UnmarshalJSON(data)
}

// price can be sent, but not read.
type price struct{ cents int }

func (p price) MarshalJSON() ([]byte, error) { return json.Marshal(map[string]int{"cents": p.cents}) }

// settings is read with a default, and keeps the text that it was read from.
type settings struct {
	Currency string `json:",omitempty"`
	text     string
	cents    int
}

func (s *settings) UnmarshalJSON(data []byte) error {
	type plain settings
	*s = settings{Currency: "EUR", text: string(data)}
	return json.Unmarshal(data, (*plain)(s))
}

// opaque is laid out as a message of protobuf's opaque API.
type opaque struct {
	sizeCache        int32
	xxx_hidden_Cents int // That is the generator's name.
}

func (*opaque) ProtoReflect() {}

type responseHeader http.Header

func pathOf(t *testing.T, err error) string {
	t.Helper()
	if loss, ok := errors.AsType[*canon.Loss](err); ok {
		return "lost " + loss.Path
	}
	if err != nil {
		t.Fatal(err)
	}
	return "nothing"
}

// lost says what is lost of a value in storing, and in sending if that differs.
func lost[T any](t *testing.T, value T) string {
	t.Helper()
	_, err := canon.Store(value)
	stored := pathOf(t, err)
	_, err = canon.Codec{}.Marshal(value)
	if sent := pathOf(t, err); sent != stored {
		return stored + ", sent: " + sent
	}
	return stored
}

func TestALossIsNamedByItsField(t *testing.T) {
	type left struct{ ID string }
	type right struct{ ID string }
	for i, c := range [][2]string{
		{lost(t, money{500}), "lost .cents"},
		{lost(t, &money{500}), "lost .cents"},
		{lost[any](t, money{500}), "lost .cents"},
		{lost(t, struct{ Lines []money }{[]money{{}, {5}}}), "lost .Lines[1].cents"},
		{lost(t, map[string]any{"price": money{5}}), `lost ["price"].cents`},
		{lost(t, map[string]money{"ada@example.com": {5}}), "lost [key].cents"},
		{lost(t, header{"a", 1}), "lost .secret"},
		{lost(t, struct{ header }{header{"a", 1}}), "lost .secret"},
		{lost(t, struct{ money }{money{1}}), "lost .money"},
		{lost(t, struct {
			left
			right
			N int
		}{left{"a"}, right{"b"}, 1}), "lost .left"},
		{lost(t, struct {
			Note  fmt.Stringer // It keeps the whole from decoding.
			Price money
		}{time.Second, money{5}}), "lost .Price.cents"},
		{lost(t, struct{ Cache *cache }{&cache{entries: map[string]int{"a": 1}}}), "lost .Cache.entries"},
		{lost(t, struct{ Arguments union }{union{"{}"}}), "lost .Arguments.OfString"},
		{lost(t, struct{ Name string }{"caf\xe9"}), "lost .Name"},
		{lost(t, map[string]int{"caf\xe9": 1}), "lost [key]"},
		{lost(t, map[string]any{"err": errors.New("no")}), `lost ["err"].s`},
		{lost(t, []dated{{time.Now(), 5}}), "lost [0].Cents"},
		{lost(t, settings{cents: 5}), "lost .cents"},
		{lost(t, &opaque{1, 5}), "lost .xxx_hidden_Cents"},
		{lost(t, map[string]big.Int{"a": *big.NewInt(5)}), "lost [key].abs"},

		{lost[any](t, json.Number("0.12345678901234567890123")), "lost , sent: nothing"},
		{lost(t, struct{ Price price }{price{5}}), "lost .Price.cents, sent: nothing"},
		{lost(t, struct{ Note fmt.Stringer }{time.Second}), "lost , sent: nothing"},
	} {
		if c[0] != c[1] {
			t.Errorf("case %d: got %q, want %q", i, c[0], c[1])
		}
	}
}

func TestOrdinaryValuesAreNotRefused(t *testing.T) {
	stamp := timestamppb.Now()
	_ = proto.Size(stamp) // That fills its unexported fields.
	locked := &cache{}
	locked.mu.Lock()
	type Exchange struct {
		Last *http.Response `json:"-"`
	}
	for i, got := range []string{
		lost(t, money{}), lost(t, locked), lost(t, "\ufffd"), lost(t, stamp), lost(t, &opaque{sizeCache: 1}),
		lost[any](t, nil), lost[*money](t, nil), lost(t, settings{text: "{ }"}), lost(t, nullTime{time.Now(), true}),
		lost(t, struct {
			At, Zero time.Time
			Big      *big.Int
			Decimal  pgtype.Numeric
			Address  netip.Addr
			Raw      json.RawMessage
			Number   json.Number
			None     []int  `json:",omitempty"`
			Client   *cache `json:"-"`
			Days     map[time.Time]int
		}{At: time.Now(), Big: big.NewInt(5), Decimal: pgtype.Numeric{Int: big.NewInt(1990), Exp: -2, Valid: true},
			Address: netip.IPv6Loopback(), None: []int{}, Client: locked, Days: map[time.Time]int{time.Now(): 1}}),
		lost(t, struct {
			ID string
			Exchange
			responseHeader
		}{"a", Exchange{new(http.Response)}, responseHeader{"Date": {"today"}}}),
		lost(t, map[string]any{"id": int64(9007199254740993), "n": 5, "tags": []string{"a"}, "at": time.Now(), "h": header{ID: "a"}, "p": price{5}}),
	} {
		if got != "nothing" {
			t.Errorf("case %d: %s", i, got)
		}
	}
}

func TestABigIntNeedsNoPointer(t *testing.T) {
	value := struct{ Wei big.Int }{*big.NewInt(5)}
	stored, errStored := canon.Store(value)
	sent, errSent := canon.Codec{}.Marshal(value)
	if string(stored) != `{"Wei":5}` || string(sent) != `{"Wei":5}` {
		t.Errorf("stored %s (%v), and sent %s (%v)", stored, errStored, sent, errSent)
	}
}

// anyType draws a type, which may have unexported fields somewhere in it.
func anyType(t *rapid.T, depth int) reflect.Type {
	leaves := []reflect.Type{
		reflect.TypeFor[int64](), reflect.TypeFor[uint64](), reflect.TypeFor[float64](), reflect.TypeFor[string](),
		reflect.TypeFor[bool](), reflect.TypeFor[[]byte](), reflect.TypeFor[any](), reflect.TypeFor[money](), reflect.TypeFor[header](),
	}
	switch shape := rapid.IntRange(0, min(4, depth*4)).Draw(t, "shape"); shape {
	case 1:
		return reflect.SliceOf(anyType(t, depth-1))
	case 2:
		return reflect.MapOf(reflect.TypeFor[string](), anyType(t, depth-1))
	case 3, 4:
		fields := make([]reflect.StructField, rapid.IntRange(1, 3).Draw(t, "fields"))
		for i := range fields {
			fields[i] = reflect.StructField{Name: fmt.Sprint("F", i), Type: anyType(t, depth-1)}
		}
		if shape == 4 {
			return reflect.PointerTo(reflect.StructOf(fields))
		}
		return reflect.StructOf(fields)
	}
	return rapid.SampledFrom(leaves).Draw(t, "leaf")
}

func anyValue(t *rapid.T, typ reflect.Type) reflect.Value {
	v, rarely := reflect.New(typ).Elem(), rapid.IntRange(0, 3).Draw(t, "rarely")/3
	switch {
	case typ == reflect.TypeFor[money]():
		v.Set(reflect.ValueOf(money{rarely}))
	case typ == reflect.TypeFor[header]():
		v.Set(reflect.ValueOf(header{"a", rarely}))
	case typ.Kind() == reflect.Interface:
		large := rapid.Int64Range(1<<53+1, 1<<63-1).Draw(t, "large")
		v.Set(reflect.ValueOf(rapid.SampledFrom([]any{large, -large, uint64(large) + 1<<63, 0.1, 5.0, "a"}).Draw(t, "held")))
	case typ.Kind() == reflect.String:
		v.SetString(rapid.String().Draw(t, "string") + strings.Repeat("\xff", rarely))
	case v.CanInt():
		v.SetInt(rapid.Int64().Draw(t, "int"))
	case v.CanUint():
		v.SetUint(rapid.Uint64().Draw(t, "uint"))
	case v.CanFloat():
		v.SetFloat(rapid.Float64().Draw(t, "float"))
	case typ.Kind() == reflect.Pointer:
		v.Set(anyValue(t, typ.Elem()).Addr())
	case typ.Kind() == reflect.Slice:
		v.Set(reflect.Append(v, anyValue(t, typ.Elem()), anyValue(t, typ.Elem())))
	case typ.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(typ))
		v.SetMapIndex(reflect.ValueOf(rapid.String().Draw(t, "key")), anyValue(t, typ.Elem()))
	case typ.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			field.Set(anyValue(t, field.Type()))
		}
	}
	return v
}

func TestAValueComesBackOrItsLossIsNamed(t *testing.T) {
	outcomes := map[bool]int{}
	rapid.Check(t, func(t *rapid.T) {
		for range 10 {
			typ := reflect.StructOf([]reflect.StructField{{Name: "V", Type: anyType(t, 3)}})
			value, back := anyValue(t, typ).Interface(), reflect.New(typ)
			encoded, err := json.Marshal(value)
			if err == nil {
				err = canon.Codec{}.Unmarshal(encoded, back.Interface())
			}
			if err != nil {
				t.Fatal(err)
			}
			_, loss := canon.Codec{}.Marshal(value)
			same := reflect.DeepEqual(value, back.Elem().Interface())
			if same != (loss == nil) {
				t.Fatalf("%#v came back as %#v, and the loss is %v", value, back.Elem(), loss)
			}
			outcomes[same]++
		}
	})
	if outcomes[true] == 0 || outcomes[false] == 0 {
		t.Errorf("the cases missed an outcome: %v", outcomes)
	}
}

func BenchmarkCodecOfAPlainStruct(b *testing.B) {
	type order struct {
		ID    string
		Cents int
		At    time.Time
	}
	value := order{"order-1", 100, time.Now()}
	for b.Loop() {
		encoded, _ := canon.Codec{}.Marshal(value)
		_ = canon.Codec{}.Unmarshal(encoded, new(order))
	}
}
