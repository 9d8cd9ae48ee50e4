package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// recordFor is how long a call's answer is kept in memory while Postgres is away.
const recordFor = 5 * time.Minute

// sending is a decision to call.
type sending struct {
	record  *Effect
	breaker Breaker
	// resend is set if an earlier call may have taken effect. The record was read
	// no sooner than readAt.
	resend bool
	readAt time.Time
}

// send commits the intent, makes the call and records how it ended. However long
// this process freezes, it makes no call after the deadline that the ledger shows.
func (c *call) send(ctx context.Context, s sending) ([]byte, error) {
	if ctx.Err() != nil {
		return nil, c.cancelled(ctx)
	}
	if s.breaker.Left > 0 {
		return nil, c.passBreaker(ctx, s.breaker) // It takes no turn from its limit.
	}
	turn, err := c.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	var answer error // The provider's own.
	defer func() { turn.end(ctx, answer) }()
	if err := c.stopAfterLoss(); err != nil {
		return nil, err
	}
	if err := c.passBreaker(ctx, s.breaker); err != nil {
		return nil, err
	}
	c.probe(ctx, probe.BeforeIntent)
	deadline, err := c.intend(ctx, s, turn)
	if err != nil {
		return nil, err
	}
	c.sent = true
	calling, frame := c.enter(turn.within(ctx))
	calling, cancel := context.WithDeadline(calling, deadline)
	defer cancel()
	c.probe(ctx, probe.BeforeCall)

	calling, span := c.run.Telemetry.StartEffect(calling, s.record.Name, s.record.Label, s.record.ID, s.record.Attempt+1)
	calling, written := c.run.Caller.Progress.Begin(calling, s.record.ID)
	output, called, err := c.attempt(calling, s)
	frame.failed.Store(err != nil)
	state := stateAfter(err)
	var health Health
	if called {
		answer = err
		health = Health{Name: c.Name, State: state, Trial: s.breaker.Paused, PauseAfter: c.PauseAfter}
		c.run.Telemetry.CountEffect(ctx, c.Name, string(state))
	}
	telemetry.End(span, string(state), err)
	c.failed, c.advice = err, s.advice(err)
	keepCallsProgress(ctx, written, err)
	c.probe(ctx, probe.AfterCall)

	change := s.outcome(output, err)
	change.Health = health
	firstAndOnTime := !s.resend && !overdue(calling)
	if err == nil && firstAndOnTime && !c.isUnwinding() && c.run.mayGoOnUnwaited(ctx, c.want.Scope, c.want.Key, c.want.Hop) {
		if err := c.sendUnwaited(ctx, change); err != nil {
			return nil, err
		}
		c.probe(ctx, probe.AfterOutcome)
		return output, nil
	}
	changed, recordErr := c.recordOutcome(ctx, change, firstAndOnTime)
	if recordErr != nil {
		return nil, c.interrupted("record the outcome", recordErr)
	}
	c.probe(ctx, probe.AfterOutcome)
	switch {
	case !changed || change.To == EffectUnknown:
		return nil, errChanged
	case change.To == EffectFailed:
		_, wait := semel.Classify(err)
		return nil, semel.RetryAfter(wait, c.errorf("%w", err))
	case change.To == EffectRejected:
		return nil, semel.Permanent(c.errorf("%w: %w", ErrRejected, err))
	}
	return output, nil
}

// takeTurn heeds pauses, and waits for the effect's limit. What has come to stand in a new call's way
// meanwhile still stops it.
func (c *call) takeTurn(ctx context.Context) (*turn, error) {
	turn, stop := c.run.mayCall(ctx, c.Name, c.Limit)
	switch {
	case stop != nil && c.inDoubt():
		stop.Err = semel.Unknown(c.errorf("%w, and not sent again: %w", ErrUnknown, stop.Err))
		return nil, stop
	case stop != nil:
		stop.Err = c.errorf("not called: %w", stop.Err)
		return nil, stop
	case turn == nil || c.inDoubt():
		return turn, nil
	}
	if err := c.refusalSince(ctx); err != nil {
		turn.end(ctx, nil)
		return nil, err
	}
	return turn, nil
}

// refusalSince is asked after a new call has waited, for its limit or for other branches.
func (c *call) refusalSince(ctx context.Context) error {
	other := c.run.blockFor(unsettled, cmp.Or(c.at.step, c.want.ID), c.want.Scope, c.want.Key)
	c.behind = other.step
	if err := cmp.Or(other.err, c.run.callersRefusal(ctx)); err != nil {
		return c.errorf("not called: %w", err)
	}
	return nil
}

func (c *call) cancelled(ctx context.Context) error {
	if c.inDoubt() {
		return c.interrupted("not sent again", context.Cause(ctx))
	}
	return cutShort(ctx, semel.Definite(c.errorf("not called: %w", context.Cause(ctx))))
}

// stateAfter is what a call's error says about that call.
func stateAfter(err error) EffectState {
	class, _ := semel.Classify(err)
	switch {
	case err == nil:
		return EffectDone
	case class == semel.ClassDefinite:
		return EffectFailed
	case class == semel.ClassPermanent:
		return EffectRejected
	}
	return EffectUnknown
}

// outcome is the change that a call's answer makes to its record.
func (s sending) outcome(output []byte, err error) Change {
	change := Change{
		ID: s.record.ID, Attempt: s.record.Attempt + 1, To: stateAfter(err),
		From: []string{string(EffectCalling), string(EffectUnknown)},
	}
	if err == nil {
		// A success counts even if a lookup or a person has said absent meanwhile.
		change.Output, change.From = output, append(change.From, string(EffectFailed))
		return change
	}
	change.Error = err.Error() + s.advice(err)
	if s.resend {
		change.To = EffectUnknown // This answer says nothing about the earlier call.
	}
	return change
}

// advice explains two ways in which an outcome is unknown for no good reason.
func (s sending) advice(err error) string {
	class, _ := semel.Classify(err)
	wasUnknownBefore := s.resend || strings.HasPrefix(s.record.Error, foundNothing)
	switch {
	case class == semel.ClassSnooze:
		return " (a snooze does not say that nothing was done; to put a call off, return semel.RetryAfter or give the effect a Limit)"
	case stateAfter(err) == EffectUnknown && wasUnknownBefore:
		return fmt.Sprintf(" (send %d with this reference, and again no clear answer: the provider may be replaying a failure that it stored "+
			"under the reference. If it confirms that nothing was done, discard the task and submit it under a new key)", s.record.Attempt+1)
	}
	return ""
}

// attempt runs Cleanup and Call. Cleanup comes after the intent so that only
// the record's holder runs it, and not before a resend, which it could wipe out.
func (c *call) attempt(ctx context.Context, s sending) (output []byte, called bool, err error) {
	isRetry := s.record.Attempt > 0 && !s.resend
	if c.Cleanup != nil && isRetry && ctx.Err() == nil {
		if err := c.run.Contain(func() error { return c.Cleanup(ctx, s.record) }); err != nil {
			return nil, false, semel.RetryAfter(c.waitAfterCleanup(err), fmt.Errorf("Cleanup: %w", err)) //nolint:staticcheck // It is the field's name.
		}
	}
	if overdue(ctx) {
		return nil, false, semel.Definite(errors.New("the timeout passed before the call was made"))
	}
	if err := probe.Failure(ctx, c.event(ctx)); err != nil {
		return nil, false, err
	}
	err = c.run.Contain(func() (err error) {
		output, err = c.Call(ctx, s.record)
		return err
	})
	return output, true, err
}

// waitAfterCleanup allows for a failed Cleanup that may still land, and must not do so on top of the next call.
func (c *call) waitAfterCleanup(err error) time.Duration {
	if class, asked := semel.Classify(err); class == semel.ClassDefinite {
		return asked
	}
	return c.Settle
}

// overdue reads the clocks, since a timer may not have fired yet in a process
// that was frozen, and the monotonic clock stands still while a machine sleeps.
func overdue(ctx context.Context) bool {
	deadline, _ := ctx.Deadline()
	return time.Until(deadline) <= 0 || time.Until(deadline.Round(0)) <= 0
}

// passBreaker lets one trial call through when a pause has run out.
func (c *call) passBreaker(ctx context.Context, breaker Breaker) error {
	if !breaker.Paused {
		return nil
	}
	if breaker.Left <= 0 {
		ctx, cancel := c.run.Borrow(ctx)
		defer cancel()
		won, err := startTrial(ctx, c.run.DB, c.Name, c.Timeout)
		if err != nil {
			return c.interrupted("end a pause", err)
		}
		if won {
			return nil
		}
	}
	wait := min(max(breaker.Left, 0), breaker.Length) + rand.N(breaker.Length/2+1)
	err := semel.RetryAfter(wait, c.errorf("%w", ErrPaused))
	if c.inDoubt() {
		err = semel.Unknown(c.errorf("%w, and not sent again: %w", ErrUnknown, ErrPaused))
	}
	return &Stop{State: schema.Retrying, Reason: schema.ReasonEffectPaused, Wait: wait, Err: err}
}

// recordOutcome writes a call's answer. No task can be held for a first call that
// is on time and that nobody has marked unknown, so that common case is tried
// first, without the cost of a wake-up.
func (c *call) recordOutcome(ctx context.Context, change Change, firstAndOnTime bool) (changed bool, err error) {
	if firstAndOnTime {
		undisturbed := change
		undisturbed.From = []string{string(EffectCalling)}
		changed, err = c.record(ctx, undisturbed)
		if changed || err != nil {
			return changed, err
		}
		change.Health = Health{} // It has been counted.
	}
	change.Wake = change.To != EffectUnknown
	return c.record(ctx, change)
}

// record writes what only this process knows, so it outlasts an outage, and the
// loss of the lease that comes with one. It gives up soon on a shutdown.
func (c *call) record(ctx context.Context, change Change) (changed bool, err error) {
	pause, start := pace.NewBackoff(20*time.Millisecond, 2*time.Second), time.Now()
	for try := 0; ; try++ {
		changed, err = c.run.putChange(ctx, change)
		switch {
		case err == nil, pg.Misconfigured(err), try >= 2 && c.isShuttingDown(ctx), time.Since(start) > recordFor:
			return changed, err
		}
		pause.Wait(context.Background())
	}
}

func (c *call) isShuttingDown(ctx context.Context) bool {
	cancelled := ctx.Err() != nil && !errors.Is(context.Cause(ctx), ErrLeaseLost)
	return cancelled || c.run.stopping()
}

func (c *call) probe(ctx context.Context, step probe.Step) {
	event := c.event(ctx)
	event.Step = step
	probe.At(ctx, event)
}

func (c *call) event(ctx context.Context) probe.Event {
	return probe.Event{Identity: semel.FromContext(ctx), Name: c.Name, Label: c.want.Label}
}
