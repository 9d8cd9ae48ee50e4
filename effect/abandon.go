package effect

import (
	"context"
	"errors"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
)

// Declared is an [Effect] of any input and output.
type Declared interface {
	erase() (journal.Spec, error)
}

func (e Effect[In, Out]) erase() (journal.Spec, error) {
	b := &binding[In, Out]{Effect: e}
	return b.spec(), e.check()
}

// unlisted refuses a call that a worker could not undo, since it would not find the Undo.
func (e Effect[In, Out]) unlisted(run *journal.Run) error {
	listed, inWorker := run.Effects.([]Declared)
	undoes := func(d Declared) bool {
		spec, err := d.erase()
		return err == nil && spec.Undo != nil && (spec.Name == e.Name || slices.Contains(spec.FormerNames, e.Name))
	}
	if e.Undo == nil || !inWorker || slices.ContainsFunc(listed, undoes) {
		return nil
	}
	return errors.New("it has an Undo, which the worker would not find; add the effect to Config.Effects, and redrive the task")
}

// Abandon reverses what this consumer has done for the key of ctx. It settles
// the unknown outcomes first, and then calls Undo for the effects that are done,
// newest first. Afterwards none of those calls is ever made again. The calls that
// have no Undo stand, and are logged.
//
// It is for a program with no worker: call it again until it returns nil. A
// handler returns [semel.Abandon] instead, and its worker does this.
func Abandon(ctx context.Context, effects ...Declared) error {
	run, err := journal.Enter(ctx)
	if err != nil {
		return err
	}
	specs := make([]journal.Spec, len(effects))
	for i, effect := range effects {
		specs[i], err = effect.erase()
		if err != nil {
			return semel.Permanent(err)
		}
	}
	return run.Abandon(ctx, specs)
}
