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
}

type block struct {
	effect     store.ID
	scope, key string
	err        error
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
	r.blocks = slices.DeleteFunc(r.blocks, func(b block) bool { return b.effect == e.ID })
	if err != nil {
		r.blocks = append(r.blocks, block{e.ID, e.Scope, e.Key, err})
	}
}

// Blocked returns what keeps e from being called. An effect that is blocked
// itself may always be tried again.
func (r *Run) Blocked(e *store.Effect) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		if b.effect == e.ID {
			return nil
		}
		if err == nil && b.scope == e.Scope && b.key == e.Key && !errors.Is(b.err, ErrUnreached) {
			err = b.err
		}
	}
	return err
}

// blockage is the block that decides how the task is parked. An effect that was
// refused counts only if no other says more.
func (r *Run) blockage() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		if err == nil || errors.Is(err, ErrUnreached) {
			err = b.err
		}
	}
	return err
}

// Stopping reports whether the worker is shutting down, or the request's caller
// has gone.
func (r *Run) Stopping() bool { return r.stopping != nil && r.stopping() }
