package task

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// dueSearch is what one search for due tasks leaves to the next.
type dueSearch struct {
	cursors DueCursors
	// expected is when, in Unix nanoseconds, this process last wrote a wakeup that
	// it had not yet committed.
	expected atomic.Int64
}

// DuePoll is the longest time between two calls of TakeDue.
const DuePoll = time.Second

// TakeDue leases up to limit parked tasks that are due, on the subjects that a
// regular expression matches. It also says how soon another is due, or 0. A
// task that was set aside comes with no identity, as a new message does. Only
// one goroutine may call it.
func (e *Engine) TakeDue(ctx context.Context, subjects string, limit int) (arrivals []*Arrival, next time.Duration, err error) {
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	due := Due{
		Consumer: e.Name, Subjects: subjects, Orphaned: e.NoHandlerGrace, Lease: e.Lease, Limit: limit, Suspect: suspectCrashes,
		Horizon: DuePoll, Cursors: &e.due.cursors,
	}
	for _, held := range e.leases.all() {
		due.Running = append(due.Running, held.ID)
	}
	taken, err := LeaseDueRows(ctx, e.DB, due)
	if err != nil {
		return nil, 0, err
	}
	for _, row := range taken.Rows {
		arrivals = append(arrivals, arrivalOf(row))
	}
	next, err = e.wake(ctx, taken)
	return arrivals, next, err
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
