package journal

import (
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/progress"
)

// keepProgress stores what a memo's function has written. The memo must not be stored
// without it, since no later run would write it again.
func (m remembering) keepProgress(ctx context.Context, written *progress.Step, value []byte) error {
	err := written.Keep(ctx, value)
	switch class, _ := semel.Classify(err); {
	case err == nil:
		return nil
	case class == semel.ClassPermanent:
		return halt{m.errorf("not stored: %w", err)}
	}
	return m.unavailable(err)
}

// withdrawProgress follows a memo's function that has failed. One that was only stopped, as by a wait, has not.
func (r *Run) withdrawProgress(ctx context.Context, written *progress.Step, failure error) {
	if failure = cutShort(ctx, failure); !Halts(failure) || r.isOwnCancel(ctx, failure) {
		written.Withdraw()
	}
}

// keepCallsProgress also keeps that of a call which has failed, since it may turn out to be done.
func keepCallsProgress(ctx context.Context, written *progress.Step, failure error) {
	_ = written.Keep(ctx, nil) // The outcome must be recorded anyway. The run's next flush tries again.
	if failure != nil {
		written.Withdraw()
	}
}
