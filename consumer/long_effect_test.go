package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestLongRetrySeesTheSameMemoAndEachNamedCallOnce(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	fee := bank.blind()
	fee.Name = "fee"
	var asked atomic.Int32
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		label, err := effect.Memo(ctx, "plan", func(context.Context) (string, error) { return fmt.Sprint(asked.Add(1)), nil })
		if err = errors.Join(err, longCalling(bank.blind(), label)(ctx, task), longCalling(fee, label)(ctx, task)); task.Attempt < 3 {
			return errBroken
		}
		return err
	}, longEffects(bank.blind(), fee)))
	r.order("o1")
	r.wantOnce(1)
	r.submit(placeOrder, "o1", order{ID: "o1", Cents: 5})
	r.waitParked("o1", "conflict")
	wantEqual(t, "questions to the model", asked.Load(), 1)
	wantEqual(t, "charges", bank.charges.Load(), 2)
}

func TestLongCallThatOutlastsSeveralAckWaitsIsMadeOnce(t *testing.T) {
	r, g := newRig(t), newGate()
	proxy, proxied := r.natsProxy()
	proxy.DropHeartbeats(wirefault.Match{})
	bank := &longBank{answer: func(int32) (bool, error) { return true, g.pass(t.Context(), nil, nil) }}
	for range 2 {
		r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
			if err := longCalling(bank.blind(), "a")(ctx, task); err != nil || task.Attempt > 1 {
				return err
			}
			return errBroken
		}, proxied, leaseOf(time.Second)))
	}
	r.order("o1")
	testenv.Eventually(t, "three deliveries", func() bool {
		info := r.durable("orders")
		return info != nil && info.Delivered.Consumer >= 3
	})
	g.open()
	r.wantOnce(1)
	wantEqual(t, "calls", bank.calls.Load(), 1)
}

func TestLongUnknownHoldsTheTaskWhateverTheHandlerReturns(t *testing.T) {
	r, bank := newRig(t), &longBank{answer: func(int32) (bool, error) { return true, errLongLost }}
	e := bank.blind()
	e.PauseAfter = 100
	ends := map[string]error{
		"nil": nil, "error": errBroken, "permanent": semel.Permanent(errBroken), "abandon": semel.Abandon(errBroken),
		"snooze": semel.Snooze(time.Hour), "panic": nil, "other input": nil,
	}
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		_, _ = e.Do(ctx, "a", 1)
		_, _ = e.Do(ctx, "the model asks again", 1)
		switch task.Key {
		case "panic":
			panic("handler")
		case "other input":
			_, err := e.Do(ctx, "a", 2)
			return err
		}
		return ends[task.Key]
	}))
	for key := range ends {
		r.order(key)
		r.wantParked(key, "held", "effect_unknown", "resolve it as done or absent")
	}
	r.wantOnce(0)
	wantEqual(t, "calls", int(bank.calls.Load()), len(ends))
}

func TestLongHeldTaskGoesOnWhenItsEffectIsResolved(t *testing.T) {
	t.Parallel()
	for action, charged := range map[admin.Action]bool{admin.ResolveDone: true, admin.ResolveAbsent: false} {
		t.Run(string(action), func(t *testing.T) {
			r, bank := newRig(t), longLosingFirst(charged)
			r.run(r.longWorker(longCalling(bank.blind(), "a"), attemptsOf(1)))
			r.order("o1")
			r.wantParked("o1", "held", "effect_unknown", errLongLost.Error())
			r.Exec(`UPDATE semel.task_pending SET state = 'retrying', due_at = now(), attempts = 0`) // As a redrive by reason does.
			r.waitParked("o1", "held")
			wantEqual(t, "calls after a redrive", bank.calls.Load(), 1)
			r.longOperate(action, "o1")
			r.wantOnce(1)
			wantEqual(t, "charges", bank.charges.Load(), 1)
		})
	}
}

func TestLongEffectResolvedWhileTheHandlerRunsDoesNotHoldTheTask(t *testing.T) {
	r, g, bank := newRig(t), newGate(), longLosingFirst(true)
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		return errors.Join(longCalling(bank.blind(), "a")(ctx, task), g.pass(ctx, nil, nil))
	}))
	r.order("o1")
	g.waitEntered(t, 1)
	r.longOperate(admin.ResolveDone, "o1")
	g.open()
	r.wantOnce(1)
}

func TestLongUnknownIsLookedUpOnATimerWithNoMoreAttempts(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(false)
	e, lookups := bank.withLookup(), new(atomic.Int32)
	e.Lookup = func(ctx context.Context, reference string, in int) (string, effect.Status, error) {
		lookups.Add(1)
		return bank.withLookup().Lookup(ctx, reference, in)
	}
	r.run(r.longWorker(longCalling(e, "a"), attemptsOf(2)))
	r.order("o1")
	testenv.Eventually(t, "three lookups", func() bool { return lookups.Load() >= 3 })
	wantEqual(t, "calls before the settle time", bank.calls.Load(), 1)
	r.longSettle()
	r.wantOnce(1)
	wantEqual(t, "charges", bank.charges.Load(), 1)
}

func TestLongLastAttemptThatTurnsOutDoneGoesOnToItsOtherEffects(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(false)
	r.run(r.longWorker(longCalling(bank.withLookup(), "a", "b"), attemptsOf(1)))
	r.order("o1")
	r.waitParked("o1", "retrying")
	bank.charged.Store(testenv.Value[string](r.Env, `SELECT id::text FROM semel.journal_effects`), true)
	r.wantOnce(1)
	wantEqual(t, "calls", bank.calls.Load(), 2)
}

func TestLongResendsEndHeldAndNotDead(t *testing.T) {
	r, bank := newRig(t), &longBank{answer: func(int32) (bool, error) { return false, errLongLost }}
	e := bank.blind()
	e.KeyWindow = 24 * time.Hour
	r.run(r.longWorker(longCalling(e, "a"), attemptsOf(3)))
	r.order("o1")
	r.wantParked("o1", "held", "effect_unknown", errLongLost.Error())
	wantEqual(t, "calls", bank.calls.Load(), 3)
}

func TestLongPartialWithNoCleanupIsHeld(t *testing.T) {
	r, e := newRig(t), longLosingFirst(false).blind()
	e.Lookup = func(context.Context, string, int) (string, effect.Status, error) { return "", effect.Partial, nil }
	r.run(r.longWorker(longCalling(e, "a")))
	r.order("o1")
	r.waitParked("o1", "retrying")
	r.longSettle()
	r.wantParked("o1", "held", "effect_partial", "no Cleanup")
}

func TestLongPauseKeepsAnOutageFromMakingTheBacklogUnknown(t *testing.T) {
	r, bank := newRig(t), &longBank{answer: func(n int32) (bool, error) {
		if n <= 3 {
			return false, errLongLost
		}
		return true, nil
	}}
	e := bank.blind()
	e.PauseAfter = 2
	r.order(orderIDs(12)...)
	r.run(r.longWorker(longCalling(e, "a"), concurrencyOf(1), attemptsOf(1)))
	r.wantOnce(9)
	r.wantCount(1, `SELECT (count(*) > 0)::int FROM semel.task_attempts WHERE reason = 'effect_paused' AND attempt = 0`)
	r.wantCount(3, `SELECT count(*) FROM semel.task_pending WHERE state = 'held'`)
}

func TestLongTaskHeldForACallThatReportsLateGoesOnByItself(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.blind()
	e.Timeout = 3 * time.Second
	r.order("o1")
	wake := r.longFreeze(probe.AfterCall, longCalling(e, "a"))
	r.run(r.longWorker(longCalling(e, "a"), leaseOf(time.Second)))
	r.wantParked("o1", "held", "effect_unknown", "did not report back")
	wake()
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wantEqual(t, "calls", bank.calls.Load(), 1)
}

func TestLongTaskThatPassesAnOpenEffectByIsHeld(t *testing.T) {
	t.Parallel()
	for name, labels := range map[string][]string{"under a new label": {"b"}, "with no call": nil} {
		t.Run(name, func(t *testing.T) {
			r, bank := newRig(t), new(longBank)
			r.order("o1")
			r.longFreeze(probe.AfterCall, longCalling(bank.blind(), "a"))
			r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
				_ = longCalling(bank.blind(), labels...)(ctx, task)
				return nil
			}, leaseOf(time.Second)))
			r.wantParked("o1", "held", "effect_unknown", "same name and label")
			r.wantCount(0, `SELECT count(*) FROM orders`)
			wantEqual(t, "calls", bank.calls.Load(), 1)
		})
	}
}

func TestLongEffectRefusedForOneThatTheRunThenSettlesCostsNoAttempt(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.withLookup()
	r.order("o1")
	r.longFreeze(probe.AfterCall, longCalling(e, "a"))
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		_ = longCalling(e, "b")(effect.AnyOrder(ctx), task) // As in a loop over a map.
		return longCalling(e, "a")(ctx, task)
	}, attemptsOf(1), leaseOf(time.Second)))
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wantEqual(t, "charges", bank.charges.Load(), 2)
	r.wantNoAttemptSpent()
}

func TestLongParallelEffectsEachHappenOnce(t *testing.T) {
	const n = 8
	r, g := newRig(t), newGate()
	bank := &longBank{answer: func(call int32) (bool, error) {
		if err := g.pass(t.Context(), nil, nil); call > n {
			return true, err
		}
		return call%2 == 0, []error{nil, semel.Definite(errBroken), errLongLost, errLongLost}[call%4]
	}}
	e := bank.withLookup()
	r.run(r.longWorker(func(ctx context.Context, _ *longTask) error {
		var calls sync.WaitGroup
		errs := make([]error, n)
		for i := range n {
			calls.Go(func() { _, errs[i] = e.Do(ctx, fmt.Sprint(i), 1) })
		}
		calls.Wait()
		return errors.Join(errs...)
	}))
	r.order("o1")
	g.waitEntered(t, n)
	g.open()
	r.waitParked("o1", "retrying")
	r.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '21 min' WHERE state = 'unknown'`)
	r.wantOnce(1)
	wantEqual(t, "charges", bank.charges.Load(), n)
	r.wantCount(n, `SELECT count(*) FROM semel.journal_effects WHERE state = 'done'`)
}

func TestLongHandoffSharesEffectsAndEmitDoesNot(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	charge := longCalling(bank.blind(), "a")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		if task.Hop == "" {
			task.Handoff("review", "tasks.review", task.Data)
			task.Emit("child", "tasks.review", order{})
		}
		return charge(ctx, task)
	}))
	reviewer := r.worker(func(cfg *consumer.Config) { cfg.Name = "reviewer" })
	consumer.HandleLong(reviewer, "tasks.review", func(ctx context.Context, task *longTask) (struct{}, error) {
		if task.Data.ID != "" {
			task.Handoff("back", placeOrder, task.Data)
		}
		return struct{}{}, charge(ctx, task)
	})
	r.run(reviewer)
	r.order("o1")
	r.waitCount(4, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	wantEqual(t, "charges, one for the operation and one for its child", bank.charges.Load(), 2)
}

func TestLongIntentUnderThreeKeysIsChargedOnce(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.blind()
	e.LookAlike = &effect.LookAlike[int]{Exact: func(cents int) []string { return []string{fmt.Sprint(cents)} }, Window: time.Hour}
	r.order("o1", "o2", "o3")
	r.run(r.longWorker(longCalling(e, "a")))
	r.wantOnce(1)
	wantEqual(t, "charges", bank.charges.Load(), 1)
	held := testenv.Value[[]string](r.Env, `SELECT array_agg(key) FROM semel.task_pending WHERE state = 'held' AND reason = 'look_alike'`)
	if len(held) != 2 {
		t.Fatalf("held: %v, want two", held)
	}
	r.longOperate(admin.Approve, held[0])
	r.longOperate(admin.Reject, held[1])
	r.wantOnce(2)
	r.wantParked(held[1], "dead", "permanent", "rejected as a look-alike")
	wantEqual(t, "charges", bank.charges.Load(), 2)
}
