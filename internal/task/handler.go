package task

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/redact"
)

// Handler is the user's code. One of Short, Batch and Long is set.
type Handler struct {
	// Route names the handler in telemetry.
	Route string
	// Short is called for each fresh task of a group, in one transaction.
	Short func(ctx context.Context, tx pgx.Tx, run *Run) error
	// Batch is called once, with all of them.
	Batch func(ctx context.Context, tx pgx.Tx, runs []*Run) error
	// Long is called under a lease, with no transaction until it asks for one.
	Long func(ctx context.Context, run *Run) error
	// Timeout, if set, bounds one call, or one group of calls.
	Timeout time.Duration

	// pipelined is set beside Short by [Pipelined].
	pipelined  func(ctx context.Context, writes *Writes, run *Run) error
	pipelining pipelining
	// contended is when, in Unix nanoseconds, two groups last met on a lock.
	contended atomic.Int64
	// bytesPerTask is what a task of the last group committed, or 0 if none has.
	bytesPerTask atomic.Int64
}

// mustQueue reports whether its groups run one at a time, since two have lately met on a lock.
func (h *Handler) mustQueue() bool {
	return time.Since(time.Unix(0, h.contended.Load())) < groupsQueueFor
}

func (h *Handler) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	if h.Timeout > 0 {
		return context.WithTimeout(ctx, h.Timeout)
	}
	return context.WithCancel(ctx)
}

var (
	errHung   = errors.New("it did not return when its context ended, and was left behind")
	errGoexit = &Panic{Value: "the goroutine was ended by runtime.Goexit"}
)

// supervise calls the user's code on a goroutine of its own. Code that has not
// returned some time after its context's deadline is left behind, with errHung.
// Before that, excuse may wait for what the code has a right to finish.
func (e *Engine) supervise(ctx context.Context, t *task, excuse func(), code func() error) error {
	deadline, bounded := ctx.Deadline()
	if t.Request && t.handler.Timeout == 0 {
		return e.Contain(code) // The goroutine is the caller's, and so is the deadline.
	}
	grace := max(time.Second, min(time.Until(deadline), e.Lease))
	returned := make(chan error, 1)
	e.spawn(func() {
		err := error(errGoexit)
		defer func() { returned <- err }()
		err = e.Contain(code)
	})
	select {
	case err := <-returned:
		return err
	case <-ctx.Done():
	}
	if !bounded {
		return <-returned
	}
	if excuse != nil {
		excuse()
	}
	select {
	case err := <-returned:
		return err
	case <-time.After(max(time.Until(deadline), 0) + grace):
	}
	e.Logger.Error("semel: a handler or hook did not return when its context ended; it is left behind, and commits nothing",
		"key", t.Identity.Key, "scope", t.Identity.Scope, "route", t.handler.Route)
	return fmt.Errorf("%w: %w", context.DeadlineExceeded, errHung)
}

// spawn calls fn on another goroutine. That stays a moment for the next call, since
// growing a new goroutine's stack costs a short task several percent of its time.
func (e *Engine) spawn(fn func()) {
	select {
	case e.spare <- fn:
		return
	default:
	}
	go func() {
		const stay = 50 * time.Millisecond
		for idle := time.NewTimer(stay); ; {
			fn()
			idle.Reset(stay)
			select {
			case fn = <-e.spare:
			case <-idle.C:
				return
			}
		}
	}()
}

// supervise is Engine.supervise for code that uses the transaction.
func (tr *transaction) supervise(ctx context.Context, code func(tx pgx.Tx) error) error {
	tx := tr.tx.Pgx()
	err := tr.e.supervise(ctx, tr.tasks[0], nil, func() error { return code(tx) })
	if errors.Is(err, errHung) {
		tr.tx.Sever(ctx)
	}
	return err
}

// errHookOverdue keeps a hook that took all of a commit's time from passing for an outage.
var errHookOverdue = errors.New("ran out of time")

// hook calls one of the user's hooks in the transaction, after OnBegin.
func (tr *transaction) hook(ctx context.Context, name string, hook func(context.Context, pgx.Tx) error) error {
	err := tr.onBegin(ctx)
	if err == nil {
		err = tr.callHook(ctx, name, hook)
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return errors.Join(fmt.Errorf("%s %w", name, errHookOverdue), err)
	}
	return err
}

func (tr *transaction) callHook(ctx context.Context, name string, hook func(context.Context, pgx.Tx) error) error {
	err := tr.supervise(ctx, func(tx pgx.Tx) error {
		return tr.e.lendTo(tx, func(tx pgx.Tx) error { return hook(ctx, tx) })
	})
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// onBegin runs the OnBegin hook, once, before any of the user's statements.
func (tr *transaction) onBegin(ctx context.Context) error {
	if tr.e.OnBegin == nil || tr.hooked {
		return nil
	}
	if err := tr.readUnread(ctx); err != nil {
		return err
	}
	tr.hooked, tr.disguised = true, true
	id := tr.tasks[0].Identity
	if len(tr.tasks) > 1 {
		id = semel.Identity{Scope: id.Scope}
	}
	return tr.callHook(semel.NewContext(ctx, id), "OnBegin", tr.e.OnBegin)
}

// restoreRole comes before Semel's own statements, since a role that OnBegin
// took need have no rights to Semel's tables.
func (tr *transaction) restoreRole(ctx context.Context) error {
	if !tr.disguised {
		return nil
	}
	tr.disguised = false
	return restoreRole(ctx, tr.tx)
}

// Panic is a panic in the user's code, as an error.
type Panic struct{ Value any }

func (p *Panic) Error() string { return redact.Text(fmt.Sprintf("panic: %v", p.Value)) }

// Contain calls the user's code, and returns a panic in it as a *Panic. The error's text is
// redacted, since it goes on to be stored, logged and sent.
func (e *Engine) Contain(fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &Panic{Value: value}
			e.Logger.Error("semel: recovered from a panic", "error", err, "stack", string(debug.Stack()))
		}
	}()
	err = fn()
	_ = errors.Unwrap(err) // An error that is a nil pointer panics only when it is read.
	return redact.Error(err)
}
