package canon_test

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/big"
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

func lost[T any](t *testing.T, value T) string {
	t.Helper()
	encoded, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	switch loss := canon.Lost(value, encoded); {
	case loss == nil:
		return "nothing"
	case loss.Whole:
		return "whole " + loss.Path
	default:
		return "part " + loss.Path
	}
}

func TestLostNamesTheField(t *testing.T) {
	stamp := timestamppb.Now()
	_ = proto.Size(stamp) // That fills its unexported fields.
	locked := &cache{}
	locked.mu.Lock()
	type left struct{ ID string }
	type right struct{ ID string }
	for i, c := range [][2]string{
		{lost(t, money{500}), "whole .cents"},
		{lost(t, &money{500}), "whole .cents"},
		{lost[any](t, money{500}), "whole .cents"},
		{lost(t, struct{ Lines []money }{[]money{{}, {5}}}), "whole .Lines[1].cents"},
		{lost(t, map[string]any{"price": money{5}}), `whole ["price"].cents`},
		{lost(t, map[string]money{"ada@example.com": {5}}), "whole [key].cents"},
		{lost(t, struct {
			Header header
			Price  money
		}{header{"a", 1}, money{5}}), "whole .Price.cents"},
		{lost(t, header{"a", 1}), "part .secret"},
		{lost(t, struct{ header }{header{"a", 1}}), "part .secret"},
		{lost(t, struct {
			left
			right
			N int
		}{left{"a"}, right{"b"}, 1}), "part .left"},
		{lost(t, struct{ Cache *cache }{&cache{entries: map[string]int{"a": 1}}}), "part .Cache.entries"},
		{lost(t, struct{ Arguments union }{union{"{}"}}), "part .Arguments.OfString"},
		{lost(t, struct{ Name string }{"caf\xe9"}), "part .Name"},
		{lost[any](t, json.Number("0.12345678901234567890123")), "part "},
		{lost(t, map[string]any{"err": errors.New("no")}), `whole ["err"].s`},

		{lost(t, money{}), "nothing"},
		{lost(t, locked), "nothing"},
		{lost(t, "\ufffd"), "nothing"},
		{lost(t, stamp), "nothing"},
		{lost(t, struct {
			At, Zero time.Time
			Big      *big.Int
			Decimal  pgtype.Numeric
			Address  netip.Addr
			Raw      json.RawMessage
			Number   json.Number
			None     []int  `json:",omitempty"`
			Client   *cache `json:"-"`
		}{At: time.Now(), Big: big.NewInt(5), Decimal: pgtype.Numeric{Int: big.NewInt(1990), Exp: -2, Valid: true},
			Address: netip.IPv6Loopback(), None: []int{}, Client: locked}), "nothing"},
		{lost(t, map[string]any{"id": int64(9007199254740993), "n": 5, "tags": []string{"a"}, "at": time.Now(), "h": header{ID: "a"}}), "nothing"},
	} {
		if c[0] != c[1] {
			t.Errorf("case %d: lost %q, want %q", i, c[0], c[1])
		}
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
			same, loss := reflect.DeepEqual(value, back.Elem().Interface()), canon.LostInSending(value, encoded)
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

func BenchmarkLostOfAPlainStruct(b *testing.B) {
	value := struct {
		ID    string
		Cents int
		At    time.Time
	}{"order-1", 100, time.Now()}
	encoded, _ := json.Marshal(value)
	for b.Loop() {
		_ = canon.Lost(value, encoded)
	}
}
