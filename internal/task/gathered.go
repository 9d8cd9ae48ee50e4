package task

import (
	"context"

	"github.com/semel/semel/internal/pg"
)

// transactGathered is transact for a long task's step that runs none of the user's code. It
// shares a transaction with the tasks, in any scope, that take the same step at the same moment.
// If that fails, each takes the step again alone, and so meets only its own failure.
func (e *Engine) transactGathered(ctx context.Context, gatherer *pg.Gatherer[*task], t *task, act func(*transaction, context.Context) *failure) *failure {
	// A request's caller has a deadline of its own, and an ending may call a hook.
	mayShare := t.handler.Long != nil && !t.Request && (t.ran == nil || e.OnEnd == nil)
	if !mayShare {
		return e.transact(ctx, []*task{t}, act)
	}
	bytes := t.Message.Size()
	if t.ran != nil {
		bytes = t.ran.size
	}
	var f *failure // Only the task that sends the transaction has it.
	shared, err := gatherer.Do(pg.GatheredWrite[*task]{Item: t, Row: t.id, Bytes: bytes}, func(tasks []*task) error {
		if f = e.transact(ctx, tasks, act); f != nil {
			return f.err
		}
		return nil
	})
	if err != nil && shared {
		return e.transact(ctx, []*task{t}, act)
	}
	return f
}
