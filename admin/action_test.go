package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// The broker would swallow a redrive that was published again under the same id.
func TestRedriveInsideTheDuplicateWindow(t *testing.T) {
	d := newDesk(t)
	c := d.Park("permanent")
	c.Mend()
	d.do(onKey(admin.Redrive, c.Key), 1, 0)
	c.AwaitSettled()
	stream, err := d.JS.Stream(t.Context(), "TASKS")
	d.must(err)
	info := stream.CachedInfo()
	if time.Since(info.State.FirstTime) > info.Config.Duplicates {
		t.Fatal("the duplicate window has passed")
	}
	if c.Orders() != 1 || info.State.Msgs != 1 {
		t.Errorf("%d orders and %d tasks in the stream, want one of each", c.Orders(), info.State.Msgs)
	}
}

func TestBulkRedriveIsSpreadAndAudited(t *testing.T) {
	d := newDesk(t)
	_, stop := d.deadTasks(250)
	stop()
	request := admin.Request{Action: admin.Redrive, Filter: admin.Filter{Subject: "tasks.*.odd", Error: "closed"}, Spread: 125 * time.Minute, DryRun: true}
	d.do(request, 125, 0)
	d.require(250, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	d.require(0, `SELECT count(*) FROM semel.admin_audit`)

	var progress []int
	request.DryRun, request.Progress = false, func(done, total int) { progress = append(progress, done, total) }
	result := d.do(request, 125, 0)
	if !slices.Equal(progress, []int{100, 125, 125, 125}) {
		t.Errorf("progress was %v", progress)
	}
	d.require(125, `SELECT count(*) FROM generate_series(0, 124) i JOIN semel.task_pending ON due_at = $1::timestamptz + i * interval '1 min'
		WHERE state = 'retrying' AND attempts = 0 AND subject = 'tasks.shop.odd'`, result.At)
	d.require(125, `SELECT count(DISTINCT key) FROM semel.admin_audit WHERE actor = 'tester' AND action = 'redrive'`)
}

func TestDiscardedKeyAbsorbsLaterCopies(t *testing.T) {
	d := newDesk(t)
	c := d.Park("permanent")
	d.do(onKey(admin.Discard, c.Key), 1, 0)
	c.Mend()
	c.Submit()
	d.await(1, `SELECT duplicates FROM semel.task_keys WHERE outcome = 'discarded'`)
	d.require(0, `SELECT count(*) FROM orders`)
	d.require(1, `SELECT count(*) FROM semel.admin_audit WHERE detail LIKE 'tasks.permanent.short was dead (permanent)%from TASKS at 1%'`)
}

func TestActionsThatDoNotApplyAreSkipped(t *testing.T) {
	d := newDesk(t)
	unknown, conflict, alike := d.Park("effect_unknown"), d.Park("conflict"), d.Park("look_alike")
	for why, request := range map[string]admin.Request{
		"resolve that first":     onKey(admin.Discard, unknown.Key),
		"no held look-alike":     onKey(admin.Approve, unknown.Key),
		"nothing to undo":        onKey(admin.Abandon, conflict.Key),
		"approve or reject it":   onKey(admin.ResolveDone, alike.Key),
		"already known to be":    onKey(admin.ResolveAbsent, alike.Key+"-first"),
		"by ref, key or reason":  {Action: admin.Redrive, Filter: admin.Filter{Consumer: d.Park("unclassified").Reason}},
		"be a conflict again":    onKey(admin.Redrive, conflict.Key),
		"for its unknown call":   onKey(admin.Redrive, unknown.Key),
		"would be held again":    onKey(admin.Redrive, alike.Key),
		"it is gone":             onRef(admin.Discard, "7b0c0000-0000-4000-8000-000000000000"),
		"waiting, and not stuck": {Action: admin.Drop, Filter: admin.Filter{Key: conflict.Key, State: "waiting"}},
	} {
		if got := d.do(request, 0, 1).Targets[0].Skipped; !strings.Contains(got, why) {
			t.Errorf("%s was skipped because %q, want %q", request.Action, got, why)
		}
	}
	d.require(0, `SELECT count(*) FROM semel.admin_audit`)

	d.do(found(unknown.Key), 1, 0)
	d.do(onKey(admin.Discard, unknown.Key), 1, 0)
}

func TestAbandonUndoesAnEffectOnceItIsResolved(t *testing.T) {
	d := newDesk(t)
	c := d.Park("effect_unknown")
	c.Mend()
	d.do(onKey(admin.Abandon, c.Key), 1, 0)
	c.AwaitParked("held", "effect_unknown")
	d.do(found(c.Key), 1, 0)
	c.AwaitSettled()
	if c.Orders() != 0 || c.Charges() != 1 || c.Refunds() != 1 {
		t.Errorf("%d orders, %d charges and %d refunds, want 0, 1 and 1", c.Orders(), c.Charges(), c.Refunds())
	}
}

func TestOutputThatDoesNotDecodeCanBeReplacedOnce(t *testing.T) {
	for name, want := range map[string]struct {
		abandon         bool
		state, reason   string
		orders, refunds int
	}{
		"for the handler": {false, "held", "misread", 1, 0},
		"for the undo":    {true, "held", "undo_failed", 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDesk(t)
			c := d.Park("effect_unknown")
			if c.Mend(); want.abandon {
				d.do(onKey(admin.Abandon, c.Key), 1, 0)
				c.AwaitParked("held", "effect_unknown")
			}
			d.Exec(`UPDATE semel.journal_effects SET shape = '{}'`) // As for a type that decodes itself.
			with := func(r admin.Request, output string) admin.Request { r.Output = []byte(output); return r }
			typo := d.do(with(onKey(admin.ResolveDone, c.Key), `{"id": 7}`), 1, 0)
			c.AwaitParked(want.state, want.reason)
			ref, _, _ := strings.Cut(typo.Targets[0].Ref, "@")
			d.require(1, `SELECT count(*) FROM semel.task_pending WHERE error LIKE '%semel resolve ' || $1 || ' --done --output%'`, ref)

			d.do(onRef(admin.ResolveAbsent, ref), 0, 1)
			d.do(onKey(admin.ResolveDone, c.Key), 0, 1)
			d.do(with(onRef(admin.ResolveDone, ref), `"ch-`+c.Key+`"`), 1, 0)
			d.do(with(onRef(admin.ResolveDone, ref), `"another"`), 0, 1)
			c.AwaitSettled()
			if c.Orders() != want.orders || c.Charges() != 1 || c.Refunds() != want.refunds {
				t.Errorf("%d orders, %d charges and %d refunds, want %d, 1 and %d", c.Orders(), c.Charges(), c.Refunds(), want.orders, want.refunds)
			}
		})
	}
}

func TestStaleRefIsSkipped(t *testing.T) {
	d := newDesk(t)
	d.deadTasks(1)
	preview := d.do(admin.Request{Action: admin.Redrive, All: true, DryRun: true}, 1, 0)
	seen := preview.Targets[0].Ref
	d.do(onRef(admin.Redrive, seen), 1, 0)
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)

	d.do(onRef(admin.Redrive, seen), 0, 1)
	d.do(admin.Request{Action: admin.Discard, All: true, Filter: admin.Filter{Before: preview.At}}, 0, 0)
	id, _, _ := strings.Cut(seen, "@")
	d.do(onRef(admin.Discard, id), 1, 0)
}

func TestDropLetsTheNextInOrderGo(t *testing.T) {
	d := newDesk(t)
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.place", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
		task.Emit("first", "nowhere.first", 1, outbox.OrderingKey("account"))
		task.Emit("second", "events.second", 2, outbox.OrderingKey("account"))
		return 0, nil
	})
	stop := d.Run(t.Context(), w)
	d.submit("tasks.shop.place", "k")
	d.await(1, `SELECT count(*) FROM semel.relay_outbox WHERE reason = 'no_stream'`)
	stop()

	d.Exec(`UPDATE semel.relay_outbox SET token = gen_random_uuid(), due_at = now() + '1 h' WHERE reason IS NOT NULL`)
	d.do(onKey(admin.Drop, "k"), 0, 1)
	d.do(onKey(admin.Retry, "k"), 0, 1)
	d.Exec(`UPDATE semel.relay_outbox SET token = NULL, due_at = now() + '1 h', floor_stream = 'OLD', floor_seq = 7`)
	d.do(onKey(admin.Retry, "k"), 1, 0)
	d.require(1, `SELECT count(*) FROM semel.relay_outbox WHERE due_at <= now() AND floor_stream = 'OLD' AND floor_seq = 7`)
	d.do(onKey(admin.Drop, "k"), 1, 0)
	d.require(1, `SELECT count(*) FROM semel.relay_outbox WHERE due_at <= now() AND subject = 'events.second'`)
	d.require(1, `SELECT count(*) FROM semel.relay_unsent`)
}

func TestScopeBoundsAnAction(t *testing.T) {
	d := newDesk(t)
	d.deadTasks(1)
	d.must(consumer.Submit(semel.WithScope(t.Context(), "acme"), d.JS, "tasks.shop.even", "k0", 1))
	d.await(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	d.do(admin.Request{Action: admin.Discard, Filter: admin.Filter{Key: "k0", Scope: new("")}}, 1, 0)
	if left := testenv.Value[string](d.Env, `SELECT scope FROM semel.task_pending`); left != "acme" {
		t.Errorf("the task in scope %q is left", left)
	}
}

func TestBadRequestsAreRefused(t *testing.T) {
	d := newDesk(t)
	d.Park("effect_unknown")
	d.Park("undo_failed")
	key := admin.Filter{Key: "k"}
	for i, r := range []admin.Request{
		{Action: "delete", Filter: key},
		{Action: admin.Discard},
		{Action: admin.Discard, Filter: admin.Filter{Refs: []string{}, Before: time.Now()}},
		{Action: admin.Discard, Filter: admin.Filter{Name: "charge"}},
		{Action: admin.Discard, Filter: admin.Filter{State: "ded"}},
		{Action: admin.Discard, Filter: admin.Filter{Reason: "tired"}},
		{Action: admin.Discard, Filter: admin.Filter{Subject: "a.>.b"}},
		{Action: admin.Discard, Filter: admin.Filter{Key: "a\x00"}},
		{Action: admin.Discard, Filter: admin.Filter{Refs: []string{"order-1"}}},
		{Action: admin.Discard, Filter: admin.Filter{Refs: []string{""}}},
		{Action: admin.Discard, Filter: key, Actor: " "},
		{Action: admin.Discard, Filter: key, Note: strings.Repeat("x", 1025)},
		{Action: admin.Discard, Filter: key, Spread: time.Second},
		{Action: admin.Drop, Filter: admin.Filter{Stream: "EVENTS"}},
		{Action: admin.Republish, Filter: admin.Filter{State: "stuck"}},
		{Action: admin.ResolveDone, Filter: key, Output: []byte("ch_1")},
		{Action: admin.ResolveAbsent, Filter: key, Output: []byte("1")},
		{Action: admin.ResolveDone, All: true, Output: []byte("1")},
	} {
		if r.Actor == "" {
			r.Actor = "tester"
		}
		if _, err := d.Do(t.Context(), r); !errors.Is(err, admin.ErrInvalid) {
			t.Errorf("request %d gave %v", i, err)
		}
	}
	d.require(0, `SELECT count(*) FROM semel.admin_audit`)
}
