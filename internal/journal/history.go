package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// reachWithin is how long a run's parallel calls get to reach an earlier call
// before a new one with the same input is taken for a repeat of it.
const reachWithin = 2 * time.Second

// ErrPassedBy is what CheckReached reports.
var ErrPassedBy = errors.New("the task ends without reaching a call of an earlier run")

// history compares a run with the calls that earlier runs made, which is how a
// deploy that renames a label or an effect is noticed. Run.mu guards it.
type history struct {
	// calls has an entry for each identity whose calls have been read.
	calls map[semel.Identity][]*Effect
	// approached is the effects that the run has asked for, answered or not.
	approached map[pg.ID]bool
	// replayed is the memos and effects whose functions the run did not have to call.
	replayed map[pg.ID]bool
	// answered is the memos that have given the run a value.
	answered map[pg.ID]bool
}

func newHistory() history {
	return history{
		calls:      map[semel.Identity][]*Effect{},
		approached: map[pg.ID]bool{}, replayed: map[pg.ID]bool{}, answered: map[pg.ID]bool{},
	}
}

func (h *history) accountsFor(call *Effect) bool {
	return h.approached[call.ID] || slices.ContainsFunc(call.Inside, func(outer pg.ID) bool { return h.replayed[outer] })
}

// operation is the identity whose earlier calls this run should reach again. A
// program with no worker may well use a context for each call, so it has one only
// if it is strict.
func (r *Run) operation(ctx context.Context) (id semel.Identity, ok bool) {
	if r.Caller.Identity.Key != "" {
		return r.Caller.Identity, true
	}
	return semel.FromContext(ctx), r.Strict
}

// historyToRead returns the identity whose calls the run needs and lacks, or nil.
func (r *Run) historyToRead(ctx context.Context) *semel.Identity {
	id, ok := r.operation(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.history.calls[id]; known || !ok {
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
	r.history.approached[effect] = true
	for _, id := range formerIDs {
		r.history.approached[id] = true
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
}

// noteAnswered reports whether the memo has given this run a value before.
func (r *Run) noteAnswered(memo pg.ID) (again bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	again = r.history.answered[memo]
	r.history.answered[memo] = true
	return again
}

// unreached returns the calls of earlier runs that this one has not come to.
func (r *Run) unreached(ctx context.Context) []*Effect {
	id, _ := r.operation(ctx)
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
// run has not reached it and does not do so soon.
func (c *call) repeatsUnreachedCall(ctx context.Context) *Effect {
	twins := slices.DeleteFunc(c.run.unreached(ctx), func(earlier *Effect) bool { return !c.mayRepeat(earlier) })
	for giveUp := time.Now().Add(reachWithin); len(twins) > 0; {
		if time.Now().After(giveUp) || !pace.Sleep(ctx, 10*time.Millisecond) {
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

// ReadHistory reads the calls of the task's earlier runs, unless an effect has done so.
func (r *Run) ReadHistory(ctx context.Context) error {
	id := r.historyToRead(ctx)
	if id == nil {
		return nil
	}
	bounded, cancel := r.Borrow(ctx)
	defer cancel()
	calls, err := callsMade(bounded, r.DB, r.Consumer, *id)
	if err != nil {
		return r.Interrupt(fmt.Errorf("semel: read the ledger: %w", err))
	}
	r.noteHistory(*id, calls)
	return nil
}

// CheckReached reports the calls in the history that this run ends without having
// reached. It returns an error only if the ledger is strict.
func (r *Run) CheckReached(ctx context.Context) error {
	var names, calls []string
	for _, call := range r.unreached(ctx) {
		if call.State == EffectDone { // One that is open keeps the task from committing.
			names, calls = append(names, call.Name), append(calls, fmt.Sprintf("%s (%s)", call.Name, call.Label))
		}
	}
	if len(calls) == 0 {
		return nil
	}
	problem := fmt.Errorf("%w: %s; keep labels as they were, and list an effect's old name in FormerNames", ErrPassedBy, strings.Join(calls, ", "))
	if err := r.Report(ctx, "unreached "+names[0], problem); err != nil {
		return &Stop{State: schema.Held, Reason: schema.ReasonUnreachedCall, Err: err}
	}
	return nil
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
