package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/redact"
)

// A handler may cancel a step itself, as when it gives up on a slow model or one of two has
// answered. That is a failure like any other once a step follows it under a context that has not
// ended. Until then it is tried again, so that a group which one error has cancelled goes on later.

// cancellation says why the handler cancelled a step.
type cancellation struct {
	// Failure is the id of the failure for which it did so, and Cause the text of any other such error.
	Failure string `json:"failure,omitempty"`
	Cause   string `json:"cause,omitempty"`
}

// isOwnCancel reports whether a step has ended only because the handler has cancelled it.
func (r *Run) isOwnCancel(ctx context.Context, err error) bool {
	if !Halts(err) || haltsUncancelled(err) || !r.goesOn() || haltsUncancelled(context.Cause(ctx)) {
		return false
	}
	return r.Blockage() == nil && (r.waits == nil || r.waits.Refusal(ctx) == nil)
}

// goesOn is false if it may be Semel that has ended the handler's context.
func (r *Run) goesOn() bool {
	return r.isTask() && r.Caller.Ended != nil && !r.Caller.Ended() && r.Usable() == nil
}

// noteCancelled returns the error for the handler of a try that it has cancelled.
func (r *Run) noteCancelled(ctx context.Context, at place, name string, err error) error {
	p, f := &r.replay, r.freshFailure(ctx, at, name, err)
	why, cause := new(cancellation), context.Cause(ctx)
	f.traits.Cancelled, f.branch = why, r.branchOf(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch other, isFailure := errors.AsType[*failure](cause); {
	case isFailure:
		why.Failure = other.record.ID.String()
	case cause != nil && cause != context.Canceled: //nolint:errorlint // That one names no cause.
		why.Cause = redact.Text(cause.Error())
	case cause != nil && p.latest != nil && !p.latest.branch.isBeside(f.branch):
		why.Failure = p.latest.record.ID.String()
	}
	p.countTry(at)
	p.cancelled = append(p.cancelled, f)
	return f
}

// meetCancelled makes failures of the cancelled tries that a step of this branch goes on from.
func (p *replay) meetCancelled(from *branch) {
	p.cancelled = slices.DeleteFunc(p.cancelled, func(f *failure) bool {
		if f.branch.isBeside(from) {
			return false
		}
		p.unstored[f] = true
		p.meet(f, f.branch)
		return true
	})
}

// cancelledFor returns the records that have steps tried again with the error for which they were
// cancelled. returned is the failures in that error. What followed the steps stays under the guard.
func (p *replay) cancelledFor(err error, returned []*failure) (records []failureRecord) {
	text := redact.Text(err.Error())
	for _, f := range p.met {
		why := f.traits.Cancelled
		if why == nil || slices.Contains(returned, f) {
			continue
		}
		isItsFailure := func(other *failure) bool { return other.record.ID.String() == why.Failure }
		hasItsCause := func(other *failure) bool { return strings.Contains(other.Error(), why.Cause) }
		if slices.ContainsFunc(returned, isItsFailure) ||
			why.Cause != "" && strings.Contains(text, why.Cause) && !slices.ContainsFunc(returned, hasItsCause) {
			record := f.toStore()
			record.State = failureReleased
			records = append(records, record)
		}
	}
	return records
}

// awaitCancelled gives the steps that the handler has cancelled a moment to return, since it
// need not wait for them itself.
func (r *Run) awaitCancelled(ctx context.Context) {
	var ending []chan struct{}
	r.mu.Lock()
	for returned, step := range r.active {
		if errors.Is(step.ctxErr(), context.Canceled) && !isInside(ctx, step.id) {
			ending = append(ending, returned)
		}
	}
	r.mu.Unlock()
	if len(ending) == 0 || ctx.Err() != nil || !r.goesOn() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, reachWithin)
	defer cancel()
	_ = awaitAll(ctx, ending)
}

// awaitEnd holds back the replay of a failure whose context had ended, until that has ended again.
// One that was cancelled could otherwise overtake the step that had won. The wait is short, and
// shorter once it has been in vain, since a handler that gives up by a timer would pay it in each turn.
func (p *replay) awaitEnd(ctx context.Context, f *failure) {
	var patience time.Duration
	switch {
	case f.traits.EndedAfter == 0:
		return
	case f.traits.AwaitsEnd:
		patience = f.traits.EndedAfter + reachWithin
	case f.traits.Cancelled == nil:
	case p.waitedInVain.Load():
		patience = reachWithin / 20
	default:
		patience = reachWithin
	}
	if pace.Sleep(ctx, patience); ctx.Err() != nil {
		return
	}
	if f.traits.Cancelled != nil {
		p.waitedInVain.Store(true)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	f.early = !f.traits.AwaitsEnd
}

// replayLater is for a run that has returned a failure which was replayed before its context had
// ended. Its handler may ask the context, not the error, whether to go on, so it gets another run
// in which the replay waits. It returns nil if there is no such failure.
func (r *Run) replayLater(ctx context.Context, err error) error {
	var records []failureRecord
	p := &r.replay
	p.mu.Lock()
	for _, f := range p.returnedIn(err) {
		if f.early {
			f.mu.Lock()
			f.traits.AwaitsEnd = true
			f.mu.Unlock()
			records = append(records, f.toStore())
		}
	}
	p.mu.Unlock()
	if len(records) == 0 {
		return nil
	}
	why := fmt.Errorf("semel: the failure of %s is replayed again, once its context has ended", records[0].Name)
	return Interrupted(semel.Definite(errors.Join(why, r.storeFailures(ctx, records))))
}
