package journal

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

var errInTransaction = semel.Permanent(errors.New("semel: effects, memos and waits are refused inside effect.Transact; take them before or after it"))

// commit runs a memo's transaction, which stores the value with the user's writes. It
// returns the value that stands, which is a twin's if that came first.
func (m remembering) commit(ctx context.Context) ([]byte, error) {
	r := m.run
	if err := m.admitTransaction(ctx); err != nil {
		return nil, err
	}
	if err := r.Flush(); err != nil {
		return nil, err
	}
	memo := m.newMemo(nil)
	memo.Inside = enclosing(ctx)
	body := func(ctx context.Context, tx pgx.Tx) (err error) {
		if err := m.Transact(NewContext(ctx, r.ClosedRun(errInTransaction)), tx); err != nil {
			return err
		}
		if memo.Value, err = m.Encode(); err != nil {
			return semel.Permanent(err)
		}
		probe.At(ctx, probe.Event{Step: probe.BeforeMemo, Identity: m.id, Name: m.Name})
		return nil
	}
	closing := func(b *pg.Batch) {
		if r.isTask() {
			schema.FenceLeases(b, r.LeaseLength, r.Caller.Lease)
		}
		requireNewMemo(b, r.Consumer, memo)
	}
	err := m.traced(ctx, func(ctx context.Context) error { return r.Transact(ctx, body, closing) })
	stop, stopped := errors.AsType[*Stop](err)
	switch {
	case err == nil, pg.Code(err) == codeMemoExists:
		memo.Stored = err == nil
		stored, err := m.standing(ctx, memo)
		if err != nil {
			return nil, m.unavailable(err)
		}
		m.noteMade(ctx)
		return stored, nil
	case stopped: // It may have committed, so nothing may be done in its place.
		stop.Err = m.errorf("%w", stop.Err)
		r.setBlock(block{step: m.step, scope: m.id.Scope, key: m.id.Key, err: stop})
		return nil, stop
	}
	return nil, m.failed(ctx, m.errorf("%w", changedNothing(err)))
}

func (m remembering) admitTransaction(ctx context.Context) error {
	m.run.setBlock(block{step: m.step})
	if err := m.refusal(ctx); err != nil {
		return err
	}
	err := m.run.guard(ctx, m.title())
	if errors.Is(err, ErrPassedBy) {
		m.run.setBlock(block{step: m.step, scope: m.id.Scope, key: m.id.Key, err: err})
	}
	if err != nil {
		return err
	}
	return m.refusal(ctx)
}
