package engine

import (
	"context"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
)

// TakeDue leases up to limit parked tasks that are due, on the subjects that a
// regular expression matches. It also says how soon another is due, or 0. A
// task that was set aside comes with no identity, as a new message does.
func (e *Engine) TakeDue(ctx context.Context, subjects string, limit int) (tasks []*Task, next time.Duration, err error) {
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	rows, next, err := e.Store.TakeDue(ctx, store.Due{
		Consumer: e.Name, Subjects: subjects, Orphaned: e.NoHandlerGrace, Lease: e.Lease, Limit: limit, Suspect: suspectCrashes,
		Running: e.keeper.tasks(),
	})
	for _, row := range rows {
		t := &Task{Message: row.Message, progress: row.Progress}
		if row.Aside {
			// It may have killed a process before it had a key to count that under.
			t.wasAside, t.progress = store.Lease{ID: row.ID, Token: row.Token}, store.Progress{Reason: row.Reason}
			if row.Crashes >= suspectCrashes {
				t.Deliveries = suspectDeliveries
			}
		} else {
			sent, _ := semel.FromHeader(row.Message.Header) // For the lineage only, which was checked on arrival.
			t.Identity = semel.Identity{Key: row.Key, Scope: row.Scope, Hop: row.Hop, Root: sent.Root, Parent: sent.Parent}
			t.token, t.leased = row.Token, true
		}
		tasks = append(tasks, t)
	}
	return tasks, next, err
}

// settleAside does for a row that was set aside what an ack or a nak does for a
// message. If this fails the row comes due again, and the inbox absorbs it.
func (e *Engine) settleAside(ctx context.Context, t *Task) {
	if t.wasAside.ID.IsZero() {
		return
	}
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	var err error
	if t.Outcome.Stored() {
		err = e.Store.DropAside(ctx, t.wasAside)
	} else {
		err = e.Store.Release(ctx, t.wasAside, 0, e.Lease/2)
	}
	if err != nil {
		e.Logger.Warn("semel: could not settle a message that was set aside; it will come due again", "error", err)
	}
}

// tasks returns the ids of the tasks whose leases are being kept.
func (k *keeper) tasks() []store.ID {
	k.mu.Lock()
	defer k.mu.Unlock()
	ids := make([]store.ID, 0, len(k.leases))
	for lease := range k.leases {
		ids = append(ids, lease.ID)
	}
	return ids
}
