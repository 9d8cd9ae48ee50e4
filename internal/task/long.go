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
func (e *Engine) runLong(ctx context.Context, t *task) *failure {
	code, limit := t.handler.Long, t.handler.limit
	if t.mustEnd() {
		code, limit = e.wrapUp, context.WithCancel
	}
	var run *Run
	var ended func() bool
	var limited context.Context
	if !t.Request { // A request returns no error, which would tell what its steps were cancelled for.
		ended = func() bool { return limited.Err() != nil }
	}
	run = e.newRun(t, e.Ledger.NewRun(journal.Caller{
		Identity: t.Identity, Subject: t.Message.Subject, StoredAt: t.Message.StoredAt, Lease: t.lease.Lease, Exhausted: !t.Request && t.attempt() > e.MaxAttempts,
		Unrecorded: t.unrecorded, Request: t.requestFingerprint(), AfterFailure: t.Request || t.progress.hasFailed(),
		Stopping:   func() bool { return ctx.Err() != nil },
		Ended:      ended,
		Progress:   e.newProgress(t),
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

	tr := run.transaction
	switch {
	case tr == nil && errors.Is(err, errHung): // It has been drained.
	case tr == nil:
		drain()
	case errors.Is(err, errHung):
		tr.tx.Sever(ctx)
	default:
		err = afterUse(tr.tx.Pgx(), err)
	}
	_ = run.effects.Flush() // A step that is lost blocks the run.
	if run.effects.RenewsAttempts() {
		t.progress.Attempts = 0
	}
	_ = run.closeProgress(ctx, cmp.Or(err, spoiled)) // Its failure blocks the run.
	blocked := run.blockage()
	switch {
	case errors.Is(err, ErrTxEnded): // Nothing may lead to a rerun.
	case blocked != nil:
		err = blocked // Whatever the handler made of it.
	case err == nil, errors.Is(err, errAborted):
		err = cmp.Or(spoiled, err)
	}
	if err == nil {
		t.step, t.ran = finish, run
		return nil
	}
	f := &failure{stage: running, err: err}
	if tr != nil {
		f = tr.fail(running, err)
		tr.end(ctx)
	}
	if blocked == nil && ctx.Err() == nil {
		f.err = run.conclude(ctx, err)
	}
	run.effects.KeepJournal()
	f.overdue = overdue
	return f
}

// finish commits a long run's transaction, or one for its key alone.
func (e *Engine) finish(ctx context.Context, t *task) *failure {
	ctx = context.WithoutCancel(ctx)
	tr := t.ran.transaction
	if tr == nil {
		return e.transactGathered(ctx, &e.finishing, t, (*transaction).finishRuns)
	}
	defer tr.end(ctx)
	tr.finishWith(t, t.ran)
	return tr.commit(ctx)
}

func (tr *transaction) finishRuns(context.Context) *failure {
	for _, t := range tr.tasks {
		if t.hasKey {
			tr.finishWith(t, t.ran)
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
	if err := cmp.Or(r.effects.Flush(), r.blockage()); err != nil {
		return nil, err
	}
	if err := r.closeProgress(ctx, nil); err != nil { // A flush needs the row that the transaction locks.
		return nil, err
	}
	tr, err := r.Engine.reclaim(ctx, r.task)
	if err != nil {
		return nil, r.effects.Interrupt(err)
	}
	if err := tr.onBegin(ctx); err != nil {
		tr.end(ctx)
		return nil, r.Spoil(err)
	}
	r.transaction, r.lent = tr, lend(tr.tx.Pgx())
	r.effects.Close(errTxOpen)
	return r.lent, nil
}

// reclaim opens the transaction that will finish a leased task's key.
func (e *Engine) reclaim(ctx context.Context, t *task) (*transaction, error) {
	var tries repeats
	tr, f := e.claim(context.WithoutCancel(ctx), t)
	for f != nil && tries.again(ctx, finish, []*task{t}, f) {
		tr, f = e.claim(context.WithoutCancel(ctx), t)
	}
	if f != nil {
		return nil, f.err
	}
	if !t.hasKey {
		tr.end(ctx)
		if t.cancelled != "" {
			return nil, ErrCancelled
		}
		return nil, journal.ErrLeaseLost
	}
	return tr, nil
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
