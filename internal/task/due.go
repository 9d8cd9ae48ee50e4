package task

import (
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Leased lists the tasks whose leases the engine holds.
func (e *Engine) Leased() []pg.ID {
	var ids []pg.ID
	for _, held := range e.leases.all() {
		ids = append(ids, held.ID)
	}
	return ids
}

func arrivalOf(row *Pending) *Arrival {
	a := &Arrival{Message: row.Message, row: row}
	if !row.Aside || row.Unreadable != nil {
		sent, _ := semel.FromHeader(row.Message.Header) // For the lineage only, which was checked on arrival.
		a.Identity = semel.Identity{Key: row.Key, Scope: row.Scope, Hop: row.Hop, Root: sent.Root, Parent: sent.Parent}
	}
	if row.Unreadable != nil {
		a.refusal = &Decision{Next: Dead, Reason: schema.ReasonUndecodable, Err: row.Unreadable, aside: row.Aside}
	}
	return a
}

// settleAside does for a row that was set aside what an ack or a nak does for a
// message. If this fails the row comes due again, and the inbox absorbs it.
func (e *Engine) settleAside(ctx context.Context, a *Arrival, r Result) {
	if a.row == nil || !a.row.Aside {
		return
	}
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	lease := schema.Lease{ID: a.row.ID, Token: a.row.Token}
	var err error
	if r.Outcome.Stored() {
		err = dropAside(ctx, e.DB, lease)
	} else {
		err = Release(ctx, e.DB, lease, 0, e.Lease/2)
	}
	if err != nil {
		e.Logger.Warn("semel: could not settle a message that was set aside; it will come due again", "error", err)
	}
}
