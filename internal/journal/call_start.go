package journal

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// start makes a call that no earlier one can have taken effect before.
func (c *call) start(ctx context.Context, r *Effect, breaker Breaker, open []*Effect) ([]byte, error) {
	switch {
	case c.settleOnly:
		return nil, errNothingDone
	case c.sent:
		_, wait := semel.Classify(c.failed)
		return nil, semel.RetryAfter(wait, c.errorf("it did nothing: %w%s", c.failed, c.advice))
	case r.Attempt > 0 && c.run.Caller.Exhausted:
		return nil, semel.Definite(c.errorf("it did nothing, and the task has no attempt left: %s", r.Error))
	case c.isUnwinding():
		if err := c.doubtAfterLoss(ctx); err != nil {
			return nil, err
		}
		return c.send(ctx, sending{record: r, breaker: breaker})
	}
	// A model that asks again under a new label must not get past an earlier call.
	if i := slices.IndexFunc(open, c.standsInTheWay); i >= 0 {
		if err := c.letOthersReach(ctx, open[i]); err != nil {
			return nil, err
		}
		return nil, c.refuseFor(ctx, open[i])
	}
	if err := c.refusal(ctx); err != nil {
		return nil, err
	}
	if err := c.doubtAfterLoss(ctx); err != nil {
		return nil, err
	}
	if err := c.failureOfAnother(ctx, r); err != nil {
		return nil, err
	}
	if r.State == "" && c.Unfit != nil {
		return nil, semel.Permanent(c.errorf("not called: %w", c.Unfit))
	}
	passedBy := c.run.guard(ctx, c.title())
	if r.State == "" && (passedBy == nil || errors.Is(passedBy, ErrPassedBy)) {
		// A person can approve or reject a repeat, which is less to ask than a redrive.
		if earlier := c.repeatsUnreachedCall(ctx, passedBy == nil); earlier != nil {
			return nil, c.holdAsRepeat(ctx, r, earlier)
		}
	}
	if passedBy != nil {
		return nil, passedBy
	}
	if err := c.refusalSince(ctx); err != nil {
		return nil, err
	}
	return c.send(ctx, sending{record: r, breaker: breaker})
}

// letOthersReach gives the run's other goroutines one chance to settle an open call of an earlier
// run. A refusal would cancel them, as in an errgroup. It returns errChanged if one has come to it.
func (c *call) letOthersReach(ctx context.Context, open *Effect) error {
	if c.hasWaited || !c.run.owed.wasOwed(open.ID) {
		return nil
	}
	c.hasWaited = true
	if err := c.run.guard(ctx, c.title()); err != nil {
		if ctx.Err() != nil {
			return err
		}
		return nil
	}
	end, err := c.run.begin(ctx, open.ID, 0)
	if err != nil {
		return err
	}
	end()
	return errChanged
}

func (c *call) refusal(ctx context.Context) error {
	if err := c.run.refusal(ctx, c.want.ID, c.want.Scope, c.want.Key); err != nil {
		return c.errorf("not called: %w", err)
	}
	return nil
}

// refuseFor turns the call away for the sake of an open one. If that is another
// task's, settling it would not wake this task, which therefore keeps asking.
func (c *call) refuseFor(ctx context.Context, open *Effect) error {
	ofAnotherTask, err := c.isOfAnotherTask(ctx, open)
	if err != nil {
		return c.interrupted("read the ledger", err)
	}
	c.behind = open.ID
	why := ErrUnknown
	if open.State == EffectHeld {
		why = ErrHeld
	}
	if ofAnotherTask {
		age := max(open.SinceFirstSent, open.SinceDeadline) // A held call was never sent.
		return &Stop{
			State: schema.Retrying, Reason: schema.ReasonEffectUnknown, Wait: min(max(age/4, time.Second), time.Minute),
			Err: semel.Unknown(c.errorf("refused, because of another task's effect %s (%s): %w", open.Name, open.Label, why)),
		}
	}
	return c.errorf("refused, because of effect %s (%s): %w: %w", open.Name, open.Label, why, ErrUnreached)
}

// isOfAnotherTask is false if that is not known, as of a call that was stored under schema version 1.
func (c *call) isOfAnotherTask(ctx context.Context, r *Effect) (bool, error) {
	if c.foreignTask().IsZero() {
		return false, nil
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	return calledByAnother(ctx, c.run.DB, r, c.foreignTask())
}

// standsInTheWay is false for a call that this run is making right now, and for
// this very record, which a twin may have written since it was read.
func (c *call) standsInTheWay(open *Effect) bool {
	isRunningHere := inFlight(open) && c.run.owns(open.Token)
	return open.ID != c.want.ID && !isRunningHere
}
