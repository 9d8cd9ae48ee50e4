package task

import (
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
)

// runLong calls a long handler, or undoes the task's effects. The code's context
// ends with the lease.
func (e *Engine) runLong(ctx context.Context, t *task) (*turn, *failure) {
	code, limit := t.handler.Long, t.handler.limit
	if t.mustEnd() {
		code, limit = e.wrapUp, context.WithCancel
	}
	var run *Run
	run = e.newRun(t, e.Ledger.NewRun(journal.Caller{
		Identity: t.Identity, StoredAt: t.Message.StoredAt, Lease: t.lease.Lease, Exhausted: !t.Request && t.attempt() > e.MaxAttempts,
		Unrecorded: t.unrecorded,
		Stopping:   func() bool { return ctx.Err() != nil },
		OwnHopOnly: t.cancelled != "",
		Refusal:    func(ctx context.Context) error { return run.refusal(ctx) },
	}))
	run.task = t
	if !t.Request && !t.mustEnd() {
		run.Waits = journal.NewWaits(run, run.effects)
	}
	t.probe(ctx, probe.AfterClaim)

	limited, cancel := limit(t.lease.ctx)
	defer cancel()
	drain := func() { _ = run.effects.Drain(ctx) } // A call that does not report back counts as unknown.
	err := e.supervise(limited, t, drain, func() error { return code(run.Context(limited), run) })
	overdue := errors.Is(limited.Err(), context.DeadlineExceeded)
	cancel()
	spoiled := run.close()

	s := run.session
	switch {
	case s == nil && errors.Is(err, errHung): // It has been drained.
	case s == nil:
		drain()
	case errors.Is(err, errHung):
		s.tx.Sever(ctx)
	default:
		err = afterUse(s.tx.Pgx(), err)
	}
	if run.effects.RenewsAttempts() {
		t.progress.Attempts = 0
	}
	blocked := run.blockage()
	switch {
	case errors.Is(err, ErrTxEnded): // Nothing may lead to a rerun.
	case blocked != nil:
		err = blocked // Whatever the handler made of it.
	case err == nil:
		err = spoiled
	}
	if err == nil {
		return &turn{step: finish, run: run}, nil
	}
	if s == nil {
		return nil, &failure{stage: running, err: err, overdue: overdue}
	}
	defer s.end(ctx)
	f := s.fail(running, err)
	f.overdue = overdue
	return nil, f
}

// finish commits a long run's transaction, or one for its key alone.
func (e *Engine) finish(ctx context.Context, t *task, run *Run) (Result, *failure) {
	ctx = context.WithoutCancel(ctx)
	s := run.session
	if s == nil {
		t.ran = run
		return e.inCompany(ctx, &e.finishing, t, (*session).finishRuns)
	}
	defer s.end(ctx)
	s.seats[0].run = run
	if f := s.commit(ctx); f != nil {
		return Result{}, f
	}
	return s.seats[0].result, nil
}

func (s *session) finishRuns(context.Context) *failure {
	for _, seat := range s.seats {
		if seat.hasKey {
			seat.run = seat.ran
		}
	}
	return nil
}

// Tx opens a long handler's transaction, or returns the one that is open.
func (r *Run) Tx(ctx context.Context) (pgx.Tx, error) {
	r.opening.Lock()
	defer r.opening.Unlock()
	switch {
	case r.task == nil:
		return nil, errors.New("semel: only a long handler opens its own transaction")
	case r.isClosed():
		return nil, errReturned
	case r.lent != nil:
		return r.lent, nil
	}
	if err := r.blockage(); err != nil {
		return nil, err
	}
	s, err := r.Engine.reclaim(ctx, r.task)
	if err != nil {
		return nil, r.effects.Interrupt(err)
	}
	if err := s.onBegin(ctx); err != nil {
		s.end(ctx)
		return nil, r.Spoil(err)
	}
	r.session, r.lent = s, lend(s.tx.Pgx())
	r.effects.Close(errTxOpen)
	return r.lent, nil
}

// reclaim opens the transaction that will finish a leased task's key.
func (e *Engine) reclaim(ctx context.Context, t *task) (*session, error) {
	var tries repeats
	s, f := e.claim(context.WithoutCancel(ctx), t)
	for f != nil && tries.again(ctx, turn{step: finish, run: new(Run)}, t, f) {
		s, f = e.claim(context.WithoutCancel(ctx), t)
	}
	if f != nil {
		return nil, f.err
	}
	if !s.seats[0].hasKey {
		s.end(ctx)
		if t.cancelled != "" {
			return nil, ErrCancelled
		}
		return nil, journal.ErrLeaseLost
	}
	return s, nil
}

// blockage is what keeps a long run from finishing, whatever its handler returns.
func (r *Run) blockage() error {
	err := r.effects.Blockage()
	if r.Waits == nil {
		return err
	}
	parking := r.Waits.Parking()
	if parking == nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return &mustWait{Parking: parking, other: cmp.Or(err, r.spoiled)}
}

// refusal says why the branch of ctx may start no new call or memo.
func (r *Run) refusal(ctx context.Context) error {
	if r.Waits == nil {
		return nil
	}
	return r.Waits.Refusal(ctx)
}
