package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/semel/semel/internal/store"
)

const (
	// PurgeBatch is the most rows that one purge deletes from one table.
	PurgeBatch = 1000
	// ReportEvery is how often a busy engine adds to the console's counts.
	ReportEvery = 5 * time.Second
)

// chores is the state of an engine's upkeep.
type chores struct {
	done, duplicates, parked atomic.Int64

	// For an engine with no worker.
	busy       atomic.Bool
	calls      atomic.Int64
	ran        atomic.Int64 // Unix nanoseconds
	registered time.Time
	purged     time.Time
}

func (c *chores) count(t *Task) {
	switch {
	case t.Outcome == Done:
		c.done.Add(1)
	case t.Outcome == Duplicate:
		c.duplicates.Add(1)
	case t.announced && t.Outcome.Stored():
		c.parked.Add(1)
	}
}

// Report adds what has happened since the last call to the console's counts.
func (e *Engine) Report(ctx context.Context) error {
	done, duplicates, parked := e.chores.done.Swap(0), e.chores.duplicates.Swap(0), e.chores.parked.Swap(0)
	if done+duplicates+parked == 0 {
		return nil
	}
	ctx, cancel := e.Bounded(ctx)
	defer cancel()
	return e.Store.AddActivity(ctx, e.Name, done, duplicates, parked)
}

// PurgeEvery is the time between purges that find nothing more to do.
func PurgeEvery(retention time.Duration) time.Duration {
	return min(max(retention/4, 100*time.Millisecond), time.Minute)
}

// ChoresInBackground keeps an engine tidy that has no Run to do it in. Call it
// on each use. It deletes faster than uses can add, and starts no more than one
// short goroutine at a time.
func (e *Engine) ChoresInBackground(ctx context.Context) {
	c := &e.chores
	every := PurgeEvery(e.Retention)
	due := c.calls.Add(1) >= PurgeBatch/2 || time.Since(time.Unix(0, c.ran.Load())) > min(every, ReportEvery)
	if !due || !c.busy.CompareAndSwap(false, true) {
		return
	}
	crowded := c.calls.Swap(0) >= PurgeBatch/2
	c.ran.Store(time.Now().UnixNano())
	go func() {
		defer c.busy.Store(false)
		ctx, cancel := e.Detached(ctx)
		defer cancel()
		self := store.Consumer{Name: e.Name, Retention: e.Retention}
		err := e.Report(ctx)
		if err == nil && time.Since(c.registered) > time.Minute {
			if err = e.Store.Register(ctx, self); err == nil {
				c.registered = time.Now()
			}
		}
		if err == nil && (crowded || time.Since(c.purged) > every) {
			var deleted int
			if deleted, err = e.Store.Purge(ctx, self, time.Time{}, PurgeBatch); deleted < PurgeBatch {
				c.purged = time.Now()
			}
		}
		// A short program may close its pool while this runs.
		if err != nil && !errors.Is(err, puddle.ErrClosedPool) && !errors.Is(err, context.Canceled) {
			e.Logger.Warn("semel: upkeep failed and will be tried again", "error", err)
		}
	}()
}

// PurgeRest is the wait after a purge. While there is more to delete, purging
// takes a sixth of one connection's time, so that it slows tasks little.
func PurgeRest(retention time.Duration, deleted int, took time.Duration) time.Duration {
	if deleted >= PurgeBatch {
		return 5 * took
	}
	return PurgeEvery(retention)
}
