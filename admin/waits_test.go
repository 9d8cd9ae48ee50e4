package admin_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

func (d desk) approvalsStatus() (*admin.Status, admin.Consumer) {
	d.t.Helper()
	status, err := d.Status(d.t.Context())
	d.must(err)
	return status, status.Consumers[slices.IndexFunc(status.Consumers, func(c admin.Consumer) bool { return c.Name == "approvals" })]
}

func (d desk) approve(key string) {
	d.t.Helper()
	_, err := d.Signal(d.t.Context(), admin.SignalRequest{Key: key, Name: "approval", Payload: []byte(`{"approved":true}`), Actor: "tester"})
	d.must(err)
}

func TestWaitingIsNotStuckHoweverLongItLasts(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "r1", parkedcases.Request{})
	d.await(0, `SELECT count(*) FROM semel.journal_wakeups WHERE due_at <= now()`)
	a.Stop()
	d.Exec(`UPDATE semel.task_pending SET created_at = now() - interval '2 days'`)
	status, c := d.approvalsStatus()
	if c.Waiting.Count != 1 || c.Held.Count+c.Retrying.Count != 0 || c.Unattended || len(status.Attention) != 0 {
		t.Errorf("one task waits and nothing else is so, but the status is %+v", status)
	}
	d.requireFaults("retention:warning")

	// As a worker leaves it when it has woken the task, and when that run has failed.
	for _, change := range []string{
		`UPDATE semel.task_pending SET state = 'retrying', reason = 'woken', due_at = now(), waits = NULL, updated_at = now()`,
		`UPDATE semel.task_pending SET reason = 'failed'; UPDATE semel.journal_waits SET ended_at = now()`,
	} {
		d.Exec(change)
		status, c = d.approvalsStatus()
		if age := status.At.Sub(c.Retrying.Oldest); c.Retrying.Count != 1 || age > time.Hour {
			t.Errorf("after %s, %d tasks have been retrying for %s", change, c.Retrying.Count, age)
		}
	}
}

func TestAWaitShowsItsHeldChildFirst(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "r1", parkedcases.Request{Checks: 15, HoldLast: true})
	a.Stop()
	d.Exec(`UPDATE semel.journal_answers SET state = 'open' WHERE kind = 'child'`) // As if the others were still on their way.
	list, err := d.Tasks(t.Context(), admin.Filter{State: "waiting"}, admin.Page{})
	d.must(err)
	w := list.Items[0].Waits[0]
	if w.OpenChildren != 15 || len(w.Children) != 10 || w.Children[0].Name != "check-14" || w.Children[0].State != "held" || w.Children[1].State != "queued" {
		t.Fatalf("the wait is %+v", w)
	}
	if want := "15 children, such as " + w.Children[0].Key + " (held)"; w.String() != want {
		t.Errorf("the wait reads %q, want %q", w, want)
	}
}

func TestActionsOnWaitingTasks(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "abandoned", parkedcases.Request{})
	a.Ask("", "discarded", parkedcases.Request{})
	for _, action := range []admin.Action{admin.Redrive, admin.Abandon, admin.Discard} {
		d.do(admin.Request{Action: action, All: true}, 0, 0)
		d.do(admin.Request{Action: action, Filter: admin.Filter{Consumer: "approvals"}}, 0, 0)
	}
	d.do(admin.Request{Action: admin.Discard, Filter: admin.Filter{State: "waiting"}, DryRun: true}, 2, 0)
	d.do(onKey(admin.Redrive, "abandoned"), 0, 1)
	for key, action := range map[string]admin.Action{"abandoned": admin.Abandon, "discarded": admin.Discard} {
		d.do(onKey(action, key), 1, 0)
		d.approve(key)
		a.AwaitEnd(key, key)
	}
	d.require(0, `SELECT count(*) FROM orders`)
	d.require(2, `SELECT count(*) FROM semel.task_receipts WHERE receipt = 'late'`)

	// Settling a held child lets its parent go on.
	a.Ask("", "parent", parkedcases.Request{Checks: 1, HoldLast: true})
	d.approve("parent")
	a.Mend()
	d.do(admin.Request{Action: admin.Redrive, Filter: admin.Filter{Root: "parent", Reason: "unclassified"}}, 1, 0)
	a.AwaitEnd("parent", "done")
}

func TestAWorkerCompletesTheDiscardOfAWaitingTaskWithAHook(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Stop()
	a.OnEnd = func(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) error {
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, task.Identity.Key, task.Outcome)
		return err
	}
	a.Start()
	a.Ask("", "r1", parkedcases.Request{})
	a.Stop()
	d.do(onKey(admin.Discard, "r1"), 1, 0)
	status, _ := d.approvalsStatus()
	if g := status.Attention[0]; g.Reason != "discarding" || g.NeedsPerson || g.Remedy == "" {
		t.Errorf("the task shows as %+v", g)
	}
	d.approve("r1")
	d.require(1, `SELECT count(*) FROM semel.task_receipts WHERE receipt = 'late'`)
	a.Start()
	a.AwaitEnd("r1", "discarded")
	if got := a.Verdicts("r1"); got != "discarded" {
		t.Errorf("the hook wrote %q", got)
	}
}

func TestADiscardThatAwaitsItsHookIsNotRepeatedAndGivesWayToAnAbandon(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Stop()
	a.OnEnd = func(context.Context, pgx.Tx, consumer.EndedTask) error { return nil }
	a.Start()
	a.Ask("", "r1", parkedcases.Request{})
	a.Stop()
	d.Exec(`UPDATE semel.task_pending SET state = 'retrying', reason = 'failed', due_at = now() + interval '1 hour'`)
	list, err := d.Tasks(t.Context(), admin.Filter{Key: "r1"}, admin.Page{})
	d.must(err)
	discard := admin.Request{Action: admin.Discard, Filter: admin.Filter{Refs: []string{list.Items[0].Ref}}}
	d.do(discard, 1, 0)
	d.do(discard, 0, 1)

	d.do(onKey(admin.Abandon, "r1"), 1, 0)
	a.Start()
	a.AwaitEnd("r1", "abandoned")
}

func TestListsFilterByRoot(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "r1", parkedcases.Request{Checks: 2, HoldLast: true})
	a.Ask("", "r10", parkedcases.Request{Checks: 3, HoldLast: true})
	unknown := d.Park("effect_unknown")
	d.Exec(`UPDATE semel.task_keys SET root = 'r1' WHERE key = $1`, unknown.Key)
	for root, want := range map[string][3]int{"r1": {2, 2, 1}, "r10": {2, 3, 0}, "r": {}, unknown.Key: {1, 0, 1}} {
		tasks, err := d.Tasks(t.Context(), admin.Filter{Root: root}, admin.Page{})
		d.must(err)
		messages, err := d.Messages(t.Context(), admin.Filter{Root: root, State: "sent"}, admin.Page{})
		d.must(err)
		effects, err := d.Effects(t.Context(), admin.Filter{Root: root}, admin.Page{})
		d.must(err)
		if got := [3]int{len(tasks.Items), len(messages.Items), len(effects.Items)}; got != want {
			t.Errorf("under %s are %v tasks, messages and effects, want %v", root, got, want)
		}
	}
}

func TestDueWorkWithNoLiveWorkerIsReported(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "r1", parkedcases.Request{})
	d.await(1, `SELECT count(*) FROM semel.upkeep_copies`)
	d.await(0, `SELECT count(*) FROM semel.journal_wakeups WHERE due_at <= now()`)
	d.Exec(`CREATE TABLE alive AS SELECT * FROM semel.upkeep_copies`)
	a.Stop()
	d.approve("r1")
	answered, err := d.Tasks(t.Context(), admin.Filter{Key: "r1"}, admin.Page{})
	d.must(err)
	if waits := answered.Items[0].Waits; len(waits) > 0 {
		t.Errorf("the task has its answer, and is said to wait for %v", waits)
	}
	for _, step := range []struct {
		what, change string
		overdue      int64
	}{
		{"a wakeup that is not yet due", `UPDATE semel.journal_wakeups SET due_at = now() + interval '1 hour'`, 0},
		{"an overdue wakeup", `UPDATE semel.journal_wakeups SET due_at = now() - interval '5 min'`, 1},
		{"a live worker", `INSERT INTO semel.upkeep_copies SELECT * FROM alive; UPDATE semel.upkeep_copies SET alive_until = now() + interval '1 hour'`, 0},
		{"a worker that was killed", `UPDATE semel.upkeep_copies SET alive_until = now()`, 1},
		{"an overdue retry", `DELETE FROM semel.journal_wakeups;
			UPDATE semel.task_pending SET state = 'retrying', due_at = now() - interval '5 min'`, 1},
		{"recent activity", `INSERT INTO semel.task_activity VALUES ('approvals', date_trunc('minute', now()), 1, 0, 0) ON CONFLICT DO NOTHING`, 1},
	} {
		d.Exec(step.change)
		findings, err := d.Doctor(t.Context())
		d.must(err)
		warned := slices.ContainsFunc(findings, func(f admin.Finding) bool {
			return f.Check == "no_worker" && f.Severity == admin.Warning && strings.Contains(f.Message, "1 due task")
		})
		if _, c := d.approvalsStatus(); c.Overdue.Count != step.overdue || c.Unattended != (step.overdue > 0) || warned != c.Unattended {
			t.Errorf("with %s, the consumer is %+v, and doctor warned: %t", step.what, c, warned)
		}
	}

	testenv.Eventually(t, "a backlog with no worker to be reported", func() bool {
		a.Submit("", "r2", parkedcases.Request{})
		_, c := d.approvalsStatus()
		return c.Unattended
	})
}
