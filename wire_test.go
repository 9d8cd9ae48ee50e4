package semel_test

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// TestWireVectors pins the stored formats. If it fails, keys that are already in
// users' tables would no longer be found.
func TestWireVectors(t *testing.T) {
	identity := func(p []string) semel.Identity { return semel.Identity{Scope: p[0], Key: p[1], Hop: p[2]} }
	rules := map[string]func(p []string) string{
		"key":   func(p []string) string { return semel.DeriveKey(p...) },
		"child": func(p []string) string { return identity(p[1:]).Child(p[0], p[4]).Key },
		"hop":   func(p []string) string { return semel.Identity{Key: "k", Hop: p[0]}.Handoff(p[1], p[2]).Hop },
		"json": func(p []string) string {
			canonical, _ := canon.JSON([]byte(p[0]))
			return string(canonical)
		},
		"fingerprint": func(p []string) string {
			sum, _ := canon.Fingerprint(p[0], []byte(p[1]), p[2:]...)
			return hex.EncodeToString(sum)
		},
		"task": func(p []string) string { return schema.TaskID(p[0], identity(p[1:])).String() },
		"aside": func(p []string) string {
			sequence, _ := strconv.ParseUint(p[2], 10, 64)
			micros, _ := strconv.ParseInt(p[3], 10, 64)
			return schema.AsideID(p[0], &schema.Message{Stream: p[1], Sequence: sequence, StoredAt: time.UnixMicro(micros)}).String()
		},
		"effect":   func(p []string) string { return journal.EffectID(p[0], p[1], p[2], p[3]).String() },
		"undo":     func(p []string) string { return journal.UndoID(pg.ID(uuid.MustParse(p[0]))).String() },
		"memo":     func(p []string) string { return journal.MemoID(p[0], identity(p[1:]), p[4]).String() },
		"likeness": func(p []string) string { return journal.LikenessID(p[0], p[1], p[2:]).String() },
	}
	page, err := os.ReadFile("docs/wire.md")
	if err != nil {
		t.Fatal(err)
	}
	_, block, _ := strings.Cut(string(page), "```json")
	var vectors []json.RawMessage
	if err := json.NewDecoder(strings.NewReader(block)).Decode(&vectors); err != nil {
		t.Fatal(err)
	}
	checked := map[string]bool{}
	for _, vector := range vectors {
		var rule, want string
		var parts []string
		if err := json.Unmarshal(vector, &[]any{&rule, &parts, &want}); err != nil || rules[rule] == nil {
			t.Fatalf("cannot read %s: %v", vector, err)
		}
		if got := rules[rule](parts); got != want {
			t.Errorf("%s: got %s", vector, got)
		}
		checked[rule] = true
	}
	if len(checked) != len(rules) {
		t.Errorf("the page has vectors only for %v", checked)
	}
}
