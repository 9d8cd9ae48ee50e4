package task

import (
	"context"
)

// followsAnother reports whether an earlier run of the task may have made calls.
// Taking a lease counts as a crash until the run reports back.
func (r *Run) followsAnother() bool {
	return r.task != nil && (r.task.row != nil || r.task.progress.Crashes > 0)
}

// ReadEarlierCalls prepares CheckReached. It needs a connection, and so comes
// before the task's transaction takes one.
func (r *Run) ReadEarlierCalls(ctx context.Context) error {
	if !r.followsAnother() || r.effects.Usable() != nil {
		return nil
	}
	return r.effects.ReadHistory(ctx)
}

// CheckReached is for a long handler that has returned no error. It reports the
// calls of earlier runs that this one has passed by, unless it is parked anyway.
func (r *Run) CheckReached(ctx context.Context) error {
	if r.blockage() != nil {
		return nil
	}
	if err := r.ReadEarlierCalls(ctx); err != nil {
		return err
	}
	return r.effects.CheckReached(ctx)
}
