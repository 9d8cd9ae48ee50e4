//go:build slow || deployment

package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

// opWay is one way to settle a reason, and the books that it must leave.
type opWay struct {
	reason, command string
	// before is what the operator has done by hand, as SQL.
	before string
	// thenDead is set if the task goes on to die, and is then discarded.
	thenDead                            bool
	outcome                             string
	orders, charges, refunds, delivered int
}

var opWays = []opWay{
	{reason: "failed", command: "redrive", outcome: "done", orders: 1},
	{reason: "panic", command: "redrive", outcome: "done", orders: 1},
	{reason: "permanent", command: "redrive", outcome: "done", orders: 1},
	{reason: "permanent", command: "discard", outcome: "discarded"},
	{reason: "permanent", command: "abandon", outcome: "abandoned"},
	{reason: "crashed", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "no_key", command: "discard"},
	{reason: "invalid_key", command: "discard"},
	{reason: "no_ordering_key", command: "redrive", outcome: "done", orders: 1},
	{reason: "undecodable", command: "discard", outcome: "discarded"},
	{reason: "bad_expiry", command: "redrive", outcome: "done", orders: 1},
	{reason: "bad_message", command: "redrive", outcome: "done", orders: 1},
	{reason: "no_handler", command: "redrive", outcome: "done", orders: 1},
	{reason: "conflict", command: "discard", outcome: "done", orders: 1},
	{reason: "snoozed", command: "redrive", outcome: "done", orders: 1},
	{reason: "interrupted", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "abandoning", command: "redrive", outcome: "abandoned", charges: 1, refunds: 1},
	{reason: "too_old", command: "discard", outcome: "discarded", orders: 1},
	{reason: "unclassified", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "tx_ended", command: "discard", outcome: "discarded", orders: 1},
	{reason: "dead_hook", command: "redrive", outcome: "done", orders: 1},
	{reason: "effect_unknown", command: `resolve --done --output "ch-order-effect_unknown"`, outcome: "done", orders: 1, charges: 1},
	{reason: "effect_unknown", command: "resolve --absent", before: "DELETE FROM charges", outcome: "done", orders: 1, charges: 1},
	{reason: "effect_partial", command: "resolve --absent", before: "DELETE FROM charges", outcome: "done", orders: 1, charges: 1},
	{reason: "effect_paused", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "look_alike", command: "approve", outcome: "done", orders: 1, charges: 1},
	{reason: "look_alike", command: "reject", thenDead: true, outcome: "discarded"},
	{reason: "look_alike", command: "discard", outcome: "discarded"},
	{reason: "paused", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "limited", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "misread", command: "redrive", outcome: "done", orders: 1, charges: 1},
	{reason: "unreached_call", command: "abandon", outcome: "abandoned", charges: 1, refunds: 1},
	{reason: "shared_call", command: "discard", outcome: "discarded", charges: 1},
	{reason: "undo_failed", command: "resolve --done", before: "INSERT INTO refunds SELECT key FROM charges", outcome: "abandoned", charges: 1, refunds: 1},
	{reason: "undo_failed", command: "resolve --absent", outcome: "abandoned", charges: 1, refunds: 1},
	{reason: "no_stream", command: "retry", outcome: "done", orders: 1, delivered: 1},
	{reason: "too_large", command: "drop", outcome: "done", orders: 1},
	{reason: "refused", command: "retry", outcome: "done", orders: 1, delivered: 1},
	{reason: "no_answer", command: "retry", outcome: "done", orders: 1, delivered: 1},
	{reason: "no_listener", command: "retry", outcome: "done", orders: 1, delivered: 1},
}

func TestEachReasonIsFoundAndSettled(t *testing.T) {
	t.Parallel()
	for _, reason := range admin.Reasons() {
		if parkedcases.NeedsNoRemedy(reason) {
			continue
		}
		if !slices.ContainsFunc(opWays, func(w opWay) bool { return w.reason == reason }) {
			t.Errorf("no test settles %s", reason)
		}
	}
	for _, way := range opWays {
		t.Run(way.reason+"/"+strings.Split(way.command, " --output")[0], func(t *testing.T) { way.follow(newOpShell(t)) })
	}
}

func (way opWay) follow(o opShell) {
	c := o.Park(way.reason)
	command := strings.Fields(way.command)
	ref := o.find(c, command[0])
	if way.before != "" {
		o.Exec(way.before)
	}
	// A running worker would settle these itself, and leave the command nothing to do.
	selfHealing := c.State == "stuck" || c.State == "retrying"
	if !selfHealing {
		c.Mend()
	}
	stdout, _ := o.typed("y\n", 0, append(command, ref, "--actor", "on-call", "--note", "ticket 12")...)
	o.says(stdout, "applied to 1 ")
	if selfHealing {
		c.Mend()
	}
	if way.thenDead {
		c.AwaitParked("dead", "permanent")
		o.says(o.semel(0, "list", "--key", c.Key, "--json"), "rejected as a look-alike by on-call: ticket 12")
		o.semel(0, "discard", "--key", c.Key, "--yes")
	}
	c.AwaitSettled()

	got := way
	got.orders, got.charges, got.refunds = c.Orders(), c.Charges(), c.Refunds()
	got.outcome = testenv.Value[string](o.Env, `SELECT coalesce(string_agg(outcome, ','), '') FROM semel.task_keys WHERE key = $1 AND consumer = $2`, c.Key, c.Reason)
	if c.State == "stuck" {
		got.delivered = c.Delivered()
	}
	if got != way {
		o.t.Errorf("the books say\n%+v, want\n%+v", got, way)
	}
	if n := o.Count(`SELECT count(*) FROM orders JOIN charges USING (key) WHERE charge <> id`); n > 0 {
		o.t.Error("an order has the wrong charge")
	}
	o.says(o.semel(0, "list", "audit"), "on-call", command[0], "ticket 12", way.reason)
	if way.reason != "effect_paused" { // Its first task is still held.
		o.says(o.semel(0, "status", "--check"), "Nothing needs attention.")
	}
}

// find goes from the status to the list and the timeline, as an operator would,
// and returns the ref that the command takes.
func (o opShell) find(c *parkedcases.Case, command string) (ref string) {
	o.t.Helper()
	status := exitAttention
	if c.State == "retrying" && c.Reason != "effect_paused" {
		status = 0
	}
	o.says(o.semel(status, "status", "--check"), c.State, c.Reason, admin.Remedy(c.Reason))
	list := []string{"list", "tasks", "--reason", c.Reason, "--state", c.State}
	switch command {
	case "resolve", "approve", "reject":
		o.says(o.semel(0, list...), c.Key)
		list = []string{"list", "effects"}
	case "retry", "drop":
		list[1] = "messages"
	}
	found := opJSON[admin.List[struct{ Ref string }]](o, 0, list...).Items
	if len(found) != 1 {
		o.t.Fatalf("semel %q lists %v, want one", list, found)
	}
	o.says(o.semel(0, list...), found[0].Ref)
	if c.Key != "" {
		o.says(o.semel(0, "inspect", c.Key), found[0].Ref, command, admin.Remedy(c.Reason))
	}
	return found[0].Ref
}
