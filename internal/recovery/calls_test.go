package recovery_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

func TestLostCallUnderAnotherKeyIsUndone(t *testing.T) {
	r := newRig(t)
	var refunds atomic.Int32
	charge := r.bank.withLookup()
	charge.Undo = func(context.Context, string, int, string) error { refunds.Add(1); return nil }
	charge.UndoLookup = func(context.Context, string, int, string) (effect.Status, error) { return effect.Absent, nil } // The lost run made no refund.
	pay := func(ctx context.Context, t *task) error { return calling(charge)(semel.WithKey(ctx, "order-1"), t) }
	r.effects = []effect.Declared{charge}
	r.lose("tasks.long", 1, pay)
	r.recover()
	r.start(func(ctx context.Context, t *task) error {
		if err := pay(ctx, t); err != nil {
			return err
		}
		return semel.Abandon(errors.New("sold out"))
	})
	r.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`)
	r.wantCharges(1)
	if got := refunds.Load(); got != 1 {
		t.Errorf("the bank made %d refunds, want 1", got)
	}
}

func TestLostCallStillHoldsItsLookAlike(t *testing.T) {
	r := newRig(t)
	charge := r.bank.withLookup()
	charge.LookAlike = &effect.LookAlike[int]{Exact: func(int) []string { return []string{"order-1"} }, Window: time.Hour}
	r.lose("tasks.long", 1, calling(charge))
	r.recover()
	r.start(calling(charge))
	r.awaitOrders(2)
	r.submit("tasks.long", "twin", 1)
	r.await(1, held+` AND reason = 'look_alike'`)
	r.wantCharges(1)
}
