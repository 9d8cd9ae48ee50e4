package main

import (
	"io"
	"strings"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/text"
)

// opAnswer does something between the question and the answer.
type opAnswer func() string

func (f opAnswer) Read(p []byte) (int, error) { return copy(p, f()), io.EOF }

func TestActionsAskFirstAndTakeOnlyWhatWasShown(t *testing.T) {
	o := newOpShell(t)
	o.Park("permanent")
	o.Park("panic")
	for _, input := range []string{"", "n\n", "\n", "yep\n"} {
		_, stderr := o.typed(input, 1, "discard", "--all")
		o.says(stderr, "order-permanent", "would apply to 2 tasks", "[y/N]", "--yes")
	}
	o.says(o.semel(0, "discard", "--all", "--dry-run", "--yes"), "would apply to 2 tasks")
	if n := o.Count(`SELECT count(*) FROM semel.task_pending`); n != 2 {
		t.Fatalf("%d tasks are left", n)
	}

	// Meanwhile one task is parked anew, and another appears.
	o.Park("failed")
	o.Exec(`UPDATE semel.task_pending SET state = 'held' WHERE reason = 'failed'`)
	answer := opAnswer(func() string {
		if _, err := o.Pool.Exec(t.Context(), `UPDATE semel.task_pending SET state = 'dead', updated_at = now() WHERE reason <> 'permanent'`); err != nil {
			t.Error(err)
		}
		return "yes\n"
	})
	var out strings.Builder
	if status := run(t.Context(), []string{"discard", "--state", "dead", "--database-url", o.DatabaseURL}, answer, &out, io.Discard); status != exitAttention {
		t.Errorf("the status is %d", status)
	}
	o.says(out.String(), "applied to 1 task", "Skipped 1: it has changed")
	if n := o.Count(`SELECT count(*) FROM semel.task_pending WHERE reason IN ('panic', 'failed')`); n != 2 {
		t.Errorf("%d of the tasks that were not confirmed are left", n)
	}
}

func TestOperatorExitStatuses(t *testing.T) {
	o := newOpShell(t)
	c := o.Park("effect_unknown")
	for _, want := range []struct {
		status       int
		line, phrase string
	}{
		{0, "status", "effect_unknown"},
		{0, "version", "needs schema version 3"},
		{0, "doctor", "Fix: "},
		{0, "__complete redrive --reason look", "look_alike"},
		{1, "status --schema other", "semel migrate"},
		{exitUsage, "redrive", "needs refs or a filter"},
		{exitUsage, "redrive order-1", "filter by key"},
		{exitUsage, "redrive --state dead --key=", "it is empty"},
		{exitUsage, "redrive --key a --key b", "given twice"},
		{exitUsage, "redrive --since yesterday", "give an age"},
		{exitUsage, "resolve --key k", "--done or --absent"},
		{exitUsage, "resolve --key k --done --absent", "--done or --absent"},
		{exitUsage, "resolve --key k --done --output ch_1", "not JSON"},
		{exitUsage, "list --state ded", "the states are"},
		{exitUsage, "list things", "things"},
		{exitUsage, "status --schema a;b", "schema name"},
		{exitAttention, "discard --yes --key " + c.Key, "resolve that first"},
		{exitAttention, "doctor --strict", "replica"},
		{exitAttention, "doctor --schema other", "semel migrate"},
		{exitNoMatch, "inspect nobody", "nothing is known"},
		{exitNoMatch, "inspect --scope acme " + c.Key, "give --scope"},
		{exitNoMatch, "redrive --key nobody", "no task matches"},
	} {
		o.says(o.semel(want.status, strings.Fields(want.line)...), want.phrase)
	}

	o.NATS.Stop()
	o.says(o.semel(0, "status"), "backlog of effect_unknown is unknown", "held")
	o.says(o.semel(exitAttention, "doctor"), "connect to NATS")
	o.says(o.semel(1, "republish", "--all"), "connect to NATS")
	if result := opJSON[admin.Result](o, 0, "resolve", "--done", "--output", `"ch-1"`, "--key", c.Key, "--yes"); result.Applied != 1 {
		t.Errorf("with no broker the result is %+v", result)
	}
}

func TestRepublishCommandSkipsWhatIsStored(t *testing.T) {
	o := newOpShell(t)
	c := o.Park("conflict")
	c.Mend()
	o.semel(0, "discard", "--all", "--yes")
	c.AwaitSettled()
	o.says(o.semel(0, "republish", "--since", "1h"), "Skipped 1: the broker still has it")
	if err := o.Stream("EVENTS", "events.>").Purge(t.Context()); err != nil {
		t.Fatal(err)
	}
	stdout, _ := o.typed("y\n", 0, "republish", "--stream", "EVENTS")
	o.says(stdout, "applied to 1 message")
	if c.AwaitSettled(); len(o.Messages("EVENTS")) != 1 {
		t.Error("the message is not back")
	}
}

func TestOperatorOutputIsOnlyText(t *testing.T) {
	o := newOpShell(t)
	c := o.Park("undecodable")
	c.Mend()
	const key, payload = "it's\u202e; --", "\x1b[2J\x7f\u009b\t\n"
	if err := consumer.Submit(semel.WithScope(t.Context(), "acme"), o.JS, "tasks.undecodable.short", key, []byte(payload)); err != nil {
		t.Fatal(err)
	}
	c.Key = key
	c.AwaitParked("dead", "undecodable")
	if got := opJSON[admin.Timeline](o, 0, "inspect", key); got.Scope != "acme" || string(got.Tasks[0].Payload) != payload {
		t.Errorf("the timeline is %+v", got)
	}
	for _, args := range [][]string{
		{"inspect", key}, {"inspect", key, "--json"}, {"list"}, {"list", "--key", key, "--json"},
		{"discard", "--key", key, "--yes", "--note", payload, "--actor", payload}, {"list", "audit"},
	} {
		for line := range strings.SplitSeq(o.semel(0, args...), "\n") {
			if text.Safe(line) != line {
				t.Errorf("semel %q printed %q", args, line)
			}
		}
	}
}
