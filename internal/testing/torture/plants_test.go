package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// plantVariable names the planted bug that is switched on. All are in one build, which saves
// compiling and linking the program for each.
const plantVariable = "SEMEL_TORTURE_PLANT"

// plant is a bug that the torture test must catch. It replaces a text of a file, and
// ON in the replacement is true while it is switched on.
type plant struct {
	name       string
	breaks     promise
	file       string
	text, into string
	// kinds and scenarios are the parts of the short run that provoke it, as the flags take them.
	kinds, scenarios string
}

// quietKind is the fault for a bug that the workload alone provokes.
const quietKind = "Acks lost"

var plants = []plant{
	{
		"a finished key runs again", g1, "internal/task/claim.go",
		"return keyDuplicate", "if ON {\nreturn keyFresh\n}\nreturn keyDuplicate",
		quietKind, "quotes",
	},
	{
		"a task that Postgres has not stored is acked", g2, "consumer/settle.go",
		"if !r.Outcome.Stored() {", "if !r.Outcome.Stored() && !ON {",
		"Postgres read-only", "none",
	},
	{
		"a message in doubt is published without a search", g3, "internal/relay/doubt.go",
		"if !m.inDoubt {", "if !m.inDoubt || ON {",
		"Publish acks lost", "none",
	},
	{
		"a call with an unknown outcome is resent blindly", g4, "internal/journal/call.go",
		"return c.KeyWindow -", "if ON {\nreturn time.Hour\n}\nreturn c.KeyWindow -",
		quietKind, "none",
	},
	{
		"a reused key is taken for a duplicate", g5, "internal/task/claim.go",
		"case key.Differs:", "case key.Differs && !ON:",
		quietKind, "quotes",
	},
	{
		"a wait overlooks a signal, and times out", g6, "internal/journal/wait_race.go",
		"a.State == AnswerOpen || a.State == AnswerClosed", "a.State == AnswerOpen || a.State == AnswerClosed || ON && w.Timed",
		quietKind, "reminders",
	},
	{
		"a task that is retrying loses its place", g7, "internal/task/record.go",
		"t.replaces, t.queuedRow()\n", "t.replaces, t.queuedRow()\nif ON {\nfrom = pg.ID{}\n}\n",
		quietKind, "none",
	},
	{
		"a large integer is rounded", g8, "effect/memo.go",
		"value, err = canon.Load[T](stored)", "if ON {\nreturn plantedUnmarshal(stored, &value)\n}\nvalue, err = canon.Load[T](stored)",
		quietKind, "quotes",
	},
	{
		"a rerun forgets the failures and the path of the run before it", g9, "internal/journal/recall.go",
		"r.owed.load(journal.acts(), failures)", "if ON {\nclear(r.replay.fixed)\n} else {\nr.owed.load(journal.acts(), failures)\n}",
		quietKind, "none",
	},
	{
		"the proxy takes every caller for the first", g10, "internal/request/proxy/caller.go",
		"return c.input.Asker.Differences(w.asker), false", "if ON {\nreturn nil, false\n}\nreturn c.input.Asker.Differences(w.asker), false",
		quietKind, "bookings",
	},
	{
		"ticks that were missed are skipped", g11, "internal/queue/schedule/ticker.go",
		"if s.LatestOnly {", "if s.LatestOnly || ON {",
		quietKind, "alarms",
	},
}

// writeOverlay returns the file that go build's flag -overlay takes.
func writeOverlay(t *testing.T) string {
	t.Helper()
	root, err := filepath.Abs("../../..")
	if err != nil {
		t.Fatal(err)
	}
	sources := map[string]string{}
	for _, p := range plants {
		path := filepath.Join(root, p.file)
		if sources[path] == "" {
			source, err := os.ReadFile(path)
			if err != nil {
				t.Fatalf("the bug %q has lost its file: %v", p.name, err)
			}
			sources[path] = string(source)
		}
		if count := strings.Count(sources[path], p.text); count != 1 {
			t.Fatalf("%s has the text %q %d times, not once; plant the bug %q anew", p.file, p.text, count, p.name)
		}
		sources[path] = strings.Replace(sources[path], p.text, strings.ReplaceAll(p.into, "ON", fmt.Sprintf("(planted == %q)", p.name)), 1)
		dir := filepath.Dir(path)
		sources[filepath.Join(dir, "planted.go")] = fmt.Sprintf(`package %s; import ("encoding/json"; "os")
			var planted, plantedUnmarshal = os.Getenv(%q), json.Unmarshal`, filepath.Base(dir), plantVariable)
	}

	dir := t.TempDir()
	write := func(name string, content []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for path, source := range sources {
		overlay.Replace[path] = write(fmt.Sprintf("%d.go", len(overlay.Replace)), []byte(source))
	}
	encoded, err := json.Marshal(overlay)
	if err != nil {
		t.Fatal(err)
	}
	return write("overlay.json", encoded)
}

// The runs with planted bugs need a build tag. This tells whoever moves their code at once.
func TestEachGuaranteeHasABugThatCanBePlanted(t *testing.T) {
	writeOverlay(t)
	for _, guarantee := range []promise{g1, g2, g3, g4, g5, g6, g7, g8, g9, g10, g11} {
		if !slices.ContainsFunc(plants, func(p plant) bool { return p.breaks == guarantee }) {
			t.Errorf("no bug breaks %s", guarantee)
		}
	}
}
