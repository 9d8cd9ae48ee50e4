package effect

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/telemetry"
)

// recordFor is how long a call's answer is kept in memory while Postgres is away.
const recordFor = 5 * time.Minute

// send commits the intent, makes the call and records how it ended. The call's
// deadline counts from start, which is before the intent: however long this
// process freezes, it makes no call after the deadline that the ledger shows.
func (c *call) send(ctx context.Context, r *store.Effect, pause store.Pause, start time.Time) ([]byte, error) {
	resend := c.inDoubt()
	if ctx.Err() != nil {
		if resend {
			return nil, c.interrupted("not sent again", context.Cause(ctx))
		}
		return nil, semel.Definite(c.errorf("not called: %w", context.Cause(ctx)))
	}
	if err := c.passPause(ctx, pause); err != nil {
		return nil, err
	}
	calling, cancel := context.WithDeadline(context.WithoutCancel(ctx), start.Add(c.timeout))
	defer cancel()
	c.probe(ctx, probe.BeforeIntent)
	if err := c.intend(ctx, r, resend); err != nil {
		return nil, err
	}
	c.sent = true
	c.probe(ctx, probe.BeforeCall)

	calling, span := c.run.Telemetry.StartEffect(calling, r)
	output, called, err := c.attempt(calling, r, resend)
	change := store.Change{ID: r.ID, Attempt: r.Attempt + 1, From: []string{string(store.EffectCalling), string(store.EffectUnknown)}}
	class, wait := semel.Classify(err)
	switch {
	case err == nil:
		// A success counts even if a lookup or a person has said absent meanwhile.
		change.To, change.Output, change.From = store.EffectDone, output, append(change.From, string(store.EffectFailed))
	case class == semel.ClassDefinite:
		change.To = store.EffectFailed
	case class == semel.ClassPermanent:
		change.To = store.EffectRejected
	default:
		change.To = store.EffectUnknown
	}
	var health store.Health
	if called {
		health = store.Health{Name: c.name, State: change.To, Trial: pause.Paused, PauseAfter: c.pauseAfter}
		c.run.Telemetry.CountEffect(ctx, c.name, change.To)
	}
	telemetry.End(span, string(change.To), err)
	if c.failed = err; err != nil {
		if change.Error = err.Error(); resend {
			change.To = store.EffectUnknown // This answer says nothing about the earlier call.
		}
	}
	c.probe(ctx, probe.AfterCall)

	changed, recordErr := c.record(ctx, change, health)
	if recordErr != nil {
		return nil, c.interrupted("record the outcome", recordErr)
	}
	if changed && change.To != store.EffectUnknown && (resend || overdue(calling)) {
		c.wake(ctx)
	}
	c.probe(ctx, probe.AfterOutcome)
	switch {
	case !changed || change.To == store.EffectUnknown:
		return nil, errChanged
	case change.To == store.EffectFailed:
		return nil, semel.RetryAfter(wait, c.errorf("%w", err))
	case change.To == store.EffectRejected:
		return nil, semel.Permanent(c.errorf("%w: %w", ErrRejected, err))
	}
	return output, nil
}

// attempt runs Cleanup and Call. Cleanup comes after the intent so that only
// the record's holder runs it, and not before a resend, which it could wipe out.
func (c *call) attempt(ctx context.Context, r *store.Effect, resend bool) (output []byte, called bool, err error) {
	contain := c.run.Contain
	if c.cleanup != nil && r.Attempt > 0 && !resend && ctx.Err() == nil {
		if err := contain(func() error { return c.cleanup(ctx, r) }); err != nil {
			wait := c.settle // It may still land, and must not do so on top of the next call.
			if class, asked := semel.Classify(err); class == semel.ClassDefinite {
				wait = asked
			}
			return nil, false, semel.RetryAfter(wait, fmt.Errorf("Cleanup: %w", err)) //nolint:staticcheck // It is the field's name.
		}
	}
	if overdue(ctx) {
		return nil, false, semel.Definite(errors.New("the timeout passed before the call was made"))
	}
	err = contain(func() (err error) {
		output, err = c.call(ctx, r)
		return err
	})
	return output, true, err
}

// overdue reads the clocks, since a timer may not have fired yet in a process
// that was frozen, and the monotonic clock stands still while a machine sleeps.
func overdue(ctx context.Context) bool {
	deadline, _ := ctx.Deadline()
	return time.Until(deadline) <= 0 || time.Until(deadline.Round(0)) <= 0
}

// passPause lets one trial call through when a pause has run out.
func (c *call) passPause(ctx context.Context, pause store.Pause) error {
	if !pause.Paused {
		return nil
	}
	if pause.Left <= 0 {
		ctx, cancel := c.run.Borrow(ctx)
		defer cancel()
		if won, err := c.run.Store.StartTrial(ctx, c.name, c.timeout); err != nil {
			return c.interrupted("end a pause", err)
		} else if won {
			return nil
		}
	}
	wait := min(max(pause.Left, 0), pause.Length) + rand.N(pause.Length/2+1)
	err := semel.RetryAfter(wait, c.errorf("%w", ErrPaused))
	if c.inDoubt() {
		err = semel.Unknown(c.errorf("%w, and not sent again: %w", ErrUnknown, ErrPaused))
	}
	return &ledger.Stop{State: store.Retrying, Reason: store.ReasonEffectPaused, Wait: wait, Err: err}
}

// intend returns nil if the record is now this caller's to call.
func (c *call) intend(ctx context.Context, r *store.Effect, resend bool) error {
	e := c.run.Ledger
	r.Consumer, r.Hop, r.Undoable = c.want.Consumer, c.want.Hop, c.want.Undoable
	intent := store.Intent{Record: r, Token: c.run.NewToken(), Timeout: c.timeout, Lease: c.run.Caller.Lease, LeaseLength: e.LeaseLength}
	if err := c.guard(&intent, resend); err != nil {
		return err
	}
	bounded, cancel := e.Borrow(ctx)
	state, err := e.Store.Intend(bounded, intent)
	cancel()
	switch {
	case store.Code(err) == store.CodeLeaseLost:
		return c.interrupted("not called", ledger.ErrLeaseLost)
	case err != nil:
		// The intent may have committed. No call follows it, and the token says so.
		back := store.Change{ID: r.ID, Token: intent.Token, To: store.EffectFailed, Error: "not called: " + err.Error()}
		if resend {
			back.To = store.EffectUnknown
		}
		if !store.NotCommitted(err) {
			_, _ = c.record(ctx, back, store.Health{}) // Failing that, it counts as unknown.
		}
		return c.interrupted("commit the intent", err)
	case state != store.EffectCalling:
		return errChanged
	}
	return nil
}

// record writes what only this process knows, so it outlasts an outage, and the
// loss of the lease that comes with one. It gives up soon on a shutdown.
func (c *call) record(ctx context.Context, change store.Change, health store.Health) (changed bool, err error) {
	pause, start := pace.NewBackoff(20*time.Millisecond, 2*time.Second), time.Now()
	for try := 0; ; try++ {
		bounded, cancel := c.run.Borrow(ctx)
		changed, err = c.run.Store.ChangeEffect(bounded, change, health)
		cancel()
		stopping := ctx.Err() != nil && !errors.Is(context.Cause(ctx), ledger.ErrLeaseLost) || c.run.Stopping()
		if err == nil || store.Misconfigured(err) || stopping && try >= 2 || time.Since(start) > recordFor {
			return changed, err
		}
		pause.Wait(context.Background())
	}
}

func (c *call) probe(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: semel.FromContext(ctx), Name: c.name, Label: c.want.Label})
}
