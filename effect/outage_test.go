package effect_test

import (
	"context"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

var (
	intentCommit  = wirefault.Match{Marker: "ON CONFLICT (id) DO UPDATE SET consumer", Times: 1}
	outcomeCommit = wirefault.Match{Marker: "output = coalesce", Times: 1}
)

func TestALostReplyToTheIntentLeavesNoUnknown(t *testing.T) {
	r := newRig(t)
	fault := r.throughProxy().DropCommitReply(intentCommit)
	_, err := r.blind().Do(r.run("k"), "a", ten)
	r.class(err, semel.ClassDefinite)
	equal(r, "commits with no reply", fault.Committed(), 1)
	equal(r, "the state", r.state("k", "a"), "failed")
	r.saw("")
	r.do(r.run("k"), r.blind(), "a", nil)
	r.saw("call")
}

func TestALostReplyToTheIntentOfAResendKeepsTheUnknown(t *testing.T) {
	r := newRig(t)
	e := r.withWindow(time.Hour)
	r.next(losesReply)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	fault := r.throughProxy().DropCommitReply(intentCommit)
	_, err := e.Do(r.run("k"), "a", ten)
	r.class(err, semel.ClassUnknown)
	equal(r, "commits with no reply", fault.Committed(), 1)
	equal(r, "the state", r.state("k", "a"), "unknown")
	r.saw("call")
}

func TestALostReplyToAHoldDoesNotLiftIt(t *testing.T) {
	r := newRig(t)
	r.do(r.run("k1"), r.guarded(), "a", nil)
	holdCommit := intentCommit
	holdCommit.Skip = 1 // The first try finds a look-alike, and writes nothing.
	fault := r.throughProxy().DropCommitReply(holdCommit)
	_, err := r.guarded().Do(r.run("k2"), "a", ten)
	r.class(err, semel.ClassDefinite)
	equal(r, "commits with no reply", fault.Committed(), 1)
	equal(r, "the state", r.state("k2", "a"), "held")
}

func TestAnIntentThatCommitsLateIsLookedUp(t *testing.T) {
	r := newRig(t)
	fault := r.throughProxy().HoldCommit(intentCommit)
	_, err := r.withLookup().Do(r.run("k"), "a", ten)
	r.class(err, semel.ClassDefinite)
	fault.Release()
	testenv.Eventually(t, "the intent commits", func() bool { return fault.Committed() == 1 })
	r.pass(settled)
	r.do(r.run("k"), r.withLookup(), "a", nil)
	r.saw("lookup call")
}

func TestALostReplyToTheOutcomeChangesNoAnswer(t *testing.T) {
	r := newRig(t)
	proxy := r.throughProxy()
	for state, c := range map[string]struct {
		answer answer
		err    error
		wait   time.Duration
	}{
		"done":     {works, nil, 0},
		"failed":   {answer{err: semel.RetryAfter(time.Hour, errBusy)}, errBusy, time.Hour},
		"rejected": {declines, effect.ErrRejected, 0},
		"unknown":  {losesReply, effect.ErrUnknown, 0},
	} {
		fault := proxy.DropCommitReply(outcomeCommit)
		r.next(c.answer)
		_, err := r.blind().Do(r.run(state), "a", ten)
		r.is(err, c.err)
		_, wait := semel.Classify(err)
		equal(r, state+": the wait", wait, c.wait)
		equal(r, state+": commits with no reply", fault.Committed(), 1)
		equal(r, "the state", r.state(state, "a"), state)
	}
	r.saw("call call call call")
}

func TestAnAnswerOutlastsAnOutage(t *testing.T) {
	r := newRig(t)
	proxy := r.throughProxy()
	cut, ended := make(chan *wirefault.Fault, 1), make(chan error, 1)
	go func() {
		_, err := r.blind().Do(at(r.run("k"), probe.AfterCall, func() { cut <- proxy.Cut() }), "a", ten)
		ended <- err
	}()
	fault := testenv.Receive(t, "the outage", cut)
	testenv.Eventually(t, "recording has failed several times", func() bool { return fault.Fired() > 6 })
	fault.Stop()
	r.must(testenv.Receive(t, "the answer", ended))
	equal(r, "the state", r.state("k", "a"), "done")
	r.saw("call")
}

func TestAnAnswerThatCannotBeRecordedIsUnknown(t *testing.T) {
	r := newRig(t)
	proxy := r.throughProxy()
	ctx, cancel := context.WithCancel(r.run("k"))
	defer cancel()
	r.do(at(ctx, probe.AfterCall, func() { proxy.Cut(); cancel() }), r.blind(), "a", effect.ErrUnknown)

	_, err := r.blind().Do(r.run("another"), "a", ten)
	r.class(err, semel.ClassDefinite)
	r.saw("call")
}
