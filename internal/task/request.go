package task

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Serve processes a request. While its key is busy it asks again, for as long
// as wait, or until ctx ends if wait is negative.
func (e *Engine) Serve(ctx context.Context, h *Handler, a Arrival, wait time.Duration) (result Result) {
	a.Request = true
	t := e.newTask(ctx, h, &a, func(Result) { e.UpkeepInBackground(ctx) })
	report := t.report // Only the last result is the request's.
	t.report = func(r Result) { result = r }
	defer func() { report(result) }()
	if err := journal.BeforeSending(ctx); err != nil { // The caller may be a long handler.
		return Result{Outcome: Unavailable, Err: err}
	}
	start, backoff := time.Now(), pace.NewBackoff(10*time.Millisecond, 500*time.Millisecond)
	for {
		e.drive(ctx, []*task{t})
		hasRun, waitedOut := t.lease != nil, wait >= 0 && time.Since(start) >= wait
		if result.Outcome != Busy || hasRun || waitedOut || !backoff.Wait(ctx) {
			return result
		}
	}
}

// ClaimIn claims a request's key in the caller's transaction, and stores it as
// done. The result holds only if that transaction commits.
func (e *Engine) ClaimIn(ctx context.Context, tx pgx.Tx, a Arrival) (result Result) {
	a.Request = true
	t := e.newTask(ctx, &Handler{Route: "dedupe.Claim"}, &a, func(Result) { e.UpkeepInBackground(ctx) })
	defer func() { t.report(result) }()
	t.prepareClaim()
	b := e.DB.NewBatch()
	claimKeys(b, e.Name, []*Claim{&t.key}, true)
	err := b.SendAsGuest(ctx, tx)
	rows := map[pg.ID]*Pending{}
	if err == nil && t.key.Ending == "" {
		b = e.DB.NewBatch()
		readPending(b, []pg.ID{t.id}, false, rows)
		err = b.SendOn(ctx, tx)
	}
	switch {
	case err != nil:
		return Result{Outcome: Unavailable, Err: fmt.Errorf("claim: %w", err)}
	case t.key.Fresh:
		return Result{Outcome: Done, Ending: schema.Done}
	}
	t.follow(t.ask(&t.key, rows[t.id], time.Time{}), rows[t.id])
	return t.result
}
