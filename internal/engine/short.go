package engine

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
)

// runShort calls the handler for the session's fresh tasks.
func (e *Engine) runShort(ctx context.Context, h *Handler, s *session) (f *failure) {
	if len(s.fresh) == 0 {
		return nil
	}
	ctx, cancel := h.limit(ctx)
	defer cancel()
	defer func() {
		if f != nil {
			f.overdue = errors.Is(ctx.Err(), context.DeadlineExceeded)
		}
	}()
	runs := make([]*Run, len(s.fresh))
	for i, t := range s.fresh {
		t.run = &Run{Engine: e, Task: t}
		runs[i] = t.run
	}
	s.probe(ctx, probe.AfterClaim)
	if err := s.begin(ctx); err != nil {
		return s.fail(running, err)
	}
	if h.Batch != nil {
		shared := (&Run{Engine: e}).Context(semel.NewContext(ctx, semel.Identity{Scope: s.fresh[0].Identity.Scope}))
		return s.check(s.call(func(tx pgx.Tx) error { return h.Batch(shared, tx, runs) }), runs...)
	}
	for _, run := range runs {
		if f := s.check(s.call(func(tx pgx.Tx) error { return h.Short(run.Context(ctx), tx, run) }), run); f != nil {
			return f
		}
	}
	return nil
}

// check closes the runs, and turns what went wrong in them into a failure.
func (s *session) check(err error, runs ...*Run) *failure {
	var culprit *Task
	if len(runs) == 1 {
		culprit = runs[0].Task
	}
	for _, run := range runs {
		if spoiled := run.close(); spoiled != nil && err == nil {
			err, culprit = spoiled, run.Task
		}
	}
	if err == nil {
		return nil
	}
	f := s.fail(running, err)
	f.culprit = culprit
	return f
}

func (h *Handler) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	if h.Timeout > 0 {
		return context.WithTimeout(ctx, h.Timeout)
	}
	return context.WithCancel(ctx)
}

// begin runs the OnBegin hook, once, before any of the user's statements.
func (s *session) begin(ctx context.Context) error {
	if s.e.OnBegin == nil || s.began {
		return nil
	}
	s.began, s.disguised = true, true
	id := s.tasks[0].Identity
	if len(s.tasks) > 1 {
		id = semel.Identity{Scope: id.Scope}
	}
	if err := s.call(func(tx pgx.Tx) error { return s.e.OnBegin(semel.NewContext(ctx, id), tx) }); err != nil {
		return fmt.Errorf("OnBegin: %w", err)
	}
	return nil
}

// restoreRole comes before Semel's own statements, since a role that OnBegin
// took need have no rights to Semel's tables.
func (s *session) restoreRole(ctx context.Context) *failure {
	if !s.disguised {
		return nil
	}
	s.disguised = false
	if err := s.tx.RestoreRole(ctx); err != nil {
		return s.fail(committing, err)
	}
	return nil
}

// call lends the transaction to the user's code, and takes it back.
func (s *session) call(fn func(pgx.Tx) error) error {
	tx := lend(s.tx.Pgx())
	return s.usable(s.e.Contain(func() error {
		defer tx.takeBack()
		return fn(tx)
	}))
}

var (
	errTxEnded = errors.New("the handler ended its own transaction, so some of its writes may stand; check them before a redrive")
	errAborted = errors.New("a statement failed and the handler did not return its error, so the transaction cannot commit")
	errBusy    = errors.New("the handler returned with rows still open; close them")
	errLost    = errors.New("the connection to Postgres was lost while the handler ran")
)

// usable adds to the handler's error what it did to the transaction.
func (s *session) usable(err error) error {
	switch status := s.tx.Status(); {
	case status == 'I':
		return &Park{State: store.Held, Reason: store.ReasonTxEnded, Err: errors.Join(errTxEnded, err)}
	case err != nil:
		return err
	case status == 0:
		return errLost
	case status == 'E':
		return errAborted
	case s.tx.Busy():
		return errBusy
	}
	return nil
}

// Panic is a panic in the user's code, as an error.
type Panic struct{ Value any }

func (p *Panic) Error() string { return fmt.Sprintf("panic: %v", p.Value) }

// Contain calls the user's code, and returns a panic in it as a *Panic.
func (e *Engine) Contain(fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &Panic{Value: value}
			e.Logger.Error("semel: recovered from a panic", "error", err, "stack", string(debug.Stack()))
		}
	}()
	if err = fn(); err != nil { // An error that is a nil pointer panics only when it is read.
		_, _ = err.Error(), errors.Unwrap(err)
	}
	return err
}
