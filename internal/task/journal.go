package task

import (
	"context"
	"slices"

	"github.com/semel/semel/internal/schema"
)

// ReadJournal prepares CheckReached. It needs a connection, and so comes before the
// task's transaction takes one.
func (r *Run) ReadJournal(ctx context.Context) error { return r.effects.Load(ctx) }

// CheckReached is for a long handler that has returned no error. It holds the task
// if the run has passed by what an earlier one did, unless it is parked anyway.
func (r *Run) CheckReached(ctx context.Context) error {
	if r.blockage() != nil {
		return nil
	}
	if err := r.ReadJournal(ctx); err != nil {
		return err
	}
	return r.effects.CheckReached()
}

// conclude decides which of a failed run's failures are tried again. It returns the run's error.
func (r *Run) conclude(ctx context.Context, err error) error {
	if r.Request {
		r.effects.ConcludeRequest(ctx)
		return err
	}
	return r.effects.Conclude(ctx, err)
}

func (t *task) requestFingerprint() []byte {
	if t.Request {
		return t.Fingerprint
	}
	return nil
}

// hasFailed reports whether the last run ended with an error of the handler's own.
func (p Progress) hasFailed() bool {
	own := []schema.Reason{schema.ReasonFailed, schema.ReasonPanic, schema.ReasonPermanent, schema.ReasonUnclassified, schema.ReasonBadMessage}
	return slices.Contains(own, p.Reason)
}
