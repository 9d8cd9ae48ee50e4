package semeltest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/queue/schedule"
)

// AllowNewKey says that handlers choose the keys of tasks on this subject on
// purpose, so that [Env.Run] does not report their keys as lost. It may have
// wildcards.
func (e *Env) AllowNewKey(subject string) { e.newKeys = append(e.newKeys, subject) }

// entryKeys is the keys that the test itself has sent or enqueued so far, and
// the last message of each stream.
func (e *Env) entryKeys() (keys []string, last map[string]uint64) {
	e.t.Helper()
	keys, last = collect(e, pgx.RowTo[string], `SELECT key FROM semel.relay_unsent`), map[string]uint64{}
	for _, m := range e.Messages(">") {
		keys, last[m.at.stream] = append(keys, m.Identity.Key), m.at.sequence
	}
	return slices.DeleteFunc(keys, func(key string) bool { return key == "" }), last
}

// reportLostKeys looks at the tasks that came into being while the workers ran.
// The test was waiting, so a handler sent them.
func (e *Env) reportLostKeys(entryKeys []string, last map[string]uint64) {
	e.t.Helper()
	for _, m := range e.tasks() {
		key := m.Identity.Key
		kept := key != "" && key == m.Identity.Parent || slices.Contains(entryKeys, key) || isDerived(key) || !schedule.TickOf(m.Header).IsZero()
		if m.at.sequence > last[m.at.stream] && !kept && !subject.AnyCovers(e.newKeys, m.Subject) {
			e.reportLost(fmt.Sprintf("a handler sent a task to %s without its own key or a derived one, "+
				"so the next worker cannot tell a repeat from new work; send it with task.Handoff or task.Emit", m.Subject))
		}
	}
	type repeat struct{ Name, Label, First, Second string }
	for _, r := range collect(e, pgx.RowToStructByPos[repeat], `
		SELECT DISTINCT a.name, a.label, a.consumer, b.consumer FROM semel.journal_effects a
		JOIN semel.journal_effects b USING (name, scope, label, fingerprint)
		JOIN semel.task_keys k ON (k.scope, k.key) = (b.scope, b.key) AND a.key IN (k.parent, k.root)
		WHERE a.key <> b.key AND a.undoes IS NULL AND b.undoes IS NULL`) {
		e.reportLost(fmt.Sprintf("%s repeated the effect %s (%q) of %s, with the same input, under another key; "+
			"pass the task on with task.Handoff, which keeps the key, not task.Emit", r.Second, r.Name, r.Label, r.First))
	}
}

// isDerived reports whether a key has the form that Emit and DeriveKey give it.
func isDerived(key string) bool {
	return len(key) == len(semel.DeriveKey()) && strings.Trim(key, "0123456789abcdef") == ""
}

func (e *Env) reportLost(problem string) {
	e.t.Helper()
	if !e.reported[problem] {
		e.reported[problem] = true
		e.t.Errorf("semeltest: lost key: %s", problem)
	}
}
