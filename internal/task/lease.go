package task

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// lease is a task's committed hold on its key.
type lease struct {
	schema.Lease
	// ctx ends if the lease is lost.
	ctx  context.Context
	lose context.CancelCauseFunc
	// confirmed is when Postgres was last asked for a renewal that it gave.
	confirmed time.Time
	// endTurn, if set, lets the next suspect run.
	releaseSuspect func()
}

// context is the one that the task's code runs under.
func (t *task) context(ctx context.Context) context.Context {
	if t.lease != nil {
		return t.lease.ctx
	}
	return ctx
}

// takeLeases gives a lease to each task that has its key.
func (tr *transaction) takeLeases(context.Context) *failure {
	tr.leasing = true
	for _, t := range tr.tasks {
		if t.hasKey && t.handler.Long == nil && t.key.Fresh {
			t.progress.Crashes = suspectCrashes - 1 // It asks for a lease because it may have crashed.
		}
	}
	return nil
}

// putLeases is the closing batch of takeLeases.
func (tr *transaction) putLeases() *pg.Batch {
	b := tr.e.DB.ByIndex()
	tr.answerRepeatedChildren(b)
	var writes []*PendingWrite
	var keys []journal.TaskKey
	for _, t := range tr.tasks {
		if t.result.Outcome == Busy {
			uncount(b, &t.key) // Alone, it would have been rolled back.
		}
		if !t.hasKey {
			continue
		}
		row := t.pending(schema.Running, t.progress)
		row.Token, row.DueIn = t.token, tr.e.Lease
		if row.Crashes < suspectCrashes {
			row.Crashes++ // Any other end of the run overwrites this.
		}
		keys, writes = append(keys, journal.TaskKey{ID: row.ID, Key: row.Key}), append(writes, &PendingWrite{Pending: row, Over: t.replaces, From: t.queuedRow()})
	}
	if len(keys) == 0 {
		return b
	}
	writePending(b, tr.e.Name, writes...)
	journal.FindRecorded(b, keys, func(recorded map[pg.ID]bool) {
		for _, t := range tr.tasks {
			t.unrecorded = t.key.Fresh && !recorded[t.id]
		}
	})
	return b
}

// endLeases adds to a closing batch what ends the leases of the tasks that have run.
func (tr *transaction) endLeases(b *pg.Batch) {
	var leases []schema.Lease
	var withEffects []journal.Holder
	for _, t := range tr.tasks {
		if t.key.Fresh && t.result.Outcome == Busy {
			forgetKey(b, t.id) // Postgres has lost its lease and its key. Alone, the new claim would have been rolled back.
		}
		if t.lease == nil || t.run == nil {
			continue
		}
		leases = append(leases, t.lease.Lease)
		if t.handler.Long != nil && !t.mustEnd() && !t.expiry.hasPassed() {
			withEffects = append(withEffects, journal.Holder{Lease: t.lease.Lease, Consumer: tr.e.Name, Identity: t.Identity})
		}
	}
	if len(withEffects) > 0 {
		journal.RequireSettled(b, withEffects)
	}
	if len(leases) > 0 {
		endLeases(b, leases...)
	}
}

// leases is those that an engine holds. One statement renews them all, from a
// goroutine that runs only while there are some.
type leases struct {
	mu   sync.Mutex
	held map[schema.Lease]*lease
	stop context.CancelFunc
}

// keepLease renews the task's lease until dropLease.
func (e *Engine) keepLease(ctx context.Context, t *task) {
	t.lease = &lease{Lease: schema.Lease{ID: t.id, Token: t.token}, confirmed: time.Now()}
	t.lease.ctx, t.lease.lose = context.WithCancelCause(ctx)
	l := &e.leases
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.held) == 0 {
		var renewing context.Context
		renewing, l.stop = context.WithCancel(context.Background())
		l.held = map[schema.Lease]*lease{}
		go pace.Every(renewing, e.Lease/4, e.renew)
	}
	l.held[t.lease.Lease] = t.lease
}

func (e *Engine) dropLease(t *task) {
	if t.lease == nil {
		return
	}
	t.lease.lose(nil)
	if t.lease.releaseSuspect != nil {
		t.lease.releaseSuspect()
	}
	l := &e.leases
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, t.lease.Lease)
	if len(l.held) == 0 {
		l.stop()
	}
}

func (l *leases) all() []schema.Lease {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.held))
}

func (e *Engine) renew() {
	l := &e.leases
	asked, renewing := time.Now(), l.all()
	ctx, cancel := context.WithTimeout(context.Background(), max(e.Lease/2, time.Second))
	defer cancel()
	stopped, err := RenewLeases(ctx, e.DB, renewing, e.Lease)

	l.mu.Lock()
	defer l.mu.Unlock()
	lapsed := 0
	for _, id := range renewing {
		lost, mustStop := stopped[id]
		switch held := l.held[id]; {
		case held == nil || held.ctx.Err() != nil:
		case lost:
			held.lose(journal.ErrLeaseLost)
		case mustStop:
			held.lose(ErrCancelled)
		case err == nil:
			held.confirmed = asked
		case time.Since(held.confirmed) > e.Lease:
			held.lose(journal.ErrLeaseLost)
			lapsed++
		}
	}
	if lapsed > 0 {
		e.Logger.Error("semel: leases could not be renewed, so their tasks are interrupted", "tasks", lapsed, "error", err)
	}
}
