package task

import (
	"context"
	"errors"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// stage is how far a step had come.
type stage int

const (
	claiming stage = iota
	running
	committing
)

// failure is why a step did not commit, or may not have.
type failure struct {
	stage stage
	err   error
	// lost is set if the transaction's connection is gone.
	lost bool
	// overdue is set if the handler's time had run out, whatever it returned.
	overdue bool
	// culprit is the place in its group of the task whose handler failed, or -1.
	culprit int
}

// keyBusy reports whether the claim met a duplicate's transaction.
func (f *failure) keyBusy() bool { return f.stage == claiming && pg.LockTimeout(f.err) }

// contended reports whether the transaction only met another.
func (f *failure) contended() bool { return pg.Collision(f.err) || pg.LockTimeout(f.err) }

// timedOut reports whether the time of the handler or a hook ran out, or a deadline of the handler's own.
func (f *failure) timedOut() bool {
	return f.overdue || errors.Is(f.err, errHookOverdue) || f.stage == running && errors.Is(f.err, context.DeadlineExceeded)
}

// cutOff reports whether the time ran out in the middle of a statement. The
// statement may be slow, or its connection may have been silent.
func (f *failure) cutOff() bool { return f.timedOut() && f.lost && !errors.Is(f.err, errHung) }

// outage reports whether Postgres went away. No claim fails through its task's
// fault. A connection that was lost because the handler took too long is.
func (f *failure) outage() bool {
	switch {
	case f.stage == claiming:
		return !f.contended()
	case f.timedOut() || pg.TookTooLong(f.err):
		return false
	}
	return f.lost || pg.Outage(f.err)
}

// result is that of a task of which nothing could be stored.
func (f *failure) result() Result {
	if f.contended() {
		return Result{Outcome: Busy}
	}
	return Result{Outcome: Unavailable, Err: f.err}
}

const (
	// outlastFor is how long a lease's holder tries to store what it has.
	outlastFor = 15 * time.Minute
	unlimited  = 1 << 30
)

// repeatsAllowed is how often a step is taken again at once after this failure.
func repeatsAllowed(now step, t *task, f *failure) int {
	inTransaction := t.ran != nil && t.ran.transaction != nil && now == finish
	storing := now == record || now == finish
	switch {
	case errors.Is(f.err, ErrTxEnded):
		return 0 // Some of its writes may stand.
	case now == runLong || inTransaction:
		return 0 // The handler's writes are gone, and only a new run makes them again.
	case now == finish && f.stage != claiming:
		return 0
	case f.keyBusy() && t.lease == nil:
		return 0
	case storing && t.lease != nil && (f.contended() || f.outage() && !t.Request):
		// A lease that just lapses counts as a crash, and its run's work is lost.
		return unlimited
	case f.keyBusy() || pg.Collision(f.err):
		return 4
	case f.outage():
		return 2
	case now == record && errors.Is(f.err, errGoexit):
		return 1
	}
	return 0
}

// groupRepeats is how often a group is tried again whole after this failure.
func (h *Handler) groupRepeats(f *failure) int {
	if f.contended() && f.stage != claiming {
		h.contended.Store(time.Now().UnixNano())
	}
	if !f.keyBusy() && (f.contended() || f.outage()) {
		return 2
	}
	return 0
}

// repeats counts the tries of one step.
type repeats struct {
	n       int
	since   time.Time
	backoff *pace.Backoff
	// cutOff is set once a try has been cut off.
	cutOff bool
}

// again waits, and reports true, if a step that has failed is to be taken again.
func (r *repeats) again(ctx context.Context, now step, part []*task, f *failure) bool {
	t := part[0]
	if len(part) > 1 {
		return r.within(ctx, t.handler.groupRepeats(f))
	}
	if t.Request && f.stage == claiming && errors.Is(f.err, context.DeadlineExceeded) {
		return false // Its caller has waited long enough.
	}
	if (now == runShort || now == record) && f.cutOff() && !t.Request && !r.cutOff {
		r.cutOff = true // If its time runs out again, on a new connection, it is the task.
		return r.within(ctx, unlimited)
	}
	return r.within(ctx, repeatsAllowed(now, t, f))
}

func (r *repeats) within(ctx context.Context, allowed int) bool {
	if r.backoff == nil {
		r.since, r.backoff = time.Now(), pace.NewBackoff(5*time.Millisecond, 2*time.Second)
	}
	r.n++
	return r.n <= allowed && time.Since(r.since) < outlastFor && r.backoff.Wait(ctx)
}
