package task

import (
	"context"

	"github.com/semel/semel/internal/pg"
)

// errand is a long task's step that runs none of the user's code, and so can share
// a transaction with the same step of other tasks, in any scope.
type errand struct {
	*task
	// Afterwards one of these is set.
	seat   *seat
	failed *failure
}

// inCompany is alone for a step that may share its transaction. If a shared one
// fails, each task takes the step again alone, and so meets only its own failure.
func (e *Engine) inCompany(ctx context.Context, line *pg.Gatherer[*errand], t *task, act func(*session, context.Context) *failure) (Result, *failure) {
	if !e.keepsCompany(t) {
		return e.alone(ctx, t, act)
	}
	mine, bytes := &errand{task: t}, t.Message.Size()
	if t.ran != nil {
		bytes = t.ran.size
	}
	shared, _ := line.Do(pg.GatheredWrite[*errand]{Item: mine, Row: t.id, Bytes: bytes}, func(errands []*errand) error {
		e.runErrands(ctx, errands, act)
		return nil
	})
	switch {
	case mine.seat != nil:
		return e.withValue(ctx, mine.seat), nil
	case shared:
		return e.alone(ctx, t, act)
	}
	return Result{}, mine.failed
}

// keepsCompany is false for a request, whose caller has a deadline of its own, and
// for an ending that calls a hook.
func (e *Engine) keepsCompany(t *task) bool {
	return t.handler.Long != nil && !t.Request && (t.ran == nil || e.OnEnd == nil)
}

func (e *Engine) runErrands(ctx context.Context, errands []*errand, act func(*session, context.Context) *failure) {
	tasks := make([]*task, len(errands))
	for i, errand := range errands {
		tasks[i] = errand.task
	}
	seats, f := e.transact(ctx, tasks, act)
	for i, errand := range errands {
		errand.failed = f
		if f == nil {
			errand.seat = seats[i]
		}
	}
}
