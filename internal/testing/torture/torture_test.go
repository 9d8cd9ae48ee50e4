package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	serveIfWorker()
	serveIfNode()
	os.Exit(m.Run())
}

func TestEveryTaskTakesEffectOnceUnderEveryFault(t *testing.T) {
	var out strings.Builder
	err := torture(t.Context(), settings{tasks: 2000, faults: 20, seed: 1, kinds: quickKinds(), logs: t.TempDir(), progress: t.Output()}, &out)
	if t.Log(out.String()); err != nil {
		t.Fatal(err)
	}
}

func TestAPlanIsFixedByItsSeedAndHasEveryKind(t *testing.T) {
	same := func(a, b *fault) bool { return *a == *b }
	for _, count := range []int{len(kinds), 24, 500} {
		faults := plan(7, count, kinds)
		if len(faults) != count || !slices.EqualFunc(faults, plan(7, count, kinds), same) || slices.EqualFunc(faults, plan(8, count, kinds), same) {
			t.Errorf("the plan of %d faults has %d, or does not follow its seed", count, len(faults))
		}
		for _, k := range kinds {
			if !slices.ContainsFunc(faults, func(f *fault) bool { return f.kind == k }) {
				t.Errorf("the plan of %d faults lacks %s", count, k.name)
			}
		}
	}
}

func TestTheCheckerSeesEachKindOfDamage(t *testing.T) {
	work, now := workload{seed: 1, planned: 100, share: 100}, time.Now()
	copyAfterThaw := func(e *evidence, after time.Duration) {
		again := e.messages[0]
		again.stored = now.Add(after)
		e.messages, e.thaws = append(e.messages, again), []time.Time{now}
	}
	for name, c := range map[string]struct {
		damage func(*evidence)
		want   string
	}{
		"none":              {func(*evidence) {}, ""},
		"copy at a thaw":    {func(e *evidence) { copyAfterThaw(e, time.Millisecond) }, ""},
		"copy at no thaw":   {func(e *evidence) { copyAfterThaw(e, time.Minute) }, "2 events"},
		"lost row":          {func(e *evidence) { e.rows = e.rows[1:] }, "0 rows"},
		"second row":        {func(e *evidence) { e.rows = append(e.rows, e.rows[0]) }, "2 rows"},
		"lost event":        {func(e *evidence) { e.messages = e.messages[1:] }, "0 events"},
		"uncommitted event": {func(e *evidence) { e.messages[0].Nonce++ }, "different runs"},
		"second charge":     {func(e *evidence) { e.log = append(e.log, e.log[0]) }, "2 charges"},
		"second mail":       {func(e *evidence) { e.log = append(e.log, e.log[1]) }, "2 mails"},
		"changed plan":      {func(e *evidence) { e.rows[0].Cents++ }, "disagree"},
		"lost key":          {func(e *evidence) { e.messages[1].key = "new" }, "has the key"},
		"kept order":        {func(e *evidence) { e.sent, e.posted = []int{accounts, 1, 0, accounts}, []int{1, accounts, 0} }, ""},
		"lost order":        {func(e *evidence) { e.sent, e.posted = []int{accounts, 1, 0, accounts}, []int{1, 0, accounts} }, "was stored before"},
		"unsent task":       {func(e *evidence) { e.rows = append(e.rows, row{N: 1}) }, "never sent"},
	} {
		seen := evidence{
			rows:     []row{{Table: "trips", Nonce: 9, Charge: 1, Cents: 5}, {Table: "notices", Charge: 1, Mail: 2}},
			messages: []message{{event: event{Nonce: 9}, subject: eventSubject(0)}, {subject: notifySubject, key: "task-0"}},
			log:      []entry{{request{Cents: 5}, 1, false}, {request{Cents: 5}, 2, true}},
		}
		c.damage(&seen)
		got := strings.Join(check(work, 1, seen).violations, "\n")
		if (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: the checker says %q, want %q", name, got, c.want)
		}
	}
}
