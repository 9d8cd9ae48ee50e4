package task

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/upkeep"
)

// ReportEvery is how often a busy engine adds to the console's counts.
const ReportEvery = 5 * time.Second

// chores is the state of an engine's upkeep.
type chores struct {
	done, givenUp, duplicates, parked atomic.Int64

	// For an engine with no worker.
	busy    atomic.Bool
	calls   atomic.Int64
	lastRun atomic.Int64 // Unix nanoseconds
	purgeAt time.Time
}

// count leaves out a task that goes on by itself, which would count again at each try. A
// discard is counted from the audit, since a worker sees only some.
func (c *chores) count(r Result) {
	goesOn := r.State == schema.Retrying || r.State == schema.Waiting
	switch {
	case r.Outcome == Done && r.Ending == schema.Done:
		c.done.Add(1)
	case r.Outcome == Done && r.Ending != schema.Discarded:
		c.givenUp.Add(1)
	case r.Outcome == Duplicate:
		c.duplicates.Add(1)
	case r.recorded && r.Outcome.Stored() && !goesOn:
		c.parked.Add(1)
	}
}

// Report adds what has happened since the last call to the console's counts.
func (e *Engine) Report(ctx context.Context) error {
	done, duplicates, parked := e.chores.done.Swap(0), e.chores.duplicates.Swap(0), e.chores.parked.Swap(0)
	givenUp := e.chores.givenUp.Swap(0)
	if done+givenUp+duplicates+parked == 0 {
		return nil
	}
	ctx, cancel := e.Bounded(ctx)
	defer cancel()
	return addActivity(ctx, e.DB, e.Name, done, duplicates, parked, givenUp)
}

// Purger runs purges on the engine's schema.
func (e *Engine) Purger() upkeep.Purger {
	return upkeep.Purger{DB: e.DB, Logger: e.Logger, Telemetry: e.Telemetry}
}

// UpkeepInBackground reports and purges for an engine that has no Run to do it
// in. Call it on each use. It deletes faster than uses can add, and starts no more
// than one short goroutine at a time.
func (e *Engine) UpkeepInBackground(ctx context.Context) {
	const callsPerPurge = upkeep.PurgeBatch / 2
	c := &e.chores
	manyCalls := c.calls.Add(1) >= callsPerPurge
	overdue := time.Since(time.Unix(0, c.lastRun.Load())) > min(upkeep.PurgeEvery(e.Retention), ReportEvery)
	due := manyCalls || overdue
	if !due || !c.busy.CompareAndSwap(false, true) {
		return
	}
	c.calls.Store(0)
	c.lastRun.Store(time.Now().UnixNano())
	go func() {
		defer c.busy.Store(false)
		ctx := context.WithoutCancel(ctx)
		_ = e.Report(ctx) // The counts are for the console only.
		if manyCalls || time.Now().After(c.purgeAt) {
			rest := e.Purger().Round(ctx, InboxPurge(e.DB, schema.Consumer{Name: e.Name, Retention: e.Retention}))
			c.purgeAt = time.Now().Add(rest)
		}
	}()
}
