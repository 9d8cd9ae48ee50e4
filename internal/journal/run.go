package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Run is what one call of a handler remembers of its effects. It is safe for
// concurrent use.
type Run struct {
	*Ledger
	Caller Caller
	began  time.Time

	mu sync.Mutex
	// closed is why the run may no longer use the ledger.
	closed error
	// outage is the first failure of Postgres that a memo met.
	outage error
	// unwaited is the last write that the run has gone on from. lost is set once one of those has failed for good.
	unwaited *unwaited
	lost     error
	// mark is the first half of the token of every intent that the run commits.
	mark   pg.ID
	blocks []block
	// reached is the effects that the run has looked into.
	reached map[pg.ID]bool
	// stepped is set once the run has recorded a new memo or a successful call.
	stepped  bool
	history  history
	recall   recall
	replay   replay
	owed     owed
	series   series
	requests requests
	shown    []*shownAnswer
	// askedAgain is set once the run has forgotten a memo.
	askedAgain atomic.Bool
	// waits is set if the run can wait.
	waits *Waits

	// active is the effects and memos that have begun and not returned. A channel
	// is closed when its step returns.
	active map[chan struct{}]activeStep
	// leftBehind is set once Drain has given up on one of them.
	leftBehind atomic.Bool
}

type activeStep struct {
	id pg.ID
	// patience is how long Drain waits for it.
	patience time.Duration
	// ctxErr says whether its context has ended.
	ctxErr func() error
}

// NewRun starts a run on the caller's behalf.
func (l *Ledger) NewRun(caller Caller) *Run {
	return &Run{Ledger: l, Caller: caller, began: time.Now(), history: newHistory(), reached: map[pg.ID]bool{}, active: map[chan struct{}]activeStep{}}
}

// ClosedRun returns a run that refuses every effect and memo with why.
func (l *Ledger) ClosedRun(why error) *Run { return &Run{Ledger: l, closed: why} }

// isTask is false in a program with no worker, which has no runs to compare.
func (r *Run) isTask() bool { return !r.Caller.Lease.ID.IsZero() }

func (r *Run) holder() Holder {
	return Holder{Lease: r.Caller.Lease, LeaseLength: r.LeaseLength, Consumer: r.Consumer, Identity: r.Caller.Identity}
}

type runKey struct{}

// NewContext returns ctx with the run.
func NewContext(ctx context.Context, r *Run) context.Context {
	return context.WithValue(ctx, runKey{}, r)
}

// FromContext returns the run in ctx, or nil.
func FromContext(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

// Close refuses, with why, the effects and memos that have not begun.
func (r *Run) Close(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = why
}

// Usable says why the run cannot use the ledger now.
func (r *Run) Usable() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed
}

// Enter returns the run in ctx, or why effects and memos cannot be used there.
func Enter(ctx context.Context) (*Run, error) {
	run, id := FromContext(ctx), semel.FromContext(ctx)
	if run == nil {
		return nil, semel.Permanent(errors.New("semel: effects and memos need a long handler's context, or one from Ledger.Context"))
	}
	if err := run.Usable(); err != nil {
		return nil, err
	}
	if err := id.Validate(); err != nil {
		return nil, semel.Permanent(fmt.Errorf("semel: the context needs a key from semel.WithKey: %w", err))
	}
	if run.Caller.Upkeep != nil {
		run.Caller.Upkeep(ctx)
	}
	return run, nil
}

// begin counts a step as under way until end is called. It first waits for the
// goroutines of this run that are ahead of it in the same step, unless ctx ends.
func (r *Run) begin(ctx context.Context, step pg.ID, patience time.Duration) (end func(), err error) {
	r.mu.Lock()
	if err := cmp.Or(r.closed, r.lost); err != nil {
		r.mu.Unlock()
		return nil, err
	}
	var ahead []chan struct{}
	for returned, other := range r.active {
		if other.id == step && !isInside(ctx, step) {
			ahead = append(ahead, returned)
		}
	}
	returned := make(chan struct{})
	r.active[returned] = activeStep{step, patience, ctx.Err}
	r.mu.Unlock()

	_ = awaitAll(ctx, ahead) // The ledger's own checks hold without the wait.
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.active, returned)
		close(returned)
	}, nil
}

// Drain waits until the effects and memos that have begun have
// returned, or ctx ends, or they have all overstayed. Close the run first, or more may begin.
func (r *Run) Drain(ctx context.Context) error {
	r.mu.Lock()
	var active []chan struct{}
	var patience time.Duration
	for returned, step := range r.active {
		active, patience = append(active, returned), max(patience, step.patience)
	}
	r.mu.Unlock()
	if len(active) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, patience, errOverstayed)
	defer cancel()
	err := awaitAll(ctx, active)
	if errors.Is(err, errOverstayed) {
		r.leftBehind.Store(true)
		r.Logger.Error("semel: an effect or memo did not return when its context ended, and is left behind",
			"key", r.Caller.Identity.Key, "scope", r.Caller.Identity.Scope)
	}
	return err
}

var errOverstayed = errors.New("an effect or memo did not return when its context ended")

func awaitAll(ctx context.Context, all []chan struct{}) error {
	for _, closed := range all {
		select {
		case <-closed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// RenewsAttempts reports whether the task's attempts count afresh, because the run
// has recorded a new memo or a successful call. One that has asked again is no further
// on, and with the time in its prompt would never run out of attempts.
func (r *Run) RenewsAttempts() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stepped && r.lost == nil && r.AttemptsPerStep && !r.askedAgain.Load()
}

func (r *Run) noteStep(ctx context.Context) {
	r.mu.Lock()
	r.stepped = true
	r.mu.Unlock()
	r.rerunIfDrilled(ctx)
}

var errDrilled = &Stop{State: schema.Retrying, Reason: schema.ReasonSnoozed, Err: errors.New("semel: the drill runs the task again after each step")}

// rerunIfDrilled follows a new step that has succeeded.
func (r *Run) rerunIfDrilled(ctx context.Context) {
	if r.waits == nil || !probe.Reruns(ctx) {
		return
	}
	r.waits.stop(ctx, errDrilled)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outage = cmp.Or(r.outage, error(errDrilled))
}

// Interrupt makes the task run again with no attempt spent, even if its handler
// swallows err or passes it on as text. It returns the error for the handler.
func (r *Run) Interrupt(err error) error {
	err = Interrupted(err)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.outage == nil {
		r.outage = err
	}
	return err
}

// stopping reports whether the worker is shutting down, or the request's caller
// has gone.
func (r *Run) stopping() bool { return r.Caller.Stopping != nil && r.Caller.Stopping() }

// newToken returns a token by which owns knows an intent as this run's.
func (r *Run) newToken() pg.ID {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mark.IsZero() {
		r.mark = pg.NewToken()
	}
	token := pg.NewToken()
	copy(token[:8], r.mark[:])
	return token
}

// owns reports whether a token came from newToken.
func (r *Run) owns(token pg.ID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return [8]byte(token[:8]) == [8]byte(r.mark[:8])
}
