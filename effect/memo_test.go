package effect_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/wirefault"
)

// model gives another answer each time: 1, 2, 3.
type model struct{ asked atomic.Int64 }

func (m *model) ask(context.Context) (int64, error) { return m.asked.Add(1), nil }

func (r *rig) memo(ctx context.Context, name string, m *model, want int64) {
	r.t.Helper()
	got, err := effect.Memo(ctx, name, m.ask)
	r.must(err)
	equal(r, "the memo "+name, got, want)
}

func TestAMemoBelongsToItsConsumerScopeKeyHopAndName(t *testing.T) {
	r, m := newRig(t), new(model)
	other := r.newLedger(effect.Config{Name: "other", Pool: r.pool})
	for range 2 {
		ctx := r.run("k")
		r.memo(ctx, "plan", m, 1)
		r.memo(ctx, "reply", m, 2)
		r.memo(r.run("K"), "plan", m, 3)
		r.memo(semel.WithScope(ctx, "tenant"), "plan", m, 4)
		r.memo(semel.NewContext(ctx, semel.FromContext(ctx).Handoff("shop", "next")), "plan", m, 5)
		r.memo(runOf(other, "k"), "plan", m, 6)
	}
}

func TestTheFirstValueThatIsStoredStands(t *testing.T) {
	r, m := newRig(t), new(model)
	r.memo(at(r.run("k"), probe.BeforeMemo, func() { r.memo(r.run("k"), "plan", m, 2) }), "plan", m, 2)

	fault := r.throughProxy().DropCommitReply(wirefault.Match{Marker: "ON CONFLICT (id) DO NOTHING", Times: 1})
	_, err := effect.Memo(r.run("k"), "reply", m.ask)
	r.class(err, semel.ClassDefinite)
	equal(r, "commits with no reply", fault.Committed(), 1)
	r.memo(r.run("k"), "reply", m, 3)
}

func TestAMemoStoresNoFailure(t *testing.T) {
	r := newRig(t)
	for cause, want := range map[error]semel.Class{
		context.DeadlineExceeded: semel.ClassDefinite, semel.Unknown(errReset): semel.ClassDefinite, declines.err: semel.ClassPermanent,
	} {
		_, err := effect.Memo(r.run("k"), "plan", func(context.Context) (int, error) { return 9, cause })
		r.is(err, cause)
		r.class(err, want)
	}
	_, err := effect.Memo(r.run("k"), "plan", func(context.Context) (string, error) { return strings.Repeat("x", 8<<20), nil })
	r.class(err, semel.ClassPermanent)
	_, err = effect.Memo(r.run("k"), "plan", func(context.Context) (fmt.Stringer, error) { return settle, nil })
	r.class(err, semel.ClassPermanent)
	_, err = effect.Memo(r.run("k"), "", new(model).ask)
	r.class(err, semel.ClassPermanent)
	r.memo(r.run("k"), "plan", new(model), 1)
}

func TestAModelsAnswerToAnUnknownIsNotRemembered(t *testing.T) {
	r, m := newRig(t), new(model)
	ctx := r.run("k")
	r.memo(ctx, "turn-1", m, 1)
	r.next(losesReply)
	_, err := effect.Memo(ctx, "turn-2", func(ctx context.Context) (string, error) {
		r.do(ctx, r.blind(), "a", effect.ErrUnknown)
		return "ask again under another label", nil
	})
	r.is(err, effect.ErrUnknown)
	_, err = effect.Memo(ctx, "turn-2", m.ask)
	r.is(err, effect.ErrUnknown)

	r.do(ctx, r.withLookup(), "a", nil)
	r.memo(ctx, "turn-2", m, 2)
}
