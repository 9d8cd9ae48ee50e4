package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

const (
	// maxStalls is how many runs in a row may fail through no fault of the
	// task. After that, it is taken to be the task's fault after all.
	maxStalls = 20
	// maxUnreached is how many runs may pass by an open effect before a person
	// is asked to settle it.
	maxUnreached = 3
)

// Park is the decision that a task cannot finish now. As an error, it lets
// Semel's own packages make that decision from inside a handler.
type Park struct {
	State  store.State
	Reason store.Reason
	Err    error
	// Wait is the time until a retrying task is due.
	Wait time.Duration
	// Spend counts the run as an attempt.
	Spend bool
	// Effect is the record, as it was read, that a held task waits for.
	Effect *store.Effect

	aside   bool // the task holds no key
	stall   bool // the run was cut short, through no fault of the task
	unrun   bool // there was no run, so nothing is counted
	abandon bool
}

func (p *Park) Error() string { return p.Err.Error() }
func (p *Park) Unwrap() error { return p.Err }

// Dead is the decision that no retry can help.
func Dead(reason store.Reason, err error) *Park {
	return &Park{State: store.Dead, Reason: reason, Err: err, Spend: true}
}

// Interrupted is the decision to run again soon, with no attempt spent.
func Interrupted(err error) *Park {
	return &Park{State: store.Retrying, Reason: store.ReasonInterrupted, Err: err, stall: true}
}

// judge is the table of failure classes.
func (e *Engine) judge(ctx context.Context, h *Handler, t *Task, f *failure) *Park {
	err := f.err
	class, wait := semel.Classify(err)
	park, decided := errors.AsType[*Park](err)
	if stop, ok := errors.AsType[*ledger.Stop](err); ok {
		park, decided = &Park{State: stop.State, Reason: stop.Reason, Wait: stop.Wait, Spend: stop.Spend, Effect: stop.Effect, stall: stop.Reason == store.ReasonInterrupted}, true
	}
	switch code := store.Code(err); {
	case decided && !park.stall:
		return &Park{State: park.State, Reason: park.Reason, Err: err, Wait: park.Wait, Spend: park.Spend, Effect: park.Effect}
	case code == store.CodeTxEnded:
		return &Park{State: store.Held, Reason: store.ReasonTxEnded, Err: errTxEnded}
	case code == store.CodeUnsettled || errors.Is(err, ledger.ErrUnreached):
		return e.unreached(t)
	case class == semel.ClassUnknown && !decided:
		return unclassified(err)
	case ctx.Err() != nil:
		return Interrupted(err)
	case class == semel.ClassAbandon && !t.Abandoning():
		return &Park{State: store.Retrying, Reason: store.ReasonAbandoning, Err: err, abandon: true}
	case class == semel.ClassPermanent, store.BadText(err):
		return Dead(store.ReasonPermanent, err)
	case class == semel.ClassSnooze:
		return &Park{State: store.Retrying, Reason: store.ReasonSnoozed, Err: err, Wait: wait}
	case decided, f.stage == claiming, f.outage(), store.Collision(err), code == store.CodeLeaseLost:
		if t.progress.Stalls < maxStalls {
			park = Interrupted(err)
			park.Wait = pace.Nth(100*time.Millisecond, 30*time.Second, t.progress.Stalls+1)
			return park
		}
	case h.Long != nil && class == semel.Unclassified && f.stage == running && !f.lost && leavesDoubt(err):
		return unclassified(err)
	}
	reason := store.ReasonFailed
	if _, ok := errors.AsType[*Panic](err); ok {
		reason = store.ReasonPanic
	}
	if t.Attempt() >= e.MaxAttempts {
		return Dead(reason, err)
	}
	return &Park{State: store.Retrying, Reason: reason, Err: err, Spend: true, Wait: max(wait, e.Backoff(t.Attempt()))}
}

// Backoff is the wait after the given attempt has failed.
func (e *Engine) Backoff(attempt int) time.Duration {
	return pace.Nth(e.MinBackoff, e.MaxBackoff, attempt)
}

func (e *Engine) unreached(t *Task) *Park {
	park := &Park{State: store.Retrying, Reason: store.ReasonEffectUnknown, Err: ledger.ErrUnreached, Spend: true, Wait: e.Backoff(t.Attempt())}
	if t.Attempt() >= min(maxUnreached, e.MaxAttempts) {
		park.State = store.Held
	}
	return park
}

func unclassified(err error) *Park {
	return &Park{State: store.Held, Reason: store.ReasonUnclassified, Spend: true, Err: fmt.Errorf(
		"%w; this may have had an effect outside. Make the call through an effect or a memo, or return semel.Definite if it is safe to repeat", err)}
}

// leavesDoubt reports whether err is a timeout or a lost connection that did
// not come from Postgres. A failed dial sent nothing.
func leavesDoubt(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op != "dial" && !pgconn.Timeout(err)
	}
	if pgconn.Timeout(err) || pgconn.SafeToRetry(err) {
		return false
	}
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return true
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok && urlErr.Op != "parse" {
		return true
	}
	for _, cause := range [...]error{context.DeadlineExceeded, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, cause) {
			return true
		}
	}
	// These lose their type under %v, or have one that this package cannot import.
	for _, phrase := range [...]string{
		"context deadline exceeded", "i/o timeout", "connection reset by peer", "Client.Timeout exceeded", "nats: timeout",
		"code = DeadlineExceeded", "code = Unavailable",
	} {
		if strings.Contains(err.Error(), phrase) {
			return true
		}
	}
	return false
}
