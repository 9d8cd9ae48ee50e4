package effect

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/store"
)

// Declared is an [Effect] of any input and output.
type Declared interface {
	erase() (erased, error)
}

type erased struct {
	spec
	// undo is nil if the effect has none.
	undo func(done *store.Effect) (spec, error)
}

func (e Effect[In, Out]) erase() (erased, error) {
	s, err := e.declare()
	d := erased{spec: e.spec(s, nil, nil)}
	if e.Undo != nil {
		d.undo = func(done *store.Effect) (spec, error) { return e.undoSpec(s, done) }
	}
	return d, err
}

// Abandon reverses what this consumer has done for the key of ctx. It settles
// the unknown outcomes first, and then calls Undo for the effects that are done,
// newest first. Afterwards none of those calls is ever made again.
//
// It is for a program with no worker: call it again until it returns nil. A
// handler returns [semel.Abandon] instead, and its worker does this.
func Abandon(ctx context.Context, effects ...Declared) error {
	run, id, err := runFrom(ctx)
	if err != nil {
		return err
	}
	declared := map[string]erased{}
	for _, effect := range effects {
		d, err := effect.erase()
		if err != nil {
			return semel.Permanent(err)
		}
		declared[d.name] = d
	}
	for {
		bounded, cancel := run.Borrow(ctx)
		records, err := run.Store.Effects(bounded, run.Consumer, id.Scope, id.Key)
		cancel()
		if err != nil {
			return ledger.Interrupted(fmt.Errorf("semel: read the ledger: %w", err))
		}
		r := nextToUnwind(records)
		if r == nil {
			return nil
		}
		d := declared[r.Name]
		d.name = r.Name
		c := &call{spec: d.spec, run: run, want: *r, settleOnly: true}
		if err := c.unwind(ctx, r, d); err != nil && !errors.Is(err, errChanged) {
			return err
		}
	}
}

// nextToUnwind takes the records newest first, and those that are not settled
// before any that is done.
func nextToUnwind(records []*store.Effect) *store.Effect {
	records = slices.DeleteFunc(records, func(r *store.Effect) bool {
		return !r.Undoes.IsZero() || r.State == store.EffectRejected || r.State == store.EffectUndone ||
			r.State == store.EffectDone && !r.Undoable
	})
	if len(records) == 0 {
		return nil
	}
	unsettled := slices.IndexFunc(records, func(r *store.Effect) bool { return r.State != store.EffectDone && r.State != store.EffectUndoing })
	return records[max(unsettled, 0)]
}

// unwind takes a record one step towards rejected or undone.
func (c *call) unwind(ctx context.Context, r *store.Effect, d erased) error {
	switch r.State {
	case store.EffectFailed, store.EffectHeld:
		if c.cleanup != nil && r.Attempt > 0 {
			if err := c.within(ctx, func(ctx context.Context) error { return c.cleanup(ctx, r) }); err != nil {
				return semel.Definite(c.errorf("Cleanup: %w", err))
			}
		}
		return c.change(ctx, r, store.EffectRejected, nil, "its task was abandoned")
	case store.EffectDone, store.EffectUndoing:
		return c.undo(ctx, r, d)
	}
	// An effect that is not declared has no Lookup and no window here, so it is held.
	_, err := c.answer(ctx)
	if errors.Is(err, errNothingDone) || permanent(err) {
		return nil
	}
	return err
}

func (c *call) undo(ctx context.Context, r *store.Effect, d erased) error {
	failed := func(err error) error {
		return &ledger.Stop{State: store.Held, Reason: store.ReasonUndoFailed, Err: err}
	}
	if d.undo == nil {
		return failed(c.errorf("it needs undoing, but no effect of that name with an Undo is listed in Config.Effects"))
	}
	s, err := d.undo(r)
	if errors.Is(err, errUnreadable) {
		return failed(c.unreadable(ctx, r.Output, err))
	} else if err != nil {
		return failed(c.errorf("it needs undoing: %w", err))
	}
	if r.State == store.EffectDone {
		return c.change(ctx, r, store.EffectUndoing, nil, "")
	}
	undo := &call{spec: s, run: c.run, want: store.Effect{
		ID: store.UndoID(r.ID), Undoes: r.ID, Name: r.Name, Scope: r.Scope, Key: r.Key, Label: r.Label,
		Consumer: r.Consumer, Hop: r.Hop, Fingerprint: r.Fingerprint, Input: r.Input,
	}}
	switch _, err := undo.answer(ctx); {
	case undo.sent && permanent(err):
		return errChanged // The task is held for the record, so that is read again.
	case permanent(err):
		return &ledger.Stop{State: store.Held, Reason: store.ReasonUndoFailed, Effect: undo.last, Err: err}
	case err != nil:
		return err
	}
	return c.change(ctx, r, store.EffectUndone, nil, "")
}

func permanent(err error) bool {
	class, _ := semel.Classify(err)
	return class == semel.ClassPermanent
}
