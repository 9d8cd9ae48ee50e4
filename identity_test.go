package semel_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/semel/semel"
)

func TestValidate(t *testing.T) {
	long := strings.Repeat("k", semel.MaxKeyLength)
	for id, want := range map[semel.Identity]string{
		{Key: long, Scope: long, Hop: long, Root: long, Parent: long}: "",
		{Key: ` "ключ" `}:               "",
		{Scope: "s"}:                    "no idempotency key",
		{Key: " \u00a0"}:                "blank",
		{Key: long + "k"}:               "Idempotency-Key is 256 bytes",
		{Key: strings.Repeat("é", 128)}: "256 bytes",
		{Key: "k", Scope: "\xff"}:       "Semel-Scope is not valid UTF-8",
		{Key: "k", Hop: "a\x00"}:        "Semel-Hop holds a control",
		{Key: "k", Root: "a\r\nb: c"}:   "Semel-Root holds a control",
		{Key: "k", Parent: "\u0085"}:    "Semel-Parent holds a control",
	} {
		err := id.Validate()
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || errors.Is(err, semel.ErrInvalidKey) == (id.Key == "")) {
			t.Errorf("%q: got %v, want %q", id, err, want)
		}
	}
}

func TestLineage(t *testing.T) {
	entry := semel.Identity{Key: "k", Scope: "acme"}
	passed := entry.Handoff("a", "x")
	child := passed.Child("b", "y")
	grandchild := child.Child("c", "z")
	for got, want := range map[semel.Identity]semel.Identity{
		passed:     {Key: "k", Scope: "acme", Hop: passed.Hop, Root: "k", Parent: "k"},
		child:      {Key: child.Key, Scope: "acme", Root: "k", Parent: "k"},
		grandchild: {Key: grandchild.Key, Scope: "acme", Root: "k", Parent: child.Key},
	} {
		if got != want || got.Validate() != nil {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

// The names are short and from two letters, so that any two paths that a careless
// encoding would confuse are likely to be tried.
func TestDifferentPathsNeverMeet(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func() string { return []string{"", "a", "b", "aa", "ab"}[random.IntN(5)] }
	paths := map[[3]string]string{}
	for range 5000 {
		id := semel.Identity{Key: "k" + word(), Scope: word()}
		path := id.Key + "/" + id.Scope
		for range random.IntN(4) {
			sender, name := word(), word()
			if path += "/" + sender + "/" + name; random.IntN(2) == 0 {
				id, path = id.Child(sender, name), path+"/child"
			} else {
				id, path = id.Handoff(sender, name), path+"/handoff"
			}
		}
		at := [3]string{id.Scope, id.Key, id.Hop}
		if other, ok := paths[at]; ok && other != path {
			t.Fatalf("%s and %s both lead to %q", path, other, at)
		}
		paths[at] = path
	}
}

func TestContext(t *testing.T) {
	id := semel.Identity{Key: "k", Scope: "s", Hop: "h", Root: "r", Parent: "p"}
	ctx := semel.NewContext(t.Context(), id)
	for got, want := range map[semel.Identity]semel.Identity{
		semel.FromContext(t.Context()):               {},
		semel.FromContext(ctx):                       id,
		semel.FromContext(semel.WithKey(ctx, "new")): {Key: "new", Scope: "s"},
		semel.FromContext(semel.WithScope(ctx, "t")): {Key: "k", Scope: "t", Hop: "h", Root: "r", Parent: "p"},
	} {
		if got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestNewKeyIsARandomUUID(t *testing.T) {
	key := semel.NewKey()
	if id, err := uuid.Parse(key); err != nil || id.Version() != 4 || key == semel.NewKey() {
		t.Errorf("got %q (%v)", key, err)
	}
}

func FuzzDeriveKey(f *testing.F) {
	f.Add("ab", "c", "a", "bc")
	f.Add("", "\x00\x00\x00\x00", "\x00\x00\x00\x00", "")
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		key := semel.DeriveKey(a, b)
		if err := (semel.Identity{Key: key}).Validate(); err != nil {
			t.Error(err)
		}
		if (key == semel.DeriveKey(c, d)) != (a == c && b == d) || key == semel.DeriveKey(a+b) || key == semel.DeriveKey(a, b, "") {
			t.Error("the parts do not decide the key")
		}
	})
}
