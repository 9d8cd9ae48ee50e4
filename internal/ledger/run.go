package ledger

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
)

// Run is what one call of a handler remembers of its effects. It is safe for
// concurrent use.
type Run struct {
	*Ledger
	Caller Caller

	mu sync.Mutex
	// closed is why the run may no longer use the ledger.
	closed error
	// outage is the first failure of Postgres that a memo met.
	outage error
	// mark is the first half of the token of every intent that the run commits.
	mark   store.ID
	blocks []block
	// reached is the effects that the run has looked into.
	reached map[store.ID]bool
}

// block is an effect that keeps the run from finishing.
type block struct {
	effect     store.ID
	scope, key string
	err        error
	// behind is set if the effect was only refused, for that other one's sake.
	behind store.ID
}

// NewRun starts a run on the caller's behalf.
func (l *Ledger) NewRun(caller Caller) *Run { return &Run{Ledger: l, Caller: caller} }

// ClosedRun returns a run that refuses every effect and memo with why.
func (l *Ledger) ClosedRun(why error) *Run { return &Run{Ledger: l, closed: why} }

type runKey struct{}

// NewContext returns ctx with the run.
func NewContext(ctx context.Context, r *Run) context.Context {
	return context.WithValue(ctx, runKey{}, r)
}

// FromContext returns the run in ctx, or nil.
func FromContext(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

// Close refuses, with why, the effects and memos that have not begun.
func (r *Run) Close(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = why
}

// Usable says why the run cannot use the ledger now.
func (r *Run) Usable() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed
}

// Interrupt makes the task run again with no attempt spent, even if its handler
// swallows err or passes it on as text. It returns the error for the handler.
func (r *Run) Interrupt(err error) error {
	err = Interrupted(err)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.outage == nil {
		r.outage = err
	}
	return err
}

// Stopping reports whether the worker is shutting down, or the request's caller
// has gone.
func (r *Run) Stopping() bool { return r.Caller.Stopping != nil && r.Caller.Stopping() }

// NewToken returns a token by which Owns knows an intent as this run's.
func (r *Run) NewToken() store.ID {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mark.IsZero() {
		r.mark = store.NewToken()
	}
	token := store.NewToken()
	copy(token[:8], r.mark[:])
	return token
}

// Owns reports whether a token came from NewToken.
func (r *Run) Owns(token store.ID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return [8]byte(token[:8]) == [8]byte(r.mark[:8])
}

// Block refuses the key's other effects, and parks the task, until the same
// effect is settled. A nil err says that it is.
func (r *Run) Block(e *store.Effect, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reached == nil {
		r.reached = map[store.ID]bool{}
	}
	r.reached[e.ID] = true
	r.replace(block{effect: e.ID, scope: e.Scope, key: e.Key, err: err})
}

// Refuse parks the task, unless e is called again, because e was refused for
// the sake of an effect that is open. It keeps no other effect from being
// called, since one of them may be that one.
func (r *Run) Refuse(e *store.Effect, behind store.ID, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replace(block{e.ID, e.Scope, e.Key, err, behind})
}

func (r *Run) replace(with block) {
	r.blocks = slices.DeleteFunc(r.blocks, func(b block) bool { return b.effect == with.effect })
	if with.err != nil {
		r.blocks = append(r.blocks, with)
	}
}

// Blocked returns the effect that keeps e from being called, and why. An effect
// that blocks others may itself always be tried again.
func (r *Run) Blocked(e *store.Effect) (behind store.ID, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		switch {
		case !b.behind.IsZero():
		case b.effect == e.ID:
			return store.ID{}, nil
		case err == nil && b.scope == e.Scope && b.key == e.Key:
			behind, err = b.effect, b.err
		}
	}
	return behind, err
}

// Unsettled returns an error that an effect of the key has given this run, if
// one still stands.
func (r *Run) Unsettled(id semel.Identity) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		if b.scope == id.Scope && b.key == id.Key {
			return b.err
		}
	}
	return nil
}

var errRefusedEarly = errors.New("an effect was refused for the sake of another, which has been settled since")

// Blockage decides how the task is parked. An effect that was refused counts
// only if no other says more, and costs nothing if its way is now clear.
func (r *Run) Blockage() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		switch {
		case b.behind.IsZero():
			return b.err
		case !r.reached[b.behind]:
			err = b.err
		case err == nil:
			err = &Stop{State: store.Retrying, Reason: store.ReasonEffectUnknown, Err: errRefusedEarly, Wait: r.Backoff(1)}
		}
	}
	if err == nil {
		return r.outage
	}
	return err
}
