package effect_test

import (
	"context"
	"flag"
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
)

func init() {
	// The command line is parsed later, and wins.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.steps", "12")
	_ = flag.Set("rapid.nofailfile", "true")
}

// world is one operation, an honest operator, and a provider that does the worst
// that the effect's declaration allows.
type world struct {
	*rig
	draw *rapid.T
	key  string
	e    charger

	healed    bool
	now       time.Duration
	firstSeen map[string]time.Duration
	// late is the calls that are still on their way, and when each lands.
	late      []lateCall
	abandoned bool
}

type lateCall struct {
	reference string
	lands     time.Duration
	window    time.Duration
}

func (w *world) apply(reference string, window time.Duration) {
	if first, seen := w.firstSeen[reference]; !seen || w.now-first >= window {
		w.firstSeen[reference] = w.now
		w.applied[reference]++
	}
}

func (w *world) call(reference string, window time.Duration) error {
	a := works
	if !w.healed {
		a = rapid.SampledFrom(everyAnswer).Draw(w.draw, "answer")
	}
	if a.applies {
		w.apply(reference, window)
	} else if a == losesCall && rapid.Bool().Draw(w.draw, "lands late") {
		w.late = append(w.late, lateCall{reference, w.now + timeout + settle - 5*time.Minute, window})
	}
	return a.err
}

func (w *world) lookup(reference string) (effect.Status, error) {
	if !w.healed && rapid.IntRange(0, 3).Draw(w.draw, "lookup fails") == 3 {
		return effect.Absent, errReset
	}
	return w.status(reference), nil
}

func (w *world) wait(d time.Duration) {
	w.pass(d)
	end := w.now + d
	for ; len(w.late) > 0 && w.late[0].lands <= end; w.late = w.late[1:] {
		w.now = w.late[0].lands
		w.apply(w.late[0].reference, w.late[0].window)
	}
	w.now = end
}

func newWorld(base *rig, t *rapid.T) *world {
	r := *base
	r.provider, r.t = newProvider(), t
	r.exec(`DELETE FROM semel.journal_effects; DELETE FROM semel.journal_breakers`)
	w := &world{rig: &r, draw: t, key: semel.NewKey(), e: r.blind(), firstSeen: map[string]time.Duration{}}
	w.e.KeyWindow = rapid.SampledFrom([]time.Duration{0, time.Hour}).Draw(t, "window")
	w.e.Call = func(_ context.Context, reference string, in charge) (receipt, error) {
		return receipt{reference, in.Cents}, w.call(reference, w.e.KeyWindow)
	}
	w.e.Undo = func(_ context.Context, reference string, _ charge, _ receipt) error { return w.call(reference, 0) }
	if rapid.Bool().Draw(t, "has lookups") {
		w.e.Lookup = func(_ context.Context, reference string, in charge) (receipt, effect.Status, error) {
			status, err := w.lookup(reference)
			return receipt{reference, in.Cents}, status, err
		}
		w.e.UndoLookup = func(_ context.Context, reference string, _ charge, _ receipt) (effect.Status, error) {
			return w.lookup(reference)
		}
	}
	return w
}

// attempt reports whether the operation has come to its end.
func (w *world) attempt(ctx context.Context) bool {
	if w.abandoned {
		return effect.Abandon(ctx, w.e) == nil
	}
	out, err := w.e.Do(ctx, "a", ten)
	if err == nil {
		equal(w.rig, "charges behind a success", w.times(out.Reference), 1)
	}
	class, _ := semel.Classify(err)
	if class == semel.ClassDefinite || class == semel.ClassPermanent {
		equal(w.rig, fmt.Sprint("charges behind ", err), len(w.applied)+len(w.late), 0)
	}
	return err == nil || class == semel.ClassPermanent
}

// resolve waits for the provider to settle, and tells the ledger the truth.
func (w *world) resolve() {
	w.wait(settled)
	reference := value[string](w.rig, `SELECT coalesce((SELECT id::text FROM semel.journal_effects ORDER BY undoes NULLS LAST LIMIT 1), '')`)
	if w.times(reference) > 0 {
		w.operate(admin.ResolveDone, w.key, `{"reference":"`+reference+`"}`)
	} else {
		w.operate(admin.ResolveAbsent, w.key, "")
	}
}

// check compares each record with what the provider has done.
func (w *world) check() {
	type record struct{ ID, State string }
	records := value[[]record](w.rig, `SELECT coalesce(json_agg(json_build_object('ID', id, 'State', state) ORDER BY undoes NULLS FIRST), '[]') FROM semel.journal_effects`)
	for _, r := range records {
		switch n := w.times(r.ID); r.State {
		case "failed", "rejected":
			equal(w.rig, "charges of a record that is "+r.State, n, 0)
		case "done", "undoing":
			equal(w.rig, "charges of a record that is "+r.State, n, 1)
		case "undone":
			equal(w.rig, "charges and undos of a record that is undone", [2]int{n, w.times(records[1].ID)}, [2]int{1, 1})
		default:
			equal(w.rig, "an unknown took effect at most once", n <= 1, true)
		}
	}
}

func TestAnEffectHappensAtMostOnceAndOnceWhenDone(t *testing.T) {
	base := newRig(t)
	endings, crashes := map[string]int{}, map[probe.Step]int{}
	steps := []probe.Step{probe.BeforeIntent, probe.BeforeCall, probe.AfterCall, probe.AfterOutcome}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(base, t)
		mayAbandon := rapid.Bool().Draw(t, "may abandon")
		t.Repeat(map[string]func(*rapid.T){
			"":        func(*rapid.T) { w.check() },
			"attempt": func(*rapid.T) { w.attempt(w.run(w.key)) },
			"crash": func(t *rapid.T) {
				step := rapid.SampledFrom(steps).Draw(t, "step")
				if crashAt(w.run(w.key), step, func(ctx context.Context) { w.attempt(ctx) }) {
					crashes[step]++
				}
			},
			"wait": func(t *rapid.T) {
				w.wait(time.Minute * rapid.SampledFrom([]time.Duration{11, 17, 25, 50}).Draw(t, "minutes"))
			},
			"operator": func(t *rapid.T) {
				if mayAbandon && rapid.Bool().Draw(t, "abandons") {
					w.abandoned = true
				} else {
					w.resolve()
				}
			},
		})
		w.healed = true
		for try := 0; !w.attempt(w.run(w.key)); try++ {
			equal(w.rig, "it ends once the provider is well", try < 3, true)
			w.resolve()
		}
		w.wait(settled)
		w.check()
		endings[w.state(w.key, "a")]++
	})
	if endings["done"] == 0 || endings["rejected"] == 0 || endings["undone"] == 0 || len(crashes) != len(steps) {
		t.Errorf("the cases missed an ending or a crash: %v, %v", endings, crashes)
	}
}
