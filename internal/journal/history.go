package journal

import (
	"context"
	"slices"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// history finds a new call that has the input of an earlier one, which this run has not
// reached. That is how a renamed label or effect shows. Run.mu guards it.
type history struct {
	// calls has an entry for each identity whose calls have been read.
	calls map[semel.Identity][]*Effect
	// approached is the effects that the run has asked for, answered or not.
	approached map[pg.ID]bool
	// replayed is the memos and effects whose functions the run did not have to call.
	replayed map[pg.ID]bool
	// answered is the memos that have given the run a value, and where.
	answered map[pg.ID]*frame
}

func newHistory() history {
	return history{
		calls:      map[semel.Identity][]*Effect{},
		approached: map[pg.ID]bool{}, replayed: map[pg.ID]bool{}, answered: map[pg.ID]*frame{},
	}
}

func (h *history) accountsFor(call *Effect) bool {
	return h.approached[call.ID] || slices.ContainsFunc(call.Inside, func(outer pg.ID) bool { return h.replayed[outer] })
}

// operation is the identity whose earlier calls this run should reach again.
func (r *Run) operation(ctx context.Context) semel.Identity {
	if r.Caller.Identity.Key != "" {
		return r.Caller.Identity
	}
	return semel.FromContext(ctx)
}

// historyToRead returns the identity whose calls the run needs and lacks, or nil.
func (r *Run) historyToRead(ctx context.Context) *semel.Identity {
	id := r.operation(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.history.calls[id]; known {
		return nil
	}
	return &id
}

func (r *Run) noteHistory(id semel.Identity, calls []*Effect) {
	for _, call := range calls {
		call.Output = nil // It may be large, and is not compared.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.calls[id] = calls
}

func (r *Run) approach(effect pg.ID, formerIDs []pg.ID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed != nil {
		return
	}
	for _, id := range append(formerIDs, effect) {
		r.history.approached[id] = true
		r.owed.reach(id)
	}
}

func (r *Run) noteReached(effects ...pg.ID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, id := range effects {
		r.reached[id] = true
	}
}

func (r *Run) noteReplayed(step pg.ID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.replayed[step] = true
	r.owed.reachInside(step)
}

// noteAnswered reports whether the memo has given this run a value before.
func (r *Run) noteAnswered(ctx context.Context, memo pg.ID) (again bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	where, again := r.history.answered[memo]
	r.history.answered[memo] = frameOf(ctx)
	return again && !where.hasFailed()
}

// unreached returns the calls of earlier runs that this one has not come to.
func (r *Run) unreached(ctx context.Context) []*Effect {
	id := r.operation(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	calls, known := r.history.calls[id]
	if known {
		calls = slices.DeleteFunc(calls, r.history.accountsFor)
		r.history.calls[id] = calls
	}
	return slices.Clone(calls)
}

// repeatsUnreachedCall returns an earlier run's call with the same input, if this
// run has not reached it. If patient, it gives other goroutines a moment to do so.
func (c *call) repeatsUnreachedCall(ctx context.Context, patient bool) *Effect {
	twins := slices.DeleteFunc(c.run.unreached(ctx), func(earlier *Effect) bool { return !c.mayRepeat(earlier) })
	for giveUp := time.Now().Add(reachWithin); len(twins) > 0; {
		if !patient || time.Now().After(giveUp) || !pace.Sleep(ctx, 10*time.Millisecond) {
			return twins[0]
		}
		c.run.mu.Lock()
		twins = slices.DeleteFunc(twins, c.run.history.accountsFor)
		c.run.mu.Unlock()
	}
	return nil
}

// mayRepeat reads the input of another effect as it is: as this one's type, it
// could lose all that tells the two apart.
func (c *call) mayRepeat(earlier *Effect) bool {
	if earlier.Name == c.Name || slices.Contains(c.FormerNames, earlier.Name) {
		return c.hasSameInput(earlier)
	}
	return slices.Equal(c.fingerprint(earlier.Input), c.want.Fingerprint)
}

// noteDecided accounts for a call that a person has seen beside its look-alike.
func (r *Run) noteDecided(record *Effect) {
	if record.Approved || record.State == EffectRejected {
		r.approach(record.Resembles, nil)
	}
}

// liftHolds frees the calls that this run has held as repeats of calls which it
// has reached since. A handler that asks for both means both.
func (r *Run) liftHolds(ctx context.Context) {
	var records []pg.ID
	r.mu.Lock()
	for i, b := range r.blocks {
		if !b.heldRecord.IsZero() && r.reached[b.behind] {
			records = append(records, b.heldRecord)
			r.blocks[i].heldRecord = pg.ID{}
		}
	}
	r.mu.Unlock()
	for _, id := range records {
		_, _ = r.putChange(ctx, Change{ // Failing that, a person decides.
			ID: id, From: []string{string(EffectHeld)}, To: EffectFailed, Error: "not called yet: the call that it resembled was reached too",
		})
	}
}
