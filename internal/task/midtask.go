package task

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// midTaskTries is how often a transaction in mid-task is tried if it collides with others.
const midTaskTries = 5

// Transact implements [journal.Host]. The transaction has the settings and the OnBegin
// hook of a task's own, and claims no key.
func (e *Engine) Transact(ctx context.Context, body func(context.Context, pgx.Tx) error, last func(*pg.Batch)) error {
	f := e.transactMidTask(ctx, body, last)
	backoff := pace.NewBackoff(5*time.Millisecond, time.Second)
	for try := 1; f != nil && pg.Collision(f.err) && try < midTaskTries && backoff.Wait(ctx); try++ {
		f = e.transactMidTask(ctx, body, last)
	}
	switch {
	case f == nil:
		return nil
	case errors.Is(f.err, ErrTxEnded), pg.Code(f.err) == pg.CodeTxEnded:
		return &journal.Stop{State: schema.Held, Reason: schema.ReasonTxEnded, Err: ErrTxEnded}
	case pg.Code(f.err) == pg.CodeLeaseLost:
		return journal.Interrupted(journal.ErrLeaseLost)
	case f.outage(), pg.Collision(f.err), f.stage == committing && !pg.NotCommitted(f.err):
		return journal.Interrupted(semel.Definite(f.err))
	}
	return f.err
}

func (e *Engine) transactMidTask(ctx context.Context, body func(context.Context, pgx.Tx) error, last func(*pg.Batch)) *failure {
	tr := &transaction{e: e, tasks: []*task{{Arrival: &Arrival{Identity: semel.FromContext(ctx)}}}}
	defer tr.end(ctx)
	opening := taskBatch(e.DB, e.settings())
	endClaim(opening, e.Name, 0, false, new(pgtype.Timestamptz))
	if err := tr.begin(ctx, opening, false); err != nil {
		return tr.fail(claiming, err)
	}
	err := tr.onBegin(ctx)
	if err == nil {
		err = e.lendTo(tr.tx.Pgx(), func(tx pgx.Tx) error { return body(ctx, tx) })
	}
	if err != nil {
		return tr.fail(running, err)
	}
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	if err := tr.restoreRole(ctx); err != nil {
		return tr.fail(committing, err)
	}
	b := closing(e.DB)
	last(b)
	if err := tr.tx.Commit(ctx, b); err != nil {
		return tr.fail(committing, err)
	}
	return nil
}
