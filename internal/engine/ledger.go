package engine

import (
	"errors"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
)

// ledger is what a run remembers of its effects.
type ledger struct {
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

var errTxOpen = semel.Permanent(errors.New(
	"semel: effects and memos are refused while the task's transaction is open; use a long handler, and call them before its Tx"))

// Usable says why the run cannot use the ledger now.
func (r *Run) Usable() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.txOpen:
		return errTxOpen
	case r.closed:
		return errReturned
	}
	return nil
}

// Lease is the run's lease, or the zero Lease.
func (r *Run) Lease() store.Lease {
	if r.Task == nil {
		return store.Lease{}
	}
	return store.Lease{ID: r.Task.id, Token: r.Task.token}
}

// Exhausted reports whether the task has no attempt left for another call.
func (r *Run) Exhausted() bool {
	return r.Task != nil && !r.Task.Request && r.Task.Attempt() > r.Engine.MaxAttempts
}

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

// blockage decides how the task is parked. An effect that was refused counts
// only if no other says more, and costs nothing if its way is now clear.
func (r *Run) blockage() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		switch {
		case b.behind.IsZero():
			return b.err
		case !r.reached[b.behind]:
			err = b.err
		case err == nil:
			err = &Park{State: store.Retrying, Reason: store.ReasonEffectUnknown, Err: errRefusedEarly, Wait: r.Engine.Backoff(1)}
		}
	}
	// A memo's outage is not the task's, even if the handler passes it on as text.
	if park, ok := errors.AsType[*Park](r.spoiled); ok && park.stall && err == nil {
		return park
	}
	return err
}

// Stopping reports whether the worker is shutting down, or the request's caller
// has gone.
func (r *Run) Stopping() bool { return r.stopping != nil && r.stopping() }
