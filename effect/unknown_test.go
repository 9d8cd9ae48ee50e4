package effect_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
)

func TestAnUnknownIsResentInsideTheWindow(t *testing.T) {
	r := newRig(t)
	e := r.withWindow(time.Hour)
	e.Cleanup = r.cleanup // It could wipe out the first call.
	r.next(losesReply)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	r.pass(time.Hour - timeout - settle - 5*time.Minute)
	equal(r, "calls with the one reference", r.times(r.do(r.run("k"), e, "a", nil).Reference), 2)
	r.saw("call call")
}

func TestTheWindowCountsFromTheFirstSendLessTimeoutAndSettle(t *testing.T) {
	r := newRig(t)
	e := r.withWindow(time.Hour)
	r.next(losesReply, losesReply)
	for range 3 {
		r.do(r.run("k"), e, "a", effect.ErrUnknown)
		r.pass((time.Hour - timeout - settle) / 2)
	}
	r.saw("call call")
}

func TestALaterRefusalSaysNothingAboutTheEarlierCall(t *testing.T) {
	r := newRig(t)
	r.next(losesReply, busy, declines)
	for range 3 {
		r.do(r.run("k"), r.withWindow(time.Hour), "a", effect.ErrUnknown)
		equal(r, "the state", r.state("k", "a"), "unknown")
	}
	r.saw("call call call")
}

func TestAnUnknownThatIsNotResentIsNeverCalledDefinite(t *testing.T) {
	r := newRig(t)
	e := r.withWindow(time.Hour)
	r.next(losesReply)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	ended, cancel := context.WithCancel(r.run("k"))
	cancel()
	_, err := e.Do(ended, "a", ten)
	r.class(err, semel.ClassUnknown)

	r.exec(`UPDATE semel.journal_breakers SET until = now() + interval '1 hour'`)
	_, err = e.Do(r.run("k"), "a", ten)
	r.is(err, effect.ErrPaused)
	r.class(err, semel.ClassUnknown)
	r.saw("call")
}

func TestACallInFlightIsNotResent(t *testing.T) {
	r := newRig(t)
	e := r.withWindow(time.Hour)
	r.do(at(r.run("k"), probe.AfterCall, func() { r.do(r.run("k"), e, "a", effect.ErrUnknown) }), e, "a", nil)
	r.saw("call")
}

func TestALookupFindsALostReplyAtOnce(t *testing.T) {
	r := newRig(t)
	r.next(losesReply)
	found := r.do(r.run("k"), r.withLookup(), "a", nil)
	equal(r, "the replay", r.do(r.run("k"), r.withLookup(), "a", nil), found)
	equal(r, "charges", r.times(found.Reference), 1)
	r.saw("call lookup")
}

func TestAbsentCountsOnlyAfterTheDeadlineAndTheSettleTime(t *testing.T) {
	r := newRig(t)
	e := r.withLookup()
	r.next(losesCall)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	r.pass(timeout + settle/2)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	r.pass(settle / 2)
	r.do(r.run("k"), e, "a", nil)
	r.saw("call lookup lookup lookup call")
}

func TestAbsentCountsFromWhenItWasAsked(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Lookup = func(context.Context, string, charge) (receipt, effect.Status, error) {
		r.pass(settled)
		return receipt{}, effect.Absent, nil
	}
	r.next(losesCall)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	equal(r, "the state", r.state("k", "a"), "unknown")
}

func TestALookupWithNoClearAnswerSettlesNothing(t *testing.T) {
	r := newRig(t)
	r.crash(r.blind(), "k", "a", probe.AfterCall)
	r.pass(settled)
	panics := r.blind()
	panics.Lookup = func(context.Context, string, charge) (receipt, effect.Status, error) { panic("lookup") }
	for _, e := range []charger{
		r.finding(effect.Unknown, nil), r.finding(effect.Absent, errBusy), r.finding(effect.Done, semel.Permanent(errDeclined)),
		r.finding(effect.Status(42), nil), r.finding(effect.Partial, nil), panics,
	} {
		r.do(r.run("k"), e, "a", effect.ErrUnknown)
		equal(r, "the state", r.state("k", "a"), "unknown")
	}
	r.saw("call")
}

func TestAStaleLookupDoesNotOverwriteANewerAttempt(t *testing.T) {
	r := newRig(t)
	r.crash(r.blind(), "k", "a", probe.BeforeCall)
	r.pass(settled)
	slow := r.blind()
	slow.Lookup = func(context.Context, string, charge) (receipt, effect.Status, error) {
		if r.history() == "" {
			r.crash(r.withLookup(), "k", "a", probe.AfterCall)
		}
		return receipt{}, effect.Absent, nil
	}
	r.do(r.run("k"), slow, "a", effect.ErrUnknown)
	r.saw("lookup call")
}

func TestCleanupRunsBeforeEveryRetry(t *testing.T) {
	r := newRig(t)
	e := r.finding(effect.Partial, nil)
	e.Cleanup = r.cleanup
	r.next(busy, losesCall)
	r.do(r.run("k"), e, "a", errBusy)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	r.do(r.run("k"), e, "a", effect.ErrUnknown) // It may still be on its way to done.
	r.pass(settled)
	r.do(r.run("k"), e, "a", nil)
	r.saw("call cleanup call cleanup call")
}

func TestACleanupThatFailsStopsTheRetry(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Cleanup = func(context.Context, string, charge) error { return errReset }
	r.next(busy)
	r.do(r.run("k"), e, "a", errBusy)
	_, err := e.Do(r.run("k"), "a", ten)
	r.is(err, errReset)
	_, wait := semel.Classify(err)
	equal(r, "the wait for it to land", wait, settle)
	r.saw("call")
}

func TestAPersonResolvesAnUnknown(t *testing.T) {
	r := newRig(t)
	r.crash(r.blind(), "done", "a", probe.AfterCall)
	r.crash(r.blind(), "absent", "a", probe.BeforeCall)
	equal(r, "resolved while in flight", r.operate(admin.ResolveAbsent, "done", ""), 0)
	r.pass(settled)
	_, err := r.blind().Do(r.run("done"), "a", ten)
	r.is(err, effect.ErrUnknown)
	reference := value[string](r, `SELECT id::text FROM semel.journal_effects WHERE key = 'done'`)
	equal(r, "the error gives the reference", strings.Contains(err.Error(), reference), true)

	r.operate(admin.ResolveDone, "done", `{"cents":7}`)
	equal(r, "the output", r.do(r.run("done"), r.blind(), "a", nil), receipt{Cents: 7})
	r.saw("call")
	r.operate(admin.ResolveAbsent, "absent", "")
	r.do(r.run("absent"), r.blind(), "a", nil)
	r.saw("call call")
}

func TestALateSuccessOverrulesAbsent(t *testing.T) {
	r := newRig(t)
	r.do(at(r.run("k"), probe.AfterCall, func() {
		r.pass(settled)
		equal(r, "resolved", r.operate(admin.ResolveAbsent, "k", ""), 1)
	}), r.blind(), "a", nil)
	r.do(r.run("k"), r.blind(), "a", nil)
	r.saw("call")
}

func TestALateSuccessAfterANewerFailureIsNotRetried(t *testing.T) {
	r := newRig(t)
	r.next(works, busy)
	r.do(at(r.run("k"), probe.AfterCall, func() {
		r.pass(settled)
		r.operate(admin.ResolveAbsent, "k", "")
		r.do(r.run("k"), r.blind(), "a", errBusy)
	}), r.blind(), "a", effect.ErrUnknown)
	r.do(r.run("k"), r.withLookup(), "a", nil)
	r.saw("call call lookup")
}

func TestAnUnknownRefusesTheKeysOtherEffects(t *testing.T) {
	r := newRig(t)
	ctx := r.run("k")
	r.next(busy, losesReply)
	r.do(ctx, r.blind(), "failed before", errBusy)
	r.do(ctx, r.blind(), "a", effect.ErrUnknown)
	for _, ctx := range []context.Context{ctx, ctx, r.run("k")} {
		r.do(ctx, r.blind(), "new", effect.ErrUnknown)
		r.do(ctx, r.blind(), "failed before", effect.ErrUnknown)
	}
	r.saw("call call")
	r.do(semel.WithKey(ctx, "another key"), r.blind(), "new", nil)
	r.do(semel.WithScope(ctx, "another scope"), r.blind(), "new", nil)

	r.do(ctx, r.withLookup(), "a", nil)
	r.do(ctx, r.blind(), "new", nil)
}

func TestANewLabelIsRefusedAfterACrash(t *testing.T) {
	r := newRig(t)
	r.crash(r.blind(), "k", "a", probe.AfterCall)
	r.do(r.run("k"), r.blind(), "b", effect.ErrUnknown)
	r.pass(settled)
	r.do(r.run("k"), r.blind(), "b", effect.ErrUnknown)
	r.saw("call")
}

func TestOneRunCallsInParallel(t *testing.T) {
	r := newRig(t)
	ctx := r.run("k")
	var nest func(labels ...string)
	nest = func(labels ...string) {
		if len(labels) > 0 {
			r.do(at(ctx, probe.AfterCall, func() { nest(labels[1:]...) }), r.blind(), labels[0], nil)
		}
	}
	nest("a", "b", "c")
	for _, err := range together(12, func(barrier func(), i int) error {
		_, err := r.blind().Do(at(ctx, probe.BeforeCall, barrier), strings.Repeat("x", i+1), ten)
		return err
	}) {
		r.must(err)
	}
	equal(r, "references", len(r.applied), 15)
}

func TestAbsentWaitsForSettleAndIsThenWrittenWithNoCaller(t *testing.T) {
	r := newRig(t)
	r.next(losesCall, losesCall)
	for _, key := range []string{"retried", "left"} {
		r.do(r.run(key), r.blind(), "a", effect.ErrUnknown)
		r.operate(admin.ResolveAbsent, key, "")
	}
	r.do(r.run("retried"), r.blind(), "a", effect.ErrUnknown)
	r.pass(settled)
	r.do(r.run("retried"), r.blind(), "a", nil)
	r.saw("call call call")

	db, err := pg.New(r.pool, "")
	r.must(err)
	r.must(journal.WriteAbsent(t.Context(), db, "shop"))
	equal(r, "the state", r.state("left", "a"), "failed")
}
