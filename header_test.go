package semel_test

import (
	"bufio"
	"bytes"
	"errors"
	"net/http"
	"net/textproto"
	"reflect"
	"strings"
	"testing"

	"github.com/semel/semel"
)

func TestFromHeader(t *testing.T) {
	for raw, want := range map[string]string{
		`k`: "k", " k\t": "k", `"k"`: "k", `" k "`: " k ", `a"b`: `a"b`, `a\b`: `a\b`, `"a\"b\\"`: `a"b\`, "a, b": "a, b",
	} {
		if id, err := semel.FromHeader(map[string][]string{"iDEMPOTENCY-kEY": {raw}}); err != nil || id.Key != want {
			t.Errorf("%q: got %q (%v), want %q", raw, id.Key, err, want)
		}
	}
	for raw, want := range map[string]string{
		``: "empty", `""`: "empty", `" "`: "blank", `"`: "no closing quote", `"k\"`: "no closing quote", `"k";v=1`: "after its closing quote",
		`"\n"`: "escape", `"k\`: "escape", "a\nb": "control",
	} {
		if _, err := semel.FromHeader(map[string][]string{semel.HeaderKey: {raw}}); !errors.Is(err, semel.ErrInvalidKey) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", raw, err, want)
		}
	}
}

func TestFromHeaderWithRepeatsOrNoKey(t *testing.T) {
	for _, c := range []struct {
		header map[string][]string
		want   semel.Identity
		err    error
	}{
		{nil, semel.Identity{}, semel.ErrNoKey},
		{map[string][]string{"semel-scope": {"s"}}, semel.Identity{Scope: "s"}, semel.ErrNoKey},
		{map[string][]string{"Idempotency-\u212aey": {"k"}}, semel.Identity{}, semel.ErrNoKey}, // The Kelvin sign folds to k.
		{map[string][]string{"Idempotency-Key": {"k", `"k"`}, "idempotency-key": {"k"}}, semel.Identity{Key: "k"}, nil},
		{map[string][]string{"Idempotency-Key": {"k"}, "idempotency-key": {"K"}}, semel.Identity{}, semel.ErrInvalidKey},
		{map[string][]string{"Idempotency-Key": {"k"}, "Semel-Scope": {"", "s"}}, semel.Identity{}, semel.ErrInvalidKey},
	} {
		if got, err := semel.FromHeader(c.header); got != c.want || !errors.Is(err, c.err) {
			t.Errorf("%v: got %+v and %v, want %+v and %v", c.header, got, err, c.want, c.err)
		}
	}
}

func TestSetHeaderReplacesTheWholeIdentity(t *testing.T) {
	header := map[string][]string{"idempotency-key": {"old"}, "SEMEL-HOP": {"old"}, "Other": {"kept"}}
	semel.Identity{Key: "k", Scope: " s"}.SetHeader(header)
	if want := (map[string][]string{"Idempotency-Key": {"k"}, "Semel-Scope": {`" s"`}, "Other": {"kept"}}); !reflect.DeepEqual(header, want) {
		t.Errorf("got %v, want %v", header, want)
	}
}

// FuzzIdentitySurvivesTheWire writes and reads the header block as HTTP and NATS do.
func FuzzIdentitySurvivesTheWire(f *testing.F) {
	f.Add("k", "", "")
	f.Add(`"k\`, " ", "\u00a0é\u2028")
	f.Fuzz(func(t *testing.T, key, scope, hop string) {
		id := semel.Identity{Key: key, Scope: scope, Hop: hop, Root: hop, Parent: scope}
		if id.Validate() != nil {
			return
		}
		var wire bytes.Buffer
		sent := http.Header{}
		id.SetHeader(sent)
		_ = sent.Write(&wire)
		wire.WriteString("\r\n")
		received, err := textproto.NewReader(bufio.NewReader(&wire)).ReadMIMEHeader()
		if got, readErr := semel.FromHeader(received); err != nil || readErr != nil || got != id {
			t.Errorf("%q arrived as %q (%v, %v)", id, got, err, readErr)
		}
	})
}

func FuzzFromHeader(f *testing.F) {
	f.Add(`"k\""`, "semel-scope", "s")
	f.Add("k", "IDEMPOTENCY-KEY", `"k"`)
	f.Fuzz(func(t *testing.T, key, name, value string) {
		header := map[string][]string{semel.HeaderKey: {key}}
		header[name] = append(header[name], value)
		id, err := semel.FromHeader(header)
		if err != nil {
			if !errors.Is(err, semel.ErrInvalidKey) {
				t.Errorf("got %v", err)
			}
			return
		}
		id.SetHeader(header)
		if again, err := semel.FromHeader(header); err != nil || again != id || id.Validate() != nil {
			t.Errorf("%q was read back as %q (%v)", id, again, err)
		}
	})
}
