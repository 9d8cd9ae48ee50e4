package task

import (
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
