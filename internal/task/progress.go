package task

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/progress"
)

// newProgress returns nil for a run that nobody can follow, or that is not the handler's.
func (e *Engine) newProgress(t *task) *progress.Writer {
	if t.Request || t.mustEnd() {
		return nil
	}
	lease := t.lease
	return e.progress.NewWriter(progress.Task{
		Identity: t.Identity, Lease: lease.Lease, New: t.unrecorded,
		LoseLease: func() { lease.lose(journal.ErrLeaseLost) },
		Stopped:   func() bool { return lease.ctx.Err() != nil },
	})
}

// closeProgress stores the run's last events, before its ending or its wait commits. If it
// cannot, neither does, and the task runs again. err is that of its handler.
func (r *Run) closeProgress(ctx context.Context, err error) error {
	if r.effects.Caller.Progress == nil || r.transaction != nil {
		return nil
	}
	whole := r.effects.Blockage() == nil && (err == nil || r.Waits.Parking() != nil)
	if err := r.effects.Caller.Progress.Close(ctx, whole); err != nil && whole {
		return r.effects.Interrupt(fmt.Errorf("semel: key %q: %w", r.Identity.Key, err))
	}
	return nil
}
