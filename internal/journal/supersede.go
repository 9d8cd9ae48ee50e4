package journal

import (
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
)

// A call that has definitely failed may be tried again with other input, as when a model
// rewords a mail. The provider may remember the first input under the reference, so that
// record is rejected for good, and the label leads on to another. These are its errors.
const (
	// Superseded is that of a record whose label has moved on.
	Superseded     = "it did nothing, and was tried again with other input"
	supersededOwed = Superseded + ", and its Cleanup has yet to run"
)

func isSuperseded(r *Effect) bool {
	return r.State == EffectRejected && (r.Error == Superseded || r.Error == supersededOwed)
}

// successorID is the id of the record that comes after a superseded one.
func successorID(id pg.ID) pg.ID { return pg.HashID("semel/successor/v1", id.String()).AsUUID() }

// supersede closes the record first, or Cleanup could remove the work of a task that shares it.
func (c *call) supersede(ctx context.Context, r *Effect) error {
	if err := c.refusal(ctx); err != nil {
		return err
	}
	if err := c.doubtAfterLoss(ctx); err != nil {
		return err
	}
	if err := c.failureOfAnother(ctx, r); err != nil {
		return err
	}
	if c.Cleanup != nil && r.Attempt > 0 {
		return c.change(ctx, r, EffectRejected, nil, supersededOwed)
	}
	return c.change(ctx, r, EffectRejected, nil, Superseded)
}

// moveOn makes the call that of the record after r.
func (c *call) moveOn(ctx context.Context, r *Effect) error {
	switch {
	case c.settleOnly:
		return errNothingDone
	case r.Error == supersededOwed && c.Cleanup != nil:
		if err := c.within(ctx, func(ctx context.Context) error { return c.Cleanup(ctx, r) }); err != nil {
			return semel.RetryAfter(c.waitAfterCleanup(err), c.errorf("Cleanup: %w", err))
		}
		return c.change(ctx, r, EffectRejected, nil, Superseded)
	}
	c.want.ID, c.formerIDs, c.lossConsidered = successorID(r.ID), nil, false
	c.run.approach(c.want.ID, nil)
	return errChanged
}
