package effect_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// hourly has room for its burst, and then for nothing while a test runs.
func hourly(burst int) effect.Limit {
	return effect.Limit{Name: "model", PerSecond: 1.0 / 3600, Burst: burst}
}

func (r *rig) copies(n int) (ledgers []*effect.Ledger) {
	for range n {
		ledgers = append(ledgers, r.newLedger(effect.Config{Name: "shop", Pool: r.pool}))
	}
	return ledgers
}

func TestCopiesShareOneRate(t *testing.T) {
	r, m := newRig(t), new(model)
	copies, limited := r.copies(3), 0
	for _, err := range together(24, func(barrier func(), i int) error {
		barrier()
		_, err := effect.LimitedMemo(runOf(copies[i%3], fmt.Sprint(i)), hourly(5), "plan", m.ask)
		return err
	}) {
		if _, wait := semel.Classify(err); errors.Is(err, effect.ErrLimited) && wait > 50*time.Minute {
			limited++
		}
	}
	equal(r, "calls", m.asked.Load(), 5)
	equal(r, "calls that were told to come back", limited, 19)
}

func TestAShortDelayIsWaitedOut(t *testing.T) {
	r, m := newRig(t), new(model)
	start := time.Now()
	for i := range 6 {
		_, err := effect.LimitedMemo(r.run("k"), effect.Limit{Name: "model", PerSecond: 10}, fmt.Sprint(i), m.ask)
		r.must(err)
	}
	equal(r, "six calls at ten a second took half a second", time.Since(start) >= 500*time.Millisecond, true)
}

func TestALimitedCallLeavesNoRecordAndAReplayTakesNoTurn(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Limit = hourly(1)
	r.do(r.run("k1"), e, "a", nil)
	ctx := r.run("k2")
	r.do(ctx, e, "a", effect.ErrLimited)
	equal(r, "the record", r.state("k2", "a"), "")
	r.do(ctx, r.blind(), "what a model would do instead", effect.ErrLimited)
	r.do(r.run("k1"), e, "a", nil)
	r.saw("call")
}

func TestAMemoThatSwallowsALimitIsNotStored(t *testing.T) {
	r, m := newRig(t), new(model)
	_, err := effect.LimitedMemo(r.run("first"), hourly(1), "plan", m.ask)
	r.must(err)
	_, err = effect.Memo(r.run("k"), "turn", func(ctx context.Context) (string, error) {
		_, _ = effect.LimitedMemo(ctx, hourly(1), "plan", m.ask)
		return "the model is away", nil
	})
	r.is(err, effect.ErrLimited)
	equal(r, "memos", value[int](r, `SELECT count(*) FROM semel.journal_memos WHERE key = 'k'`), 0)
}

func TestAMemoBesideALimitedOneIsStored(t *testing.T) {
	r, m := newRig(t), new(model)
	ctx := r.run("k")
	_, err := effect.LimitedMemo(ctx, hourly(1), "a", func(context.Context) (int, error) {
		_, err := effect.LimitedMemo(ctx, hourly(1), "b", m.ask)
		r.is(err, effect.ErrLimited)
		return 1, nil
	})
	r.must(err)
}

func TestAnInnerCallWaitsInPlaceForASlowLimit(t *testing.T) {
	r, m, limit := newRig(t), new(model), effect.Limit{Name: "model", PerSecond: 1.0 / 3}
	_, err := effect.LimitedMemo(r.run("k"), limit, "outer", func(ctx context.Context) (int, error) {
		_, err := effect.LimitedMemo(ctx, limit, "inner", m.ask)
		return 1, err
	})
	r.must(err)
}

func TestAMemoWhoseTimeWasUpBeforeDoesNotBlameItsLimit(t *testing.T) {
	r, m := newRig(t), new(model)
	ctx, cancel := context.WithCancel(r.run("k"))
	cancel()
	_, err := effect.LimitedMemo(ctx, hourly(1), "plan", m.ask)
	r.is(err, context.Canceled)
	equal(r, "it was put off", errors.Is(err, effect.ErrLimited), false)
}

func TestACleanupThatFailsLeavesTheLimitOpen(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Limit = effect.Limit{Name: "bank"}
	e.Cleanup = func(context.Context, string, charge) error { return errReset }
	r.next(busy)
	r.do(r.run("k"), e, "a", errBusy)
	const closedUntil = `SELECT coalesce(closed_until::text, '') FROM semel.journal_limits`
	before := value[string](r, closedUntil)
	r.do(r.run("k"), e, "a", errReset)
	equal(r, "the end of the limit's closure", value[string](r, closedUntil), before)
}

func TestEachScopeCanHaveItsOwnLimit(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Limit = hourly(1)
	e.Limit.PerScope = true
	for _, scope := range []string{"a", "b"} {
		r.do(semel.WithScope(r.run("k1"), scope), e, "a", nil)
		r.do(semel.WithScope(r.run("k2"), scope), e, "a", effect.ErrLimited)
	}
}

func TestCopiesShareTheirPermits(t *testing.T) {
	r := newRig(t)
	copies, limit := r.copies(3), effect.Limit{Name: "model", AtOnce: 2}
	var running, over atomic.Int64
	for _, err := range together(30, func(_ func(), i int) error {
		for {
			_, err := effect.LimitedMemo(runOf(copies[i%3], fmt.Sprint(i)), limit, "plan", func(ctx context.Context) (int64, error) {
				defer running.Add(-1)
				if running.Add(1) > 2 {
					over.Add(1)
				}
				return effect.LimitedMemo(ctx, limit, "a part of the plan", new(model).ask)
			})
			if !errors.Is(err, effect.ErrLimited) {
				return err
			}
		}
	}) {
		r.must(err)
	}
	equal(r, "calls over the limit", over.Load(), 0)
	equal(r, "permits left", value[int](r, `SELECT count(*) FROM semel.journal_permits`), 0)
}

func TestADeadCopysPermitEndsWithItsLease(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Limit = effect.Limit{Name: "bank", AtOnce: 1}
	r.exec(`INSERT INTO semel.journal_permits VALUES ('bank', '', gen_random_uuid(), now() + interval '1 hour')`)
	r.do(r.run("k"), e, "a", effect.ErrLimited)
	r.exec(`UPDATE semel.journal_permits SET expires_at = now()`)
	r.do(r.run("k"), e, "a", nil)
}

func TestRetryAfterSlowsEveryCopy(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Limit = effect.Limit{Name: "bank", PerSecond: 1000}
	r.next(answer{err: semel.RetryAfter(10*time.Minute, errBusy)})
	r.do(r.run("k1"), e, "a", errBusy)
	_, err := e.Do(runOf(r.copies(1)[0], "k2"), "a", ten)
	r.is(err, effect.ErrLimited)
	_, wait := semel.Classify(err)
	equal(r, "it is told to wait about as long", wait > 9*time.Minute && wait < 11*time.Minute, true)
	r.saw("call")
}

func TestRetryAfterStopsACallThatAlreadyHasItsTurn(t *testing.T) {
	r, m := newRig(t), new(model)
	limit, waiter := effect.Limit{Name: "model", PerSecond: 0.55}, make(chan error, 1)
	_, err := effect.LimitedMemo(r.run("k1"), limit, "plan", func(context.Context) (int, error) {
		go func() {
			_, err := effect.LimitedMemo(r.run("k2"), limit, "plan", m.ask)
			waiter <- err
		}()
		testenv.Eventually(t, "the second call has its turn", func() bool {
			return value[bool](r, `SELECT waited > '100 ms' FROM semel.journal_limits`)
		})
		return 0, semel.RetryAfter(time.Hour, errBusy)
	})
	r.is(err, errBusy)
	r.is(testenv.Receive(t, "the second call's answer", waiter), effect.ErrLimited)
	equal(r, "calls", m.asked.Load(), 0)
}

func TestALimitThatCannotWorkIsRefused(t *testing.T) {
	r := newRig(t)
	for cause, limit := range map[string]effect.Limit{
		"Limit.Name": {PerSecond: 1}, "PerSecond of -1": {Name: "m", PerSecond: -1}, "PerSecond of NaN": {Name: "m", PerSecond: math.NaN()},
		"AtOnce": {Name: "m", AtOnce: -1}, "refill": {Name: "m", Burst: 3},
	} {
		_, err := effect.LimitedMemo(r.run("k"), limit, "plan", new(model).ask)
		r.class(err, semel.ClassPermanent)
		equal(r, err.Error()+" names "+cause, strings.Contains(err.Error(), cause), true)
	}
}

func TestCallsThatAreSentAwayComeBackInTurn(t *testing.T) {
	r, m := newRig(t), new(model)
	everyMinute := effect.Limit{Name: "model", PerSecond: 1.0 / 60}
	for i, want := range []time.Duration{0, 1, 2, 3} {
		_, err := effect.LimitedMemo(r.run(fmt.Sprint(i)), everyMinute, "plan", m.ask)
		_, wait := semel.Classify(err)
		equal(r, "the wait", wait.Round(time.Minute), want*time.Minute)
	}
}
