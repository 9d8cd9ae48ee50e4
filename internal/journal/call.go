package journal

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Request is one use of an effect, under the identity of its context.
type Request struct {
	Spec
	Label string
	Input []byte
	// Unfit, if set, refuses the call unless it has a record, which must be seen through.
	Unfit error
	// Reencode returns a recorded input as today's type would write it.
	Reencode func(recorded []byte) ([]byte, error)
	// Mismatch is the error for a record that has another input.
	Mismatch func(r *Effect) error
	// Read is given the output.
	Read func(output []byte) error
}

// call is one Request: it reads the record and acts on its state, until there is
// an answer. It sends at most once.
type call struct {
	Request
	run *Run
	// want is the record as this caller would first write it.
	want Effect
	// formerIDs is where the record may be under the effect's former names.
	formerIDs []pg.ID
	// settleOnly is for a task that is being abandoned. The call ends, with
	// errNothingDone, where it would be tried afresh.
	settleOnly bool

	at      place
	sent    bool
	failed  error   // how the send ended, if not well
	advice  string  // what to add to that error
	last    *Effect // the record as it was last read
	behind  pg.ID   // the open effect for whose sake this one was refused
	repeats pg.ID   // the unreached call for which this one has just been held
	// unread is set while last is a guess that there is no record, which the intent checks.
	unread bool
	// hasWaited is set once it has waited for an open call in its way.
	hasWaited bool
	// lossConsidered is set once the record allows for commits that Postgres has lost.
	lossConsidered bool
}

var (
	// errChanged says that the record must be read again.
	errChanged     = errors.New("the record has changed")
	errNothingDone = errors.New("nothing was done")
	errLate        = errors.New("a call succeeded after it had been taken for absent")
)

// Do makes the call, unless the ledger knows its outcome. An answer that is not
// final blocks the run.
func (r *Run) Do(ctx context.Context, req Request) error {
	c := r.newCall(ctx, req)
	step := c.want.ID
	end, err := r.begin(ctx, step, min(c.Timeout, math.MaxInt64-recordFor)+recordFor)
	if err != nil {
		return err
	}
	defer end()
	if c.at, err = r.beginTry(ctx, step, c.formerIDs...); err != nil {
		return err
	}
	r.approach(step, c.formerIDs)

	own := block{step: step, scope: c.want.Scope, key: c.want.Key}
	other := r.blockFor(unsettled, step, own.scope, own.key)
	if other.err != nil {
		own.kind, own.behind = refused, other.step
		own.err = fmt.Errorf("semel: effect %s (%s) is refused: %w", c.Name, c.Label, other.err)
		r.setBlock(own)
		return own.err
	}
	err = c.deliver(ctx)
	stop, stopped := err.(*Stop) //nolint:errorlint // Only this call's own decision counts.
	switch {
	case stopped && stop.postpones && !c.inDoubt():
		own.kind, own.err = postponed, stop
	case stopped && !c.repeats.IsZero():
		own.kind, own.behind, own.err, own.heldRecord = refused, c.repeats, stop, c.want.ID
	case !c.behind.IsZero():
		own.kind, own.behind, own.err = refused, c.behind, err
	case stopped:
		own.err = stop
	}
	r.noteReached(step, c.want.ID)
	r.setBlock(own)
	r.liftHolds(ctx)
	switch {
	case own.err != nil:
	case c.didNothing(err):
		return r.noteFailure(ctx, c.at, c.title(), err)
	case c.wasCancelled(err) && r.isOwnCancel(ctx, err):
		return r.noteCancelled(ctx, c.at, c.title(), err)
	}
	return err
}

// didNothing reports whether err is a failure of the call, which a later run might not meet by itself.
func (c *call) didNothing(err error) bool {
	class, _ := semel.Classify(err)
	_, halting := errors.AsType[Halting](err)
	if c.sent {
		return !halting && (class == semel.ClassDefinite || errors.Is(err, ErrRejected))
	}
	return class == semel.ClassDefinite && !Halts(err)
}

// wasCancelled reports whether a cancelled context has kept the call from being made.
func (c *call) wasCancelled(err error) bool {
	_, cancelled := errors.AsType[cancelledStep](err)
	return cancelled && !c.sent && !c.inDoubt()
}

func (c *call) title() string { return fmt.Sprintf("effect %s (%s)", c.Name, c.want.Label) }

// frame is the place of the steps inside the call's functions.
func (c *call) frame() place { return place{step: c.want.ID, within: c.at.within, try: c.at.try} }

func (r *Run) newCall(ctx context.Context, req Request) *call {
	id := semel.FromContext(ctx)
	c := &call{Request: req, run: r}
	c.want = Effect{
		ID: EffectID(req.Name, id.Scope, id.Key, req.Label), Name: req.Name, Scope: id.Scope, Key: id.Key, Label: req.Label,
		Consumer: r.Consumer, Hop: id.Hop, Undoable: req.Undo != nil, Fingerprint: c.fingerprint(req.Input), Input: req.Input,
		Inside: enclosing(ctx),
	}
	c.formerIDs = formerIDs(ctx, req)
	return c
}

// deliver hands the call's output to its caller.
func (c *call) deliver(ctx context.Context) error {
	output, err := c.answer(ctx)
	if err != nil {
		return err
	}
	if c.sent {
		c.run.noteStep(ctx)
	} else {
		c.run.noteReplayed(c.want.ID)
	}
	c.run.noteStanding(ctx, c.want.ID, true)
	if err := c.run.Caller.Progress.Stands(ctx, c.want.ID, nil); err != nil {
		return Interrupted(c.errorf("it is done, but: %w", err))
	}
	err = c.Read(output)
	if err == nil {
		return nil
	}
	err = c.unreadable(ctx, output, fmt.Errorf("%w: %w", ErrUnreadable, err))
	// The call stands, so the handler must not take this for a failure and try another way.
	return &Stop{State: schema.Held, Reason: schema.ReasonMisread, Err: semel.Permanent(err)}
}

// answer returns the output, whatever the run's other effects have come to.
func (c *call) answer(ctx context.Context) (output []byte, err error) {
	for {
		output, err = c.step(ctx)
		if err != errChanged { //nolint:errorlint // It is never wrapped, and a user's error must not match.
			return output, err
		}
	}
}

// step is the table of a record's states.
func (c *call) step(ctx context.Context) ([]byte, error) {
	readAt := time.Now()
	breaker, open, err := c.read(ctx)
	if err != nil {
		return nil, c.interrupted("read the ledger", err)
	}
	if !c.sent {
		if err := c.holdIfAnothers(ctx, c.last); err != nil {
			return nil, err
		}
		if err := c.run.goOn(ctx, c.want.ID); err != nil {
			return nil, err
		}
	}
	r := c.last
	switch {
	case isErased(r):
		return nil, semel.Permanent(c.errorf("%w", semel.ErrErased))
	case isSuperseded(r) && !c.successWasOverruled(r):
		return nil, c.moveOn(ctx, r)
	case !c.hasSameInput(r):
		return nil, c.otherInput(ctx, r)
	case c.successWasOverruled(r):
		// Others have moved on, and their Cleanup may have removed what this call did.
		c.failed = errLate
		return nil, c.change(ctx, r, EffectUnknown, nil, errLate.Error())
	}
	switch r.State {
	case EffectDone:
		return r.Output, nil
	case EffectRejected:
		return nil, c.rejection(r)
	case EffectUndoing, EffectUndone:
		return nil, semel.Permanent(c.errorf("%w", ErrUndone))
	case EffectHeld:
		return nil, c.heldAsLookAlike(ctx, r)
	case EffectCalling, EffectUnknown:
		if err := c.doubtAfterLoss(ctx); err != nil {
			return nil, err
		}
		if c.mayResend(r, time.Since(readAt)) && !c.sent && !inFlight(r) {
			return c.send(ctx, sending{record: r, breaker: breaker, resend: true, readAt: readAt})
		}
		return nil, c.resolve(ctx, r)
	case EffectFailed, "":
		return c.start(ctx, r, breaker, open)
	}
	return nil, c.errorf("its record is in the state %q, which this release does not know", r.State)
}

// read sets c.last, to c.want if there is no record. It returns the effect's
// pause and the task's open effects.
func (c *call) read(ctx context.Context) (Breaker, []*Effect, error) {
	if c.recallRecord() {
		return Breaker{}, nil, nil
	}
	query := EffectQuery{Want: &c.want, FormerIDs: c.formerIDs, ForeignTask: c.foreignTask()}
	if !c.isUnwinding() {
		query.HistoryOf = c.run.historyToRead(ctx)
	}
	bounded, cancel := c.run.Borrow(ctx)
	reading, err := readEffect(bounded, c.run.DB, query)
	cancel()
	if err != nil {
		return Breaker{}, nil, err
	}
	if query.HistoryOf != nil {
		c.run.noteHistory(*query.HistoryOf, reading.History)
	}
	if reading.Record == nil {
		c.last = new(c.want)
	} else {
		// A record under a former name keeps its id, which the provider knows.
		c.last, c.want.ID, c.formerIDs = reading.Record, reading.Record.ID, nil
		c.run.noteDecided(reading.Record)
	}
	return reading.Breaker, reading.Open, nil
}

// foreignTask is the calling task, if the record has another identity than it.
func (c *call) foreignTask() pg.ID { return c.run.foreignTask(c.want.Scope, c.want.Key, c.want.Hop) }

func (c *call) isUnwinding() bool { return c.settleOnly || !c.want.Undoes.IsZero() }

func (c *call) fingerprint(input []byte) []byte {
	fingerprint, _ := canon.Fingerprint(c.Name, input, c.Fields...) // Too deep a value counts byte for byte.
	return fingerprint
}

// hasSameInput also compares under today's name, Fields and type, any of which a
// deploy may have changed since the record was written.
func (c *call) hasSameInput(r *Effect) bool {
	if bytes.Equal(r.Fingerprint, c.want.Fingerprint) || bytes.Equal(c.fingerprint(r.Input), c.want.Fingerprint) {
		return true
	}
	if c.Reencode == nil {
		return false
	}
	input, err := c.Reencode(r.Input)
	return err == nil && bytes.Equal(c.fingerprint(input), c.want.Fingerprint)
}

func (c *call) successWasOverruled(r *Effect) bool {
	saysNothingDone := r.State == EffectFailed || r.State == EffectHeld || r.State == EffectRejected
	return c.sent && c.failed == nil && saysNothingDone
}

// otherInput refuses a caller whose input is not the recorded one, unless that call
// has failed. The refusal is final only once the record is settled: the task must not end,
// or go on to another label, while the recorded call may have taken effect.
func (c *call) otherInput(ctx context.Context, r *Effect) error {
	if c.Mismatch == nil {
		return c.errorf("its record was written anew, with another input")
	}
	mismatch := c.Mismatch(r)
	var err error
	switch {
	case c.inDoubt():
		c.KeyWindow = 0 // This caller did not ask for the recorded call, so it does not resend it.
		err = c.resolve(ctx, r)
	case r.State == EffectHeld:
		err = c.heldAsLookAlike(ctx, r)
	case r.State == EffectFailed:
		return c.supersede(ctx, r)
	default:
		return semel.Permanent(mismatch)
	}
	if stop, ok := errors.AsType[*Stop](err); ok {
		stop.Err = fmt.Errorf("%w; %w", stop.Err, mismatch)
	}
	return err
}

// inDoubt reports whether the record, as last read, may have taken effect unseen.
func (c *call) inDoubt() bool {
	return c.last != nil && (c.last.State == EffectCalling || c.last.State == EffectUnknown)
}

// isErased reports a record whose output would be replayed, or whose input would
// be sent again, if it still had them.
func isErased(r *Effect) bool {
	return schema.IsErased(r.Input) && (r.State == EffectDone || r.State == EffectFailed)
}

func inFlight(r *Effect) bool { return r.State == EffectCalling && r.SinceDeadline < 0 }

// windowLeft is how long after the record was read a resend may end, and at the
// worst still land inside the provider's window.
func (c *call) windowLeft(r *Effect) time.Duration {
	return c.KeyWindow - r.SinceFirstSent - c.Settle
}

// mayResend is for a call that starts late after the record was read.
func (c *call) mayResend(r *Effect, late time.Duration) bool {
	lookupWillDo := c.settleOnly && c.Lookup != nil
	return late+c.Timeout < c.windowLeft(r) && !c.run.Caller.Exhausted && !lookupWillDo
}

func (c *call) errorf(format string, args ...any) error {
	what := "effect"
	if !c.want.Undoes.IsZero() {
		what = "undo of effect"
	}
	return fmt.Errorf("semel: %s %s (%s) of key %q: %w", what, c.Name, c.want.Label, c.want.Key, fmt.Errorf(format, args...))
}

// interrupted is for a failure that is not the task's, such as one of Postgres.
func (c *call) interrupted(doing string, err error) error {
	if c.sent || c.inDoubt() {
		return Interrupted(semel.Unknown(c.errorf("%w: %s: %w", ErrUnknown, doing, err)))
	}
	return Interrupted(semel.Definite(c.errorf("%s: %w", doing, err)))
}

// change is a compare-and-set on the record as it was read.
func (c *call) change(ctx context.Context, r *Effect, to EffectState, output []byte, why string) error {
	change := Change{ID: r.ID, Token: r.Token, To: to, Output: output, Error: why, Wake: c.inDoubt() && to != EffectUnknown}
	if _, err := c.run.putChange(ctx, change); err != nil {
		return c.interrupted("write the ledger", err)
	}
	return errChanged
}

// unreadable notes on a record that is done why its output is of no use, which
// is what lets an operator replace it. If the note fails, the next run writes it.
func (c *call) unreadable(ctx context.Context, output []byte, why error) error {
	if err := c.noteDeclared(ctx, c.want.ID); err != nil {
		why = errors.Join(why, err)
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	if err := faultOutput(ctx, c.run.DB, c.want.ID, output, why.Error()); err != nil {
		why = errors.Join(why, err)
	}
	return c.errorf("it is done, but %w; give it another with `semel resolve %s --done --output JSON`", why, c.want.ID)
}

// within calls the user's code under the effect's timeout.
func (c *call) within(ctx context.Context, fn func(ctx context.Context) error) error {
	ctx, _ = c.enter(ctx)
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	return c.run.Contain(func() error { return fn(ctx) })
}

func isMisread(err error) bool {
	_, renamed := errors.AsType[*canon.RenamedError](err)
	return renamed
}
