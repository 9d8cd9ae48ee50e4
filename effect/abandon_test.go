package effect_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
)

// undoable adds an Undo, which the provider notes with the cents of the output.
func (p *provider) undoable(e charger) charger {
	e.Undo = func(_ context.Context, reference string, _ charge, out receipt) error {
		return p.serve(fmt.Sprint("undo-", out.Cents), reference)
	}
	return e
}

func (p *provider) undoLookup(_ context.Context, reference string, _ charge, _ receipt) (effect.Status, error) {
	return p.status(reference), nil
}

func TestAbandonUndoesNewestFirstAndForGood(t *testing.T) {
	r := newRig(t)
	e, email := r.undoable(r.blind()), r.blind()
	email.Name = "email"
	for cents := range 3 {
		_, err := e.Do(r.run("k"), fmt.Sprint(cents), charge{Cents: cents})
		r.must(err)
	}
	r.doAnother(r.run("k"), email, "has no undo", nil)
	r.next(busy)
	r.do(r.run("k"), e, "failed", errBusy)
	for range 2 {
		r.must(effect.Abandon(r.run("k"), e, email))
	}
	_, err := e.Do(r.run("k"), "0", charge{})
	r.is(err, effect.ErrUndone)
	r.do(r.run("k"), e, "failed", effect.ErrRejected)
	r.saw("call call call call call undo-2 undo-1 undo-0")
	equal(r, "references, since an undo has its own", len(r.applied), 7)
}

func TestAbandonLeavesOtherConsumersKeysAndScopes(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.blind())
	r.do(runOf(r.newLedger(effect.Config{Name: "other", Pool: r.pool}), "k"), e, "a", nil)
	r.do(r.run("k"), e, "a", nil)
	r.do(r.run("another key"), e, "b", nil)
	r.do(semel.WithScope(r.run("k"), "tenant"), e, "c", nil)
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call call call")
}

func TestAbandonSettlesUnknownsFirstAndStartsNoCall(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.withLookup())
	e.Cleanup, e.KeyWindow = r.cleanup, 24*time.Hour
	r.doAnother(r.run("absent"), e, "a", nil)
	r.crash(e, "absent", "b", probe.BeforeCall)
	r.is(effect.Abandon(r.run("absent"), e), effect.ErrUnknown)
	r.saw("call lookup")
	r.pass(settled)
	r.must(effect.Abandon(r.run("absent"), e))
	r.saw("call lookup lookup cleanup undo-1000")
	equal(r, "the call that was absent", r.state("absent", "b"), "rejected")

	r.asked = nil
	r.crash(e, "done", "a", probe.AfterCall)
	r.must(effect.Abandon(r.run("done"), e))
	r.saw("call lookup undo-1000")
}

func TestAbandonResendsWhenOnlyThatCanSettleAnUnknown(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.withWindow(time.Hour))
	r.next(losesReply)
	r.do(r.run("k"), e, "a", effect.ErrUnknown)
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call call undo-1000")
}

func TestAbandonWorksInTheRunThatWasHeld(t *testing.T) {
	r := newRig(t)
	ctx, e := r.run("k"), r.undoable(r.guarded())
	r.do(ctx, e, "a", nil)
	r.do(ctx, e, "b", effect.ErrHeld)
	r.must(effect.Abandon(ctx, e))
	r.saw("call undo-1000")
	r.do(r.run("an undone call is not resembled"), e, "a", nil)
}

func TestASuccessAfterItsTaskWasAbandonedIsNotLost(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.withLookup())
	r.do(at(r.run("k"), probe.AfterCall, func() {
		r.pass(settled)
		r.operate(admin.ResolveAbsent, "k", "")
		r.must(effect.Abandon(r.run("k"), e))
	}), r.undoable(r.blind()), "a", effect.ErrUnknown)
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call lookup undo-1000")
}

func TestAnUndoIsNeverRepeatedBlind(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.withWindow(24 * time.Hour))
	r.do(r.run("k"), e, "a", nil)
	r.next(busy, losesReply)
	r.is(effect.Abandon(r.run("k"), e), errBusy)
	r.do(r.run("k"), e, "a", effect.ErrUndone)
	for range 2 {
		r.is(effect.Abandon(r.run("k"), e), effect.ErrUnknown)
		r.pass(settled)
	}
	e.UndoLookup = r.undoLookup
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call undo-1000 undo-1000 lookup")
	equal(r, "the state", r.state("k", "a"), "undone")
}

func TestARejectedUndoWaitsForAPerson(t *testing.T) {
	r := newRig(t)
	e := r.undoable(r.blind())
	r.do(r.run("k"), e, "a", nil)
	r.next(declines)
	for range 2 {
		r.is(effect.Abandon(r.run("k"), e), effect.ErrRejected)
	}
	equal(r, "resolved", r.operate(admin.ResolveDone, "k", ""), 1)
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call undo-1000")
}

func TestAbandonDoesNotPassOverAnEffectThatIsNotListed(t *testing.T) {
	r := newRig(t)
	r.do(r.run("done"), r.undoable(r.blind()), "a", nil)
	err := effect.Abandon(r.run("done"))
	equal(r, "the error says what to list", strings.Contains(fmt.Sprint(err), "Config.Effects"), true)
	r.crash(r.withLookup(), "unknown", "a", probe.AfterCall)
	r.pass(settled)
	r.is(effect.Abandon(r.run("unknown")), effect.ErrUnknown)
}
