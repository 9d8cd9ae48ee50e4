package effect_test

import (
	"strconv"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
)

// pausing is an effect that pauses after two unknowns.
func (p *provider) pausing() charger {
	e := p.blind()
	e.PauseAfter = 2
	return e
}

// pause brings the pause about, and makes it last until time is passed.
func (r *rig) pause() {
	r.t.Helper()
	r.next(losesCall, losesCall)
	r.do(r.run("first"), r.pausing(), "a", effect.ErrUnknown)
	r.do(r.run("second"), r.pausing(), "a", effect.ErrUnknown)
	r.pass(-time.Hour)
}

func TestUnknownsInARowPauseTheEffectInEveryScope(t *testing.T) {
	r := newRig(t)
	r.do(r.run("done"), r.pausing(), "a", nil)
	r.pause()
	ctx, other := semel.WithScope(r.run("k"), "tenant"), r.pausing()
	other.Name = "email"
	r.do(ctx, r.pausing(), "a", effect.ErrPaused)
	r.do(ctx, other, "b", effect.ErrPaused)
	equal(r, "the record of a paused call", r.state("k", "a"), "")
	r.do(r.run("done"), r.pausing(), "a", nil)
	r.saw("call call call")
	r.do(r.run("k"), other, "b", nil)
}

func TestAClearAnswerEndsARunOfUnknowns(t *testing.T) {
	r := newRig(t)
	r.next(losesCall, works, losesCall, busy, losesCall, declines, losesCall)
	for i, want := range []error{effect.ErrUnknown, nil, effect.ErrUnknown, errBusy, effect.ErrUnknown, errDeclined, effect.ErrUnknown} {
		r.do(r.run(strconv.Itoa(i)), r.pausing(), "a", want)
		equal(r, "pauses", value[int](r, `SELECT count(until) FROM semel.journal_breakers`), 0)
	}
}

func TestThePauseGrowsUntilItsOneTrialSucceeds(t *testing.T) {
	r := newRig(t)
	r.pause()
	for _, seconds := range []time.Duration{1, 2, 4, 8, 16, 32, 60, 60} {
		equal(r, "the pause", value[time.Duration](r, `SELECT length FROM semel.journal_breakers`), seconds*time.Second)
		r.pass(2 * time.Hour)
		r.next(losesCall)
		r.do(r.run(semel.NewKey()), r.pausing(), "a", effect.ErrUnknown)
	}
	r.pass(2 * time.Hour)
	r.do(at(r.run("trial"), probe.BeforeCall, func() { r.do(r.run("k"), r.pausing(), "a", effect.ErrPaused) }), r.pausing(), "a", nil)
	r.do(r.run("k"), r.pausing(), "a", nil)
}

func TestATrialThatCrashesIsFollowedByAnother(t *testing.T) {
	r := newRig(t)
	r.pause()
	r.pass(2 * time.Hour)
	r.crash(r.pausing(), "trial", "a", probe.BeforeCall)
	r.do(r.run("k"), r.pausing(), "a", effect.ErrPaused)
	r.pass(timeout)
	r.do(r.run("k"), r.pausing(), "a", nil)
}
