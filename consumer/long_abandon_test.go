package consumer_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
)

const longAbandoned = `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`

// longThen is think, and then the error.
func longThen(think longHandler, end error) longHandler {
	return func(ctx context.Context, task *longTask) error {
		if err := think(ctx, task); err != nil {
			return err
		}
		return end
	}
}

func TestLongAbandoningCommitsFirstAndIsFinal(t *testing.T) {
	r, g, bank := newRig(t), newGate(), new(longBank)
	e := bank.blind()
	e.Undo = func(context.Context, string, int, string) error { return g.pass(t.Context(), nil, nil) }
	r.run(r.longWorker(longThen(longCalling(e, "a", "b"), semel.Abandon(errBroken)), longEffects(e)))
	r.order("o1")
	g.waitEntered(t, 1)
	r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE abandoning`)
	r.wantCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'undoing' AND label = 'b'`)
	g.open()
	r.waitCount(1, longAbandoned)
	_, err := r.ask("o1", order{ID: "o1"})
	wantError(t, err, semel.ErrGivenUp.Error())
	r.wantOnce(0)
	wantEqual(t, "calls and undos", [2]int32{bank.calls.Load(), g.entered.Load()}, [2]int32{2, 2})
}

func TestLongRunningOutOfAttemptsUndoesNothingUntilAnOperatorAbandons(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.blind()
	r.run(r.longWorker(longThen(longCalling(e, "a"), errBroken), longEffects(e), attemptsOf(2)))
	r.order("o1")
	r.wantParked("o1", "dead", "failed", errBroken.Error())
	wantEqual(t, "refunds", bank.refunds.Load(), 0)
	r.longOperate(admin.Abandon, "o1")
	r.waitCount(1, longAbandoned)
	wantEqual(t, "charges and refunds", [2]int32{bank.charges.Load(), bank.refunds.Load()}, [2]int32{1, 1})
}

func TestLongAbandoningWaitsForAnUnknown(t *testing.T) {
	t.Parallel()
	for action, refunds := range map[admin.Action]int32{admin.ResolveDone: 1, admin.ResolveAbsent: 0} {
		t.Run(string(action), func(t *testing.T) {
			r, bank := newRig(t), longLosingFirst(refunds == 1)
			r.run(r.longWorker(longCalling(bank.blind(), "a"), longEffects(bank.blind())))
			r.order("o1")
			r.waitParked("o1", "held")
			r.longOperate(admin.Abandon, "o1")
			r.wantParked("o1", "held", "effect_unknown", errLongLost.Error())
			r.longOperate(action, "o1")
			r.waitCount(1, longAbandoned)
			wantEqual(t, "calls and refunds", [2]int32{bank.calls.Load(), bank.refunds.Load()}, [2]int32{1, refunds})
		})
	}
}

func TestLongUndoThatDoesNotSucceedHoldsTheTask(t *testing.T) {
	t.Parallel()
	for reason, cause := range map[string]error{"effect_unknown": errLongLost, "undo_failed": semel.Permanent(errBroken)} {
		t.Run(reason, func(t *testing.T) {
			r, e, undos := newRig(t), new(longBank).blind(), new(atomic.Int32)
			e.Undo = func(context.Context, string, int, string) error {
				return []error{semel.Definite(errBroken), cause, nil}[undos.Add(1)-1]
			}
			r.run(r.longWorker(longThen(longCalling(e, "a"), semel.Abandon(errBroken)), longEffects(e)))
			r.order("o1")
			r.wantParked("o1", "held", reason, cause.Error())
			wantEqual(t, "undos", undos.Load(), 2)
			r.longOperate(admin.ResolveAbsent, "o1")
			r.waitCount(1, longAbandoned)
			wantEqual(t, "undos", undos.Load(), 3)
		})
	}
}
