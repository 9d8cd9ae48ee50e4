package effect_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
)

func TestASuccessIsReplayed(t *testing.T) {
	r := newRig(t)
	first := r.do(r.run("k"), r.blind(), "a", nil)
	equal(r, "the replay", r.do(r.run("k"), r.blind(), "a", nil), first)
	equal(r, "the cents", first.Cents, ten.Cents)
	r.saw("call")
}

func TestTheIntentCommitsBeforeTheCall(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Call = func(_ context.Context, reference string, _ charge) (receipt, error) {
		return receipt{Reference: value[string](r, `SELECT state FROM semel.journal_effects WHERE id = $1::uuid`, reference)}, nil
	}
	equal(r, "the state during the call", r.do(r.run("k"), e, "a", nil).Reference, "calling")
}

func TestADefiniteFailureIsCalledAgainUnderTheSameReference(t *testing.T) {
	r := newRig(t)
	r.next(answer{err: semel.RetryAfter(time.Hour, errBusy)})
	ctx := r.run("k")
	failed, err := r.blind().Do(ctx, "a", ten)
	r.is(err, errBusy)
	r.class(err, semel.ClassDefinite)
	_, wait := semel.Classify(err)
	equal(r, "the wait", wait, time.Hour)
	equal(r, "the output of a failure", failed, receipt{})
	reference := value[string](r, `SELECT id::text FROM semel.journal_effects WHERE state = 'failed'`)
	equal(r, "the reference", r.do(ctx, r.blind(), "a", nil).Reference, reference)
	r.saw("call call")
}

func TestAPermanentFailureIsReplayed(t *testing.T) {
	r := newRig(t)
	r.next(declines)
	r.do(r.run("k"), r.blind(), "a", errDeclined)
	_, err := r.blind().Do(r.run("k"), "a", ten)
	r.is(err, effect.ErrRejected)
	r.class(err, semel.ClassPermanent)
	equal(r, "the replay has the first error's text", strings.Contains(err.Error(), ": 402"), true)
	r.saw("call")
}

func TestAnyOtherEndIsUnknownAndNeverRepeated(t *testing.T) {
	r := newRig(t)
	for key, end := range map[string]func() error{
		"unmarked":            func() error { return errReset },
		"marked unknown":      func() error { return semel.Unknown(semel.Definite(errReset)) },
		"timeout":             func() error { return context.DeadlineExceeded },
		"snooze":              func() error { return semel.Snooze(time.Second) },
		"partly definite":     func() error { return errors.Join(semel.Definite(errBusy), errReset) },
		"text that is broken": func() error { return errors.New("\x00\xff" + strings.Repeat("é", 1<<16)) },
		"panic":               func() error { panic(semel.Definite(errBusy)) },
	} {
		calls, e := 0, r.blind()
		e.Call = func(context.Context, string, charge) (receipt, error) { calls++; return receipt{}, end() }
		for range 2 {
			_, err := e.Do(r.run(key), "a", ten)
			r.is(err, effect.ErrUnknown)
			r.class(err, semel.ClassUnknown)
			r.pass(48 * time.Hour)
		}
		equal(r, key+": calls", calls, 1)
		equal(r, key+": state", r.state(key, "a"), "unknown")
	}
}

func TestACallEndsWithItsTimeoutAndNotWithItsCaller(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(r.run("k"))
	e := r.blind()
	e.Call = func(ctx context.Context, _ string, _ charge) (receipt, error) {
		cancel()
		deadline, _ := ctx.Deadline()
		equal(r, "the call ends before the ledger's deadline", deadline.Before(value[time.Time](r, `SELECT deadline FROM semel.journal_effects`)), true)
		equal(r, "the call has most of its timeout", time.Until(deadline) > timeout/2, true)
		return receipt{}, ctx.Err()
	}
	r.do(ctx, e, "a", nil)
	r.do(ctx, e, "b", context.Canceled)
	equal(r, "a call after the context ended", r.state("k", "b"), "")
}

func TestAProcessFrozenPastTheDeadlineDoesNotCall(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Timeout = 20 * time.Millisecond
	_, err := e.Do(at(r.run("k"), probe.BeforeCall, func() { time.Sleep(e.Timeout) }), "a", ten)
	r.class(err, semel.ClassDefinite)
	equal(r, "the state", r.state("k", "a"), "failed")
	r.saw("")
}

func TestNameScopeKeyAndLabelEachMakeAnotherCall(t *testing.T) {
	r := newRig(t)
	other := r.blind()
	other.Name = "refund"
	ctx := r.run("k")
	r.do(ctx, r.blind(), "a", nil)
	r.do(ctx, other, "a", nil)
	r.do(ctx, r.blind(), "'); --", nil)
	r.do(r.run("K"), r.blind(), "a", nil)
	r.do(semel.WithScope(r.run("k"), "tenant"), r.blind(), "a", nil)
	r.saw("call call call call call")
	equal(r, "references", len(r.applied), 5)
}

func TestARecordIsSharedAcrossConsumersAndHops(t *testing.T) {
	r := newRig(t)
	ctx := r.run("k")
	first := r.do(ctx, r.blind(), "a", nil)
	other := r.newLedger(effect.Config{Name: "other", Pool: r.pool})
	handed := other.Context(semel.NewContext(t.Context(), semel.FromContext(ctx).Handoff("shop", "next")))
	equal(r, "the replay", r.do(handed, r.blind(), "a", nil), first)
	r.saw("call")
}

func TestTwinsAtABarrierCallOnce(t *testing.T) {
	r := newRig(t)
	for _, earlier := range []string{"no record", "failed"} {
		if earlier == "failed" {
			r.next(busy)
			r.do(r.run(earlier), r.blind(), "a", errBusy)
		}
		for _, err := range together(12, func(barrier func(), _ int) error {
			_, err := r.blind().Do(at(r.run(earlier), probe.BeforeIntent, barrier), "a", ten)
			return err
		}) {
			if err != nil {
				r.is(err, effect.ErrUnknown)
			}
		}
		equal(r, earlier+": charges", r.times(r.do(r.run(earlier), r.blind(), "a", nil).Reference), 1)
	}
}

// together runs fn n times at once. The barrier opens when all have reached it.
func together(n int, fn func(barrier func(), i int) error) []error {
	var arrived, ended sync.WaitGroup
	arrived.Add(n)
	errs := make([]error, n)
	for i := range n {
		ended.Go(func() {
			arrive := sync.OnceFunc(arrived.Done)
			defer arrive()
			errs[i] = fn(func() { arrive(); arrived.Wait() }, i)
		})
	}
	ended.Wait()
	return errs
}

func TestOtherInputIsAnErrorThatCarriesTheRecord(t *testing.T) {
	r := newRig(t)
	first := r.do(r.run("k"), r.blind(), "a", nil)
	_, err := r.blind().Do(r.run("k"), "a", charge{Customer: "c1", Cents: 5})
	r.class(err, semel.ClassPermanent)
	mismatch, ok := errors.AsType[*effect.InputError](err)
	equal(r, "it is an InputError", ok, true)
	equal(r, "the input", string(mismatch.Input), `{"customer":"c1","cents":1000,"note":""}`)
	equal(r, "the output", string(mismatch.Output), `{"reference":"`+first.Reference+`","cents":1000}`)
	r.saw("call")
}

func TestOtherInputIsNotFinalWhileTheRecordIsUnknown(t *testing.T) {
	r := newRig(t)
	five := charge{Customer: "c1", Cents: 5}
	r.crash(r.blind(), "k", "a", probe.AfterCall)
	r.pass(settled)
	_, err := r.withWindow(24*time.Hour).Do(r.run("k"), "a", five)
	r.is(err, effect.ErrUnknown)
	r.class(err, semel.ClassUnknown)
	equal(r, "it is an InputError too", errors.As(err, new(*effect.InputError)), true)

	_, err = r.withLookup().Do(r.run("k"), "a", five)
	r.class(err, semel.ClassPermanent)
	equal(r, "the recorded call's cents", r.do(r.run("k"), r.blind(), "a", nil).Cents, ten.Cents)
	r.saw("call lookup")
}

func TestARetryThatDiffersOutsideFieldsSendsTheRecordedInput(t *testing.T) {
	r := newRig(t)
	var notes []string
	e := r.blind()
	e.Fields = []string{"customer", "cents"}
	e.Call = func(_ context.Context, reference string, in charge) (receipt, error) {
		notes = append(notes, in.Note)
		return receipt{}, r.serve("call", reference)
	}
	r.next(busy)
	_, err := e.Do(r.run("k"), "a", charge{"c1", 1, "first"})
	r.is(err, errBusy)
	_, err = e.Do(r.run("k"), "a", charge{"c1", 1, "second"})
	r.must(err)
	equal(r, "the notes", strings.Join(notes, " "), "first first")
}

func TestAnOutputThatCannotBeStoredStillCountsAsDone(t *testing.T) {
	r := newRig(t)
	e := effect.Effect[int, string]{Name: "export", Call: func(context.Context, string, int) (string, error) {
		r.note("call")
		return strings.Repeat("x", 8<<20), nil
	}}
	for range 2 {
		_, err := e.Do(r.run("k"), "a", 1)
		r.class(err, semel.ClassPermanent)
	}
	equal(r, "the state", r.state("k", "a"), "done")
	r.saw("call")
}

func TestMisuseIsRefusedBeforeAnyCall(t *testing.T) {
	r := newRig(t)
	refused := func(ctx context.Context, label string, in charge, edit func(*charger), cause string) {
		t.Helper()
		e := r.blind()
		edit(&e)
		_, err := e.Do(ctx, label, in)
		r.class(err, semel.ClassPermanent)
		if !strings.Contains(err.Error(), cause) {
			t.Errorf("the error %q does not name %q", err, cause)
		}
	}
	ctx, asIs := r.run("k"), func(*charger) {}
	refused(semel.WithKey(t.Context(), "k"), "a", ten, asIs, "Ledger.Context")
	refused(r.ledger.Context(t.Context()), "a", ten, asIs, "semel.WithKey")
	for _, label := range []string{"", "a\x00", "\xff", strings.Repeat("x", 256)} {
		refused(ctx, label, ten, asIs, "label")
	}
	refused(ctx, "a", charge{Note: strings.Repeat("x", 8<<20)}, asIs, "limit")
	refused(ctx, "a", ten, func(e *charger) { e.Name = "" }, "Name")
	refused(ctx, "a", ten, func(e *charger) { e.Call = nil }, "no Call")
	refused(ctx, "a", ten, func(e *charger) { e.Settle = -1 }, "negative")
	refused(ctx, "a", ten, func(e *charger) { e.LookAlike = &effect.LookAlike[charge]{Window: time.Hour} }, "Exact")
	r.saw("")
	equal(r, "records", value[int](r, `SELECT count(*) FROM semel.journal_effects`), 0)
}
