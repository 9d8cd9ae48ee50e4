package task

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/schema"
)

// A task's expiry is looked at under its claim, just before its handler would first be
// called. If it has passed, the key is finished as by a handler that did nothing. A task
// that is stored before that moment has Progress.MayExpire set.

// taskExpiry is the time by which a task must begin. It is nil for a task that cannot expire.
type taskExpiry struct {
	at time.Time
	// distrusted is set if the task may have begun in commits that Postgres has lost.
	distrusted bool
	// Once one of these is set, the other never is. A handler that was left behind may set them.
	begun, passed atomic.Bool
}

// begin reports whether the handler may be called now. From then on it always may.
func (x *taskExpiry) begin() bool {
	switch {
	case x.hasBegun():
	case x.passed.Load() || !x.distrusted && !time.Now().Before(x.at):
		x.passed.Store(true)
		return false
	default:
		x.begun.Store(true)
	}
	return true
}

func (x *taskExpiry) hasBegun() bool { return x == nil || x.begun.Load() }

func (x *taskExpiry) hasPassed() bool { return x != nil && x.passed.Load() }

func (x *taskExpiry) reason() string {
	return "it had not begun by " + x.at.UTC().Format(time.RFC3339Nano)
}

var errMayHaveBegun = errors.New("it is past its " + semel.HeaderExpires + ", but Postgres has lost commits, so it may have begun and made calls; " +
	"redrive it to run it all the same, or discard it")

// readExpiry gives a task its expiry, or else the decision that keeps it from running. Such a
// task is stored as one that cannot expire, so that a redrive runs it.
func (e *Engine) readExpiry(ctx context.Context, t *task) {
	if t.Request || t.holdsKey() && !t.progress.MayExpire {
		return
	}
	at, isSet, err := message.Expiry(t.Message.Header)
	if err != nil {
		t.decide(Decision{Next: Dead, Reason: schema.ReasonBadExpiry, Err: err})
	}
	if !isSet {
		return
	}
	at = at.Add(-probe.Skipped(ctx, t.Message.StoredAt))
	var gap *journal.Gap
	if e.Ledger.Watch != nil {
		gap, err = e.Ledger.Watch.Gap(ctx, t.Identity, t.Message.StoredAt)
	}
	// Whether one that has expired had begun in lost commits must be known first.
	holdsOnlyCalls := errors.Is(err, journal.ErrCallsStopped) || errors.Is(err, journal.ErrUnchecked) && time.Now().Before(at)
	switch {
	case err != nil && !holdsOnlyCalls:
		t.end(Result{Outcome: Unavailable, Err: fmt.Errorf("check for lost commits: %w", err)})
	case gap != nil && !time.Now().Before(at):
		t.decide(Decision{Next: Hold, Reason: schema.ReasonUnclassified, Err: errMayHaveBegun})
	default:
		t.expiry = &taskExpiry{at: at, distrusted: gap != nil}
	}
}

// beginLong commits that a long task has begun, since what its handler does outlasts a
// crash. One that has expired is finished by a short run.
func (e *Engine) beginLong(t *task) {
	if t.step != runLong || t.mustEnd() || !t.progress.MayExpire {
		return
	}
	if !t.expiry.begin() {
		t.step = runShort
		return
	}
	ctx, cancel := e.Borrow(t.lease.ctx)
	defer cancel()
	held, err := markBegun(ctx, e.DB, t.lease.Lease)
	if err == nil && held {
		return
	}
	if t.expiry != nil {
		t.expiry.begun.Store(false)
	}
	t.decide(Decision{Next: Retry, Reason: schema.ReasonInterrupted, Err: errors.Join(journal.ErrLeaseLost, err), cost: stall})
}
