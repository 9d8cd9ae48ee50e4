package effect_test

import (
	"context"
	"testing"

	"github.com/semel/semel/effect"
)

func TestAbandonLetsNobodyCallDuringItsCleanup(t *testing.T) {
	r := newRig(t)
	e, other := r.blind(), r.newLedger(effect.Config{Name: "other", Pool: r.pool})
	var meanwhile error
	e.Cleanup = func(ctx context.Context, reference string, in charge) error {
		_, meanwhile = r.blind().Do(runOf(other, "k"), "a", ten)
		return r.cleanup(ctx, reference, in)
	}
	r.next(busy)
	r.do(r.run("k"), e, "a", errBusy)
	r.must(effect.Abandon(r.run("k"), e))
	r.is(meanwhile, effect.ErrRejected)
	r.saw("call cleanup")
}

func TestAbandonRepeatsItsCleanupUntilThatSucceeds(t *testing.T) {
	r := newRig(t)
	e := r.blind()
	e.Cleanup = func(_ context.Context, reference string, _ charge) error { return r.serve("cleanup", reference) }
	r.next(busy, losesCall)
	r.do(r.run("k"), e, "a", errBusy)
	r.is(effect.Abandon(r.run("k"), e), errReset)
	r.must(effect.Abandon(r.run("k"), e))
	r.must(effect.Abandon(r.run("k"), e))
	r.saw("call cleanup cleanup")
}
