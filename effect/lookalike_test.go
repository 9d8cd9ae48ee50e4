package effect_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
)

// guarded holds a charge of one customer that is within 1% of another.
func (p *provider) guarded() charger {
	e := p.blind()
	e.LookAlike = &effect.LookAlike[charge]{
		Exact: func(in charge) []string { return []string{in.Customer} },
		Close: func(earlier, later charge) bool {
			return max(later.Cents-earlier.Cents, earlier.Cents-later.Cents)*100 <= earlier.Cents
		},
		Window: time.Hour,
	}
	return e
}

func TestALookAlikeIsHeldAndNamesTheEarlierCall(t *testing.T) {
	r := newRig(t)
	first := r.do(r.run("k1"), r.guarded(), "a", nil)
	for _, key := range []string{"k2", "k2", "k1"} {
		ctx := r.run(key)
		_, err := r.guarded().Do(ctx, "b", ten)
		r.is(err, effect.ErrHeld)
		equal(r, "the error names the earlier call", strings.Contains(err.Error(), first.Reference+`, key "k1" and label "a"`), true)
		r.do(ctx, r.blind(), "c", effect.ErrHeld)
		r.do(r.run(key), r.blind(), "c", effect.ErrHeld)
	}
	r.pass(2 * time.Hour)
	r.do(r.run("k2"), r.guarded(), "b", effect.ErrHeld)
	r.saw("call")
}

func TestLookAlikesAtOneInstantAreCalledOnce(t *testing.T) {
	r := newRig(t)
	for round := range 5 {
		held := 0
		for _, err := range together(8, func(barrier func(), i int) error {
			_, err := r.guarded().Do(at(r.run(fmt.Sprint(round, "-", i)), probe.BeforeIntent, barrier), "a", charge{Customer: fmt.Sprint(round)})
			return err
		}) {
			if errors.Is(err, effect.ErrHeld) {
				held++
			}
		}
		equal(r, "held", held, 7)
	}
	r.saw("call call call call call")
}

func TestWhatIsNoLookAlike(t *testing.T) {
	r := newRig(t)
	r.do(r.run("k"), r.guarded(), "a", nil)
	for in, want := range map[charge]error{{"c1", 1010, "reworded"}: effect.ErrHeld, {"c1", 2000, ""}: nil, {"c2", 1000, ""}: nil} {
		_, err := r.guarded().Do(r.run(semel.NewKey()), "a", in)
		r.is(err, want)
	}
	other := r.guarded()
	other.Name = "refund"
	r.do(r.run("another effect"), other, "a", nil)
	r.do(semel.WithScope(r.run("another scope"), "tenant"), r.guarded(), "a", nil)
	r.pass(time.Hour)
	r.do(r.run("after the window"), r.guarded(), "a", nil)
}

func TestOnlyCallsThatMayHaveDoneSomethingAreResembled(t *testing.T) {
	r := newRig(t)
	r.next(busy, declines, losesCall)
	r.do(r.run("failed"), r.guarded(), "a", errBusy)
	r.do(r.run("rejected"), r.guarded(), "a", errDeclined)
	r.do(r.run("unknown"), r.guarded(), "a", effect.ErrUnknown)
	r.do(r.run("failed"), r.guarded(), "a", effect.ErrHeld) // A twin got ahead of its retry.

	r.pass(settled)
	r.operate(admin.ResolveAbsent, "unknown", "")
	r.do(r.run("unknown"), r.guarded(), "a", nil)
	r.saw("call call call call")
}

func TestAnApprovalIsRemembered(t *testing.T) {
	r := newRig(t)
	r.do(r.run("k1"), r.guarded(), "a", nil)
	r.do(r.run("k2"), r.guarded(), "a", effect.ErrHeld)
	r.do(r.run("k3"), r.guarded(), "a", effect.ErrHeld)
	r.operate(admin.Approve, "k2", "")
	r.operate(admin.Reject, "k3", "")
	r.next(busy)
	r.do(r.run("k2"), r.guarded(), "a", errBusy)
	r.do(r.run("k2"), r.guarded(), "a", nil)
	r.do(r.run("k3"), r.guarded(), "a", effect.ErrRejected)
	r.do(r.run("k4"), r.guarded(), "a", effect.ErrHeld)
	r.saw("call call call")
}

func TestReportOnlyRecordsTheLikenessAndCalls(t *testing.T) {
	r := newRig(t)
	e := r.guarded()
	e.LookAlike.ReportOnly = true
	first := r.do(r.run("k1"), e, "a", nil)
	r.do(r.run("k2"), e, "a", nil)
	equal(r, "what it resembles", value[string](r, `SELECT resembles::text FROM semel.journal_effects WHERE key = 'k2'`), first.Reference)
	r.saw("call call")
}

func TestAGuardThatPanicsLetsNothingThrough(t *testing.T) {
	r := newRig(t)
	e := r.guarded()
	r.do(r.run("k1"), e, "a", nil)
	e.LookAlike.Close = func(_, _ charge) bool { panic("close") }
	r.do(r.run("k2"), e, "a", effect.ErrHeld)
	e.LookAlike.Exact = func(charge) []string { panic("exact") }
	_, err := e.Do(r.run("k3"), "a", ten)
	r.class(err, semel.ClassDefinite)
	r.saw("call")
}
