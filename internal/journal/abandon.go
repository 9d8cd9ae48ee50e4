package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// The errors of a record that Abandon has rejected. It has cleanupOwed until the
// effect's Cleanup has succeeded.
const (
	abandoned   = "its task was abandoned"
	cleanupOwed = abandoned + ", and its Cleanup has yet to run"
)

// Abandon reverses what this consumer has done for the key of ctx. It settles
// the unknown outcomes first, and then undoes the effects that are done, newest
// first. It must be called again until it returns nil.
func (r *Run) Abandon(ctx context.Context, effects []Spec) error {
	id, ctx := semel.FromContext(ctx), AnyOrder(ctx) // An Undo may have calls of its own inside it.
	for {
		bounded, cancel := r.Borrow(ctx)
		records, err := effectsOfTask(bounded, r.DB, r.Consumer, id, !r.Caller.OwnHopOnly)
		cancel()
		if err != nil {
			return Interrupted(fmt.Errorf("semel: read the ledger: %w", err))
		}
		next := nextToUnwind(records)
		if next == nil {
			r.logStanding(id, records)
			return nil
		}
		c := &call{Request: Request{Spec: specOf(next.Name, effects)}, run: r, want: *next, settleOnly: true}
		if err := c.unwind(ctx, next); err != nil && !errors.Is(err, errChanged) {
			return err
		}
	}
}

// specOf has only the name if the effect is not declared. A present name comes
// before another effect's former one.
func specOf(name string, effects []Spec) Spec {
	found := Spec{Name: name}
	for _, spec := range slices.Backward(effects) {
		if spec.Name == name {
			return spec
		}
		if slices.Contains(spec.FormerNames, name) {
			found = spec
		}
	}
	return found
}

// stands reports a call that was made and cannot be reversed.
func stands(r *Effect) bool {
	return r.State == EffectDone && !r.Undoable && r.Undoes.IsZero()
}

func owesCleanup(r *Effect) bool {
	return r.State == EffectRejected && (r.Error == cleanupOwed || r.Error == supersededOwed)
}

func (r *Run) logStanding(id semel.Identity, records []*Effect) {
	var calls []string
	for _, record := range records {
		if stands(record) {
			calls = append(calls, fmt.Sprintf("%s (%s)", record.Name, record.Label))
		}
	}
	if len(calls) > 0 {
		r.Logger.Warn("semel: an abandoned task made calls that have no Undo, and they stand", "key", id.Key, "scope", id.Scope, "calls", calls)
	}
}

// nextToUnwind takes the records newest first, and those that are not settled
// before any that is done.
func nextToUnwind(records []*Effect) (next *Effect) {
	for _, r := range records {
		switch {
		case owesCleanup(r):
			return r
		case !r.Undoes.IsZero(), r.State == EffectRejected, r.State == EffectUndone, stands(r):
		case r.State != EffectDone && r.State != EffectUndoing:
			return r
		case next == nil:
			next = r
		}
	}
	return next
}

// unwind takes a record one step towards rejected or undone.
func (c *call) unwind(ctx context.Context, r *Effect) error {
	switch r.State {
	case EffectFailed, EffectHeld:
		// The record is closed first, or Cleanup could remove the work of a task that shares it.
		if c.Cleanup != nil && r.Attempt > 0 {
			return c.change(ctx, r, EffectRejected, nil, cleanupOwed)
		}
		return c.change(ctx, r, EffectRejected, nil, abandoned)
	case EffectRejected:
		if c.Cleanup != nil {
			if err := c.within(ctx, func(ctx context.Context) error { return c.Cleanup(ctx, r) }); err != nil {
				return semel.Definite(c.errorf("Cleanup: %w", err))
			}
		}
		return c.change(ctx, r, EffectRejected, nil, abandoned)
	case EffectDone, EffectUndoing:
		return c.undo(ctx, r)
	}
	// An effect that is not declared has no Lookup and no window here, so it is held.
	_, err := c.answer(ctx)
	if errors.Is(err, errNothingDone) || permanent(err) {
		return nil
	}
	return err
}

func (c *call) undo(ctx context.Context, r *Effect) error {
	failed := func(err error) error {
		return &Stop{State: schema.Held, Reason: schema.ReasonUndoFailed, Err: err}
	}
	if c.Undo == nil {
		return failed(c.errorf("it needs undoing, but no effect of that name with an Undo is listed in Config.Effects"))
	}
	s, err := c.Undo(r)
	if errors.Is(err, ErrUnreadable) {
		return failed(c.unreadable(ctx, r.Output, err))
	}
	if err != nil {
		return failed(c.errorf("it needs undoing: %w", err))
	}
	if r.State == EffectDone {
		return c.change(ctx, r, EffectUndoing, nil, "")
	}
	undo := &call{Request: Request{Spec: s}, run: c.run, want: Effect{
		ID: UndoID(r.ID), Undoes: r.ID, Name: r.Name, Scope: r.Scope, Key: r.Key, Label: r.Label,
		Consumer: r.Consumer, Hop: r.Hop, Fingerprint: r.Fingerprint, Input: r.Input,
	}}
	_, err = undo.answer(ctx)
	switch {
	case undo.sent && permanent(err):
		return errChanged // The task is held for the record, so that is read again.
	case permanent(err):
		return &Stop{State: schema.Held, Reason: schema.ReasonUndoFailed, Effect: undo.last, Err: err}
	case err != nil:
		return err
	}
	return c.change(ctx, r, EffectUndone, nil, "")
}

func permanent(err error) bool {
	class, _ := semel.Classify(err)
	return class == semel.ClassPermanent
}
