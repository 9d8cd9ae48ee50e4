package effect

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/store"
)

// call is one Do: it reads the record and acts on its state, until there is an
// answer. It sends at most once.
type call struct {
	spec
	run *ledger.Run
	// want is the record as this caller would first write it.
	want store.Effect
	// settleOnly is for a task that is being abandoned. The call ends, with
	// errNothingDone, where it would be tried afresh.
	settleOnly bool

	sent   bool
	failed error         // how the send ended, if not well
	last   *store.Effect // the record as it was last read
	behind store.ID      // the open effect for whose sake this one was refused
}

var (
	// errChanged says that the record must be read again.
	errChanged     = errors.New("the record has changed")
	errNothingDone = errors.New("nothing was done")
	errLate        = errors.New("a call succeeded after it had been taken for absent")
	errUnreadable  = errors.New("its output could not be stored or does not decode")
)

// do returns the output. An answer that is not final blocks the run.
func (c *call) do(ctx context.Context) ([]byte, error) {
	if behind, err := c.run.Blocked(&c.want); err != nil {
		err = fmt.Errorf("semel: effect %s (%s) is refused: %w", c.name, c.want.Label, err)
		c.run.Refuse(&c.want, behind, err)
		return nil, err
	}
	output, err := c.answer(ctx)
	if park, ok := err.(*ledger.Stop); ok { //nolint:errorlint // Only this call's own decision counts.
		c.run.Block(&c.want, park)
	} else if c.run.Block(&c.want, nil); !c.behind.IsZero() {
		c.run.Refuse(&c.want, c.behind, err)
	}
	return output, err
}

// answer is do, whatever the run's other effects have come to.
func (c *call) answer(ctx context.Context) (output []byte, err error) {
	for err = errChanged; err == errChanged; { //nolint:errorlint // It is never wrapped, and a user's error must not match.
		output, err = c.step(ctx)
	}
	return output, err
}

func (c *call) step(ctx context.Context) ([]byte, error) {
	readAt := time.Now()
	bounded, cancel := c.run.Borrow(ctx)
	reading, err := c.run.Store.ReadEffect(bounded, &c.want)
	cancel()
	if err != nil {
		return nil, c.interrupted("read the ledger", err)
	}
	r := reading.Record
	if r == nil {
		first := c.want
		r = &first
	}
	if c.last = r; !bytes.Equal(r.Fingerprint, c.want.Fingerprint) {
		return nil, c.otherInput(ctx, r)
	}
	if c.sent && c.failed == nil && (r.State == store.EffectFailed || r.State == store.EffectHeld || r.State == store.EffectRejected) {
		// Others have moved on, and their Cleanup may have removed what this call did.
		c.failed = errLate
		return nil, c.change(ctx, r, store.EffectUnknown, nil, errLate.Error())
	}
	switch r.State {
	case store.EffectDone:
		return r.Output, nil
	case store.EffectRejected:
		return nil, semel.Permanent(c.errorf("%w: %s", ErrRejected, r.Error))
	case store.EffectUndoing, store.EffectUndone:
		return nil, semel.Permanent(c.errorf("%w", ErrUndone))
	case store.EffectHeld:
		return nil, c.heldAsLookAlike(ctx, r)
	case store.EffectCalling, store.EffectUnknown:
		if c.mayResend(r, time.Since(readAt)) && !c.sent && !c.inFlight(r) {
			return c.send(ctx, r, reading.Pause, readAt)
		}
		return nil, c.resolve(ctx, r)
	case store.EffectFailed, "":
		return c.start(ctx, r, reading)
	}
	return nil, c.errorf("its record is in the state %q, which this release does not know", r.State)
}

// otherInput refuses a caller whose input is not the recorded one. That is final
// only once the record is settled: the task must not end, or go on to another
// label, while the recorded call may have taken effect.
func (c *call) otherInput(ctx context.Context, r *store.Effect) error {
	mismatch := &InputError{Effect: c.name, Label: r.Label, Input: r.Input, Output: r.Output}
	var err error
	switch {
	case c.inDoubt():
		c.keyWindow = 0 // This caller did not ask for the recorded call, so it does not resend it.
		err = c.resolve(ctx, r)
	case r.State == store.EffectHeld:
		err = c.heldAsLookAlike(ctx, r)
	default:
		return semel.Permanent(mismatch)
	}
	if park, ok := errors.AsType[*ledger.Stop](err); ok {
		park.Err = fmt.Errorf("%w; %w", park.Err, mismatch)
	}
	return err
}

// start makes a call that no earlier one can have taken effect before.
func (c *call) start(ctx context.Context, r *store.Effect, reading store.Reading) ([]byte, error) {
	switch {
	case c.settleOnly:
		return nil, errNothingDone
	case c.sent:
		_, wait := semel.Classify(c.failed)
		return nil, semel.RetryAfter(wait, c.errorf("it did nothing: %w", c.failed))
	case r.Attempt > 0 && c.run.Caller.Exhausted:
		return nil, semel.Definite(c.errorf("it did nothing, and the task has no attempt left"))
	}
	// A model that asks again under a new label must not get past an earlier call.
	if i := slices.IndexFunc(reading.Open, c.standsInTheWay); i >= 0 && r.Undoes.IsZero() {
		open, why := reading.Open[i], ErrUnknown
		if c.behind = open.ID; open.State == store.EffectHeld {
			why = ErrHeld
		}
		return nil, c.errorf("refused, because of effect %s (%s): %w: %w", open.Name, open.Label, why, ledger.ErrUnreached)
	}
	return c.send(ctx, r, reading.Pause, time.Now())
}

// standsInTheWay is false for a call that this run is making right now, and for
// this very record, which a twin may have written since it was read.
func (c *call) standsInTheWay(open *store.Effect) bool {
	return open.ID != c.want.ID && (!c.inFlight(open) || !c.run.Owns(open.Token))
}

// inDoubt reports whether the record, as last read, may have taken effect unseen.
func (c *call) inDoubt() bool {
	return c.last != nil && (c.last.State == store.EffectCalling || c.last.State == store.EffectUnknown)
}

func (c *call) inFlight(r *store.Effect) bool {
	return r.State == store.EffectCalling && r.SinceDeadline < 0
}

// mayResend reports whether a call that starts late after the record was read
// would, at the worst, still land inside the provider's window.
func (c *call) mayResend(r *store.Effect, late time.Duration) bool {
	return r.SinceFirstSent+late+c.timeout+c.settle < c.keyWindow && !c.run.Caller.Exhausted && (!c.settleOnly || c.lookup == nil)
}

func (c *call) errorf(format string, args ...any) error {
	what := "effect"
	if !c.want.Undoes.IsZero() {
		what = "undo of effect"
	}
	return fmt.Errorf("semel: %s %s (%s) of key %q: %w", what, c.name, c.want.Label, c.want.Key, fmt.Errorf(format, args...))
}

// interrupted is for a failure that is not the task's, such as one of Postgres.
func (c *call) interrupted(doing string, err error) error {
	if c.sent || c.inDoubt() {
		return ledger.Interrupted(semel.Unknown(c.errorf("%w: %s: %w", ErrUnknown, doing, err)))
	}
	return ledger.Interrupted(semel.Definite(c.errorf("%s: %w", doing, err)))
}

// change is a compare-and-set on the record as it was read.
func (c *call) change(ctx context.Context, r *store.Effect, to store.EffectState, output []byte, why string) error {
	bounded, cancel := c.run.Borrow(ctx)
	changed, err := c.run.Store.ChangeEffect(bounded, store.Change{ID: r.ID, Token: r.Token, To: to, Output: output, Error: why}, store.Health{})
	cancel()
	if err != nil {
		return c.interrupted("write the ledger", err)
	}
	if changed && c.inDoubt() && to != store.EffectUnknown {
		c.wake(ctx)
	}
	return errChanged
}

// unreadable notes on a record that is done why its output is of no use, which
// is what lets an operator replace it. If the note fails, the next run writes it.
func (c *call) unreadable(ctx context.Context, output []byte, why error) error {
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	if err := c.run.Store.FaultOutput(ctx, c.want.ID, output, why.Error()); err != nil {
		why = errors.Join(why, err)
	}
	return c.errorf("it is done, but %w; give it another with `semel resolve %s --done --output JSON`", why, c.want.ID)
}

// wake is for when an unknown outcome has been settled with no operator, who
// would then find a held task and nothing to resolve.
func (c *call) wake(ctx context.Context) {
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	if err := c.run.Store.WakeHeld(ctx, c.want.Scope, c.want.Key); err != nil {
		c.run.Logger.Warn("semel: an effect is settled, but a task that is held for it needs a redrive",
			"effect", c.name, "key", c.want.Key, "error", err)
	}
}

// within calls the user's code under the effect's timeout.
func (c *call) within(ctx context.Context, fn func(ctx context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
	defer cancel()
	return c.run.Contain(func() error { return fn(ctx) })
}
