package journal

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// lookupFor is how long a provider may go on not knowing before a person is asked.
const lookupFor = 24 * time.Hour

// foundNothing begins the error of a record that a lookup has settled as absent.
const foundNothing = "a lookup found nothing"

// resolve tries to settle an unknown outcome without calling again. It returns
// errChanged if it has, and otherwise how the task is to wait.
func (c *call) resolve(ctx context.Context, r *Effect) error {
	if r.State == EffectCalling && !inFlight(r) {
		return c.change(ctx, r, EffectUnknown, nil, "the caller did not report back")
	}
	if !inFlight(r) {
		if err := c.noteDeclared(ctx, r.ID); err != nil {
			return c.interrupted("write the ledger", err)
		}
	}
	// The record was read before any lookup, so this errs on the safe side.
	untilSettled := c.Settle - r.SinceDeadline
	saidAbsent := r.saidAbsent() && c.Call != nil // Without its declaration, the Settle is not known.
	cause := cmp.Or(r.Error, "the call has not reported back")
	// Ask again after a quarter of the time that has passed.
	wait := min(max(r.SinceFirstSent/4, 200*time.Millisecond), 5*time.Minute)
	if c.Lookup != nil {
		var output []byte
		var status Status
		err := c.within(ctx, func(ctx context.Context) (err error) {
			output, status, err = c.Lookup(ctx, r)
			return err
		})
		switch {
		case err != nil:
			cause += "; the lookup failed: " + err.Error()
		case status == Done:
			return c.change(ctx, r, EffectDone, output, "")
		case untilSettled > 0:
			wait = min(max(wait, time.Second), untilSettled+10*time.Millisecond)
		case status == Absent:
			return c.change(ctx, r, EffectFailed, nil, foundNothing+" after: "+cause)
		case status == Partial && c.Cleanup != nil:
			return c.change(ctx, r, EffectFailed, nil, "a lookup found it partly done")
		case status == Partial:
			return c.hold(r, schema.ReasonEffectPartial, "it is partly done and has no Cleanup")
		}
	}
	switch {
	case inFlight(r):
		wait = min(wait, 10*time.Millisecond-r.SinceDeadline)
	case saidAbsent && untilSettled <= 0:
		return c.change(ctx, r, EffectFailed, nil, strings.TrimPrefix(r.Error, schema.SaidAbsent))
	case saidAbsent && c.Lookup == nil:
		wait = untilSettled + 10*time.Millisecond
	case saidAbsent:
		wait = min(max(wait, time.Second), untilSettled+10*time.Millisecond)
	case c.mayResend(r, 0):
		_, asked := semel.Classify(c.failed)
		wait = max(asked, c.run.Backoff(r.Attempt))
	case c.Assumed != nil && (c.Lookup == nil || r.SinceDeadline > lookupFor):
		return c.change(ctx, r, EffectDone, c.Assumed, "")
	case c.Lookup == nil, r.SinceDeadline > lookupFor:
		return c.hold(r, schema.ReasonEffectUnknown, cause)
	}
	return &Stop{
		State: schema.Retrying, Reason: schema.ReasonEffectUnknown, Wait: wait, Spend: c.sent,
		Err: semel.Unknown(c.errorf("%w: %s", ErrUnknown, cause)),
	}
}

func (c *call) hold(r *Effect, reason schema.Reason, cause string) error {
	return &Stop{State: schema.Held, Reason: reason, Spend: c.sent, Effect: r, Err: semel.Unknown(
		c.errorf("%w: %s; ask the provider about reference %s, then resolve it as done or absent", ErrUnknown, cause, r.ID))}
}
