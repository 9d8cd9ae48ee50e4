package engine

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/store"
)

// ClaimIn claims a request's key in the caller's transaction, and stores it as
// done. The outcome holds only if that transaction commits.
func (e *Engine) ClaimIn(ctx context.Context, tx pgx.Tx, t *Task) {
	t.Request = true
	defer e.UpkeepInBackground(ctx)
	defer e.observe(ctx, &Handler{Route: "dedupe.Claim"}, []*Task{t})()
	c := &store.Claim{ID: t.id, Identity: t.Identity, Fingerprint: t.Fingerprint, Copies: 1}
	b := e.Store.NewBatch()
	b.Claim(e.Name, []*store.Claim{c}, true)
	err := b.SendOn(ctx, tx)
	rows := map[store.ID]*store.Pending{}
	if err == nil && c.Ending == "" {
		b = e.Store.NewBatch()
		b.ReadPending([]store.ID{t.id}, false, rows)
		err = b.SendOn(ctx, tx)
	}
	switch {
	case err != nil:
		t.Err = fmt.Errorf("claim: %w", err)
	case c.Fresh:
		t.Outcome, t.Ending = Done, store.Done
	default:
		t.answer(c, rows[t.id], c.StoredAt)
	}
}
