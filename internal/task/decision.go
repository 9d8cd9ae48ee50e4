package task

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Next is where a task goes after a run that did not finish its key.
type Next string

// The ways to go on. Each is the state of the task's row in pending.
const (
	Retry Next = Next(schema.Retrying)
	Wait  Next = Next(schema.Waiting)
	Hold  Next = Next(schema.Held)
	Dead  Next = Next(schema.Dead)
)

// cost is what a run counts as.
type cost int

const (
	// free is a run that ended as the task meant it to.
	free cost = iota
	// attempt is a run that failed through the task's fault.
	attempt
	// stall is a run that was cut short through no fault of the task.
	stall
	// notRun leaves every count as it is.
	notRun
)

// Decision is what becomes of a task that cannot finish now.
type Decision struct {
	Next   Next
	Reason schema.Reason
	Err    error
	// After is the time until a retry is due.
	After time.Duration

	cost cost
	// effect is the record, as it was read, that a held task waits for.
	effect *journal.Effect
	// line is the limit that it waits for, if any.
	line journal.LimitID
	// pausedEffect is the effect whose pause it waits out, if any.
	pausedEffect string
	// aside is set if the task holds no key.
	aside bool
	// waits is what can make the task due before its time.
	waits []pg.ID
}

const (
	// maxStalls is how many runs in a row may fail through no fault of the
	// task. After that, it is taken to be the task's fault after all.
	maxStalls = 20
	// maxUnreached is how many runs may pass by an open effect before a person
	// is asked to settle it.
	maxUnreached = 3
	// unsureWait is how soon a task looks again at a signal whose sender has not
	// committed. If that rolls back, nothing else would wake it.
	unsureWait = 500 * time.Millisecond
)

// evidence is all that a decision goes by.
type evidence struct {
	*failure
	progress Progress
	// long is set if the code ran outside a transaction, and so may have made calls.
	long bool
	// stopped is set after a shutdown or the loss of the lease.
	stopped bool
	// silent is set if the time ran out, and Postgres does not answer.
	silent bool
}

// decide says what follows a run that did not finish its key. Open waits stay with
// a task that is parked for something else too, so it is due at the earliest of them.
func (e *Engine) decide(v evidence) Decision {
	waiting, _ := errors.AsType[*mustWait](v.err)
	d := e.decideBy(v, waiting)
	if waiting != nil && d.Next != Dead {
		d.waits = waiting.Waits
	}
	return d
}

// decideBy is the table of decisions. The first case that applies counts.
// docs/architecture.md draws it.
func (e *Engine) decideBy(v evidence, waiting *mustWait) Decision {
	err, attempts := v.err, v.progress.Attempts+1
	class, asked := semel.Classify(err)
	fatal, isFatal := errors.AsType[*fatalError](err)
	stop, isStop := errors.AsType[*journal.Stop](err)
	interrupted := isStop && stop.Reason == schema.ReasonInterrupted
	unreached := pg.Code(err) == pg.CodeUnsettled || errors.Is(err, journal.ErrUnreached)
	unclassified := Decision{Next: Hold, Reason: schema.ReasonUnclassified, cost: attempt, Err: fmt.Errorf(
		"%w; this may have had an effect outside. Make the call through an effect or a memo, or return semel.Definite if it is safe to repeat", err)}

	onlyWaits := waiting != nil && waiting.other == nil

	switch {
	case onlyWaits && waiting.Unsure:
		return Decision{Next: Retry, Reason: schema.ReasonWaiting, Err: err, After: unsureWait}
	case onlyWaits:
		return Decision{Next: Wait, Reason: schema.ReasonWaiting, Err: err}
	case pg.Code(err) == pg.CodeTxEnded:
		return Decision{Next: Hold, Reason: schema.ReasonTxEnded, Err: ErrTxEnded}
	case errors.Is(err, ErrTxEnded):
		return Decision{Next: Hold, Reason: schema.ReasonTxEnded, Err: err}
	case isStop && !interrupted:
		return stopped(stop, err)
	case isFatal:
		return Decision{Next: Dead, Reason: fatal.reason, Err: err, cost: attempt}
	case unreached && attempts < min(maxUnreached, e.MaxAttempts):
		return Decision{Next: Retry, Reason: schema.ReasonEffectUnknown, Err: journal.ErrUnreached, cost: attempt, After: e.Backoff(attempts)}
	case unreached:
		return Decision{Next: Hold, Reason: schema.ReasonEffectUnknown, Err: journal.ErrUnreached, cost: attempt}
	case class == semel.ClassUnknown && !interrupted:
		return unclassified
	case v.stopped:
		return Decision{Next: Retry, Reason: schema.ReasonInterrupted, Err: err, cost: stall}
	case class == semel.ClassAbandon && !v.progress.Abandoning:
		return Decision{Next: Retry, Reason: schema.ReasonAbandoning, Err: err}
	case class == semel.ClassPermanent || pg.BadText(err):
		return Decision{Next: Dead, Reason: schema.ReasonPermanent, Err: err, cost: attempt}
	case class == semel.ClassSnooze:
		return Decision{Next: Retry, Reason: schema.ReasonSnoozed, Err: err, After: asked}
	case !interrupted && class == semel.Unclassified && v.mayHideACall():
		return unclassified
	case (interrupted || v.blameless()) && v.progress.Stalls < maxStalls:
		return Decision{Next: Retry, Reason: schema.ReasonInterrupted, Err: err, cost: stall,
			After: pace.Nth(100*time.Millisecond, 30*time.Second, v.progress.Stalls+1)}
	case attempts < e.MaxAttempts:
		return Decision{Next: Retry, Reason: failedOrPanicked(err), Err: err, cost: attempt, After: max(asked, e.Backoff(attempts))}
	}
	return Decision{Next: Dead, Reason: failedOrPanicked(err), Err: err, cost: attempt}
}

// mayHideACall reports whether a long handler met a timeout or a lost connection
// that came from neither the ledger nor Postgres.
func (v evidence) mayHideACall() bool {
	return v.long && v.stage == running && !v.lost && !v.outage() && leavesDoubt(v.err)
}

// blameless reports whether the run failed through no fault of the task.
func (v evidence) blameless() bool {
	switch {
	case v.stage == claiming, v.outage(), v.silent:
		return true
	case pg.Collision(v.err), pg.Code(v.err) == pg.CodeLeaseLost:
		return true
	}
	// A short run that is cut off has had its second chance already.
	return v.long && v.cutOff() && v.progress.Stalls == 0
}

// stopped is the decision that the ledger has made.
func stopped(stop *journal.Stop, err error) Decision {
	d := Decision{Next: Next(stop.State), Reason: stop.Reason, Err: err, After: stop.Wait, effect: stop.Effect, line: stop.Line, pausedEffect: stop.PausedEffect}
	if stop.Spend {
		d.cost = attempt
	}
	return d
}

func failedOrPanicked(err error) schema.Reason {
	if _, ok := errors.AsType[*Panic](err); ok {
		return schema.ReasonPanic
	}
	return schema.ReasonFailed
}

// evidence gathers what decide needs. ctx is the one that the run had.
func (e *Engine) evidence(ctx context.Context, t *task, f *failure) evidence {
	v := evidence{failure: f, progress: t.progress, long: t.runsLong(), stopped: ctx.Err() != nil}
	if f.timedOut() && !t.Request {
		// A handler cannot tell a slow statement from a server that has gone silent.
		asking, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		v.silent = e.DB.Ping(asking) != nil
	}
	return v
}

// Backoff is the wait after the given attempt has failed.
func (e *Engine) Backoff(attempt int) time.Duration {
	return pace.Nth(e.MinBackoff, e.MaxBackoff, attempt)
}

// Fatal marks an error of Semel's own, inside a handler, that no retry can mend.
func Fatal(reason schema.Reason, err error) error { return &fatalError{err, reason} }

type fatalError struct {
	error
	reason schema.Reason
}

func (f *fatalError) Unwrap() error { return f.error }
func (*fatalError) HaltsRun()       {}
