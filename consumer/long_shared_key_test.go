package consumer_test

import (
	"cmp"
	"context"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
)

func TestLongTaskBehindAnotherTasksUnknownCallRunsOnceThatIsSettled(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(true)
	r.order("x")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		return longCalling(bank.blind(), task.Key)(semel.WithKey(ctx, "shared"), task)
	}))
	r.wantParked("x", "held", "effect_unknown", "")
	r.order("y")
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'y' AND state = 'retrying' AND reason = 'effect_unknown' AND attempts = 0`)
	wantEqual(t, "charges while it waits", bank.charges.Load(), 1)

	r.longOperate(admin.ResolveAbsent, "shared")
	r.waitCount(2, `SELECT count(*) FROM orders`)
}

func TestLongTaskBehindItsOwnUnknownCallUnderAnotherKeyIsHeld(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(false)
	r.order("x")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		label := "old"
		if bank.calls.Load() > 0 {
			label = "new"
		}
		return longCalling(bank.withLookup(), label)(semel.WithKey(ctx, "shared"), task)
	}))
	r.wantParked("x", "held", "effect_unknown", "did not call it under the same name and label")
	wantEqual(t, "calls", bank.calls.Load(), 1)
}

func TestLongTaskBehindAVersion1CallUnderAnotherKeyIsHeld(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(false)
	r.order("x")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		label := "old"
		if bank.calls.Load() > 0 {
			label = "new"
			r.Exec(`DELETE FROM semel.journal_effect_callers`) // Schema version 1 had none.
		}
		return longCalling(bank.withLookup(), label)(semel.WithKey(ctx, "shared"), task)
	}))
	r.wantParked("x", "held", "effect_unknown", "did not call it under the same name and label")
}

func TestOperatorSeesATasksCallsUnderAnotherKey(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(false)
	fee := bank.blind()
	fee.Undo = nil
	r.order("x")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		return cmp.Or(longCalling(fee, "fee")(semel.WithKey(ctx, "shared"), task), semel.Permanent(errBroken))
	}))
	r.wantParked("x", "held", "effect_unknown", "")
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	preview := func(action admin.Action) admin.Target {
		result, err := operator.Do(t.Context(), admin.Request{Action: action, Filter: admin.Filter{Key: "x"}, DryRun: true, Actor: "test"})
		must(t, err)
		return result.Targets[0]
	}
	wantEqual(t, "why a discard is skipped", preview(admin.Discard).Skipped, "it has an unknown effect; resolve that first")

	r.longOperate(admin.ResolveAbsent, "shared")
	r.waitParked("x", "dead")
	if what := preview(admin.Abandon).What; !strings.Contains(what, "(fee)") {
		t.Errorf("the preview of an abandon is %q, and names no call that will stand", what)
	}
}

func TestDiscardLeavesALookAlikeToAnotherTaskThatSharesIt(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	charge := bank.blind()
	charge.LookAlike = &effect.LookAlike[int]{Exact: func(int) []string { return []string{"same"} }, Window: time.Hour}
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		if task.Key != "first" {
			ctx = semel.WithKey(ctx, "shared")
		}
		return longCalling(charge, "fee")(ctx, task)
	}))
	r.order("first")
	r.waitCount(1, `SELECT count(*) FROM orders`)
	for _, key := range []string{"x", "y"} {
		r.order(key)
		r.wantParked(key, "held", "look_alike", "")
	}
	r.longOperate(admin.Discard, "x")
	r.wantCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'held'`)
	r.longOperate(admin.Approve, "shared")
	r.waitCount(2, `SELECT count(*) FROM orders`)
}
