package effect

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/text"
)

// Memo returns what fn returned the first time that this task got past a memo of
// this name, and calls fn only if there was no such time. A retry thus sees the
// same model output, and takes the same path. Each memo of a task needs its own
// name, such as "turn-3" in a loop.
//
// fn may run more than once, if a worker dies before the value is stored, so it
// must change nothing. For that reason an error of fn that is unknown or has no
// mark is definite. Errors are not stored. The value is stored as JSON, up to
// 8 MiB, and even the first call returns it as decoded from that.
//
// No new value is made while an effect of the task is unknown, held or paused.
// A model's answer to that error, such as to ask again under another label,
// would otherwise be replayed after the effect has turned out to be done.
func Memo[T any](ctx context.Context, name string, fn func(ctx context.Context) (T, error)) (T, error) {
	var value T
	run, id, err := runFrom(ctx)
	if err != nil {
		return value, err
	}
	if err := text.CheckName("the memo's name", name); err != nil {
		return value, semel.Permanent(err)
	}
	e := run.Ledger
	about := func(err error) error { return fmt.Errorf("semel: memo %s of key %q: %w", name, id.Key, err) }
	unavailable := func(err error) error { return run.Interrupt(semel.Definite(about(err))) }

	bounded, cancel := e.Borrow(ctx)
	stored, err := e.Store.Memo(bounded, e.Consumer, id, name)
	cancel()
	if err != nil {
		return value, unavailable(err)
	}
	if stored == nil {
		if err := run.Unsettled(id); err != nil {
			return value, about(fmt.Errorf("refused: %w", err))
		}
		fresh, err := fn(ctx)
		if err := run.Unsettled(id); err != nil {
			return value, about(fmt.Errorf("not stored: %w", err))
		}
		if class, _ := semel.Classify(err); err != nil {
			if class == semel.Unclassified || class == semel.ClassUnknown {
				err = semel.Definite(err)
			}
			return value, about(err)
		}
		if stored, err = encode(fresh); err == nil {
			err = json.Unmarshal(stored, new(T)) // A value that cannot be read must not take the name.
		}
		if err != nil {
			return value, semel.Permanent(about(err))
		}
		probe.At(ctx, probe.Event{Step: probe.BeforeMemo, Identity: id, Name: name})
		bounded, cancel := e.Borrow(ctx)
		defer cancel()
		// If a twin has stored a value meanwhile, that one stands.
		if stored, err = e.Store.PutMemo(bounded, e.Consumer, id, name, stored); err != nil {
			return value, unavailable(err)
		}
		probe.At(ctx, probe.Event{Step: probe.AfterMemo, Identity: id, Name: name})
	}
	if err := json.Unmarshal(stored, &value); err != nil {
		return value, semel.Permanent(about(fmt.Errorf("the stored value does not decode: %w", err)))
	}
	return value, nil
}
