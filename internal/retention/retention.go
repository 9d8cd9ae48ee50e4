// Package retention is the one loop that purges: it paces the rounds, bounds
// them, and makes a purge that keeps failing visible. What a round deletes is in
// the store's purge.go.
package retention

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/telemetry"
)

// Batch is the most rows that one round deletes from one table, unless rows are added very fast.
const Batch = 1000

const (
	roundTimeout  = 30 * time.Second
	recordTimeout = 5 * time.Second
	// restFactor leaves five sixths of a connection's time to tasks while a purge catches up.
	restFactor = 5
	// lead is how much faster than its process adds rows a purge deletes them, if need
	// be with no rest at all.
	lead = 1.25
)

// Job is one thing to purge.
type Job struct {
	// Name is what the log, the metrics and doctor call it.
	Name string
	// Keep is how long its rows are kept, which sets how often it runs.
	Keep time.Duration
	// Delete removes up to limit rows from each of its tables, and returns the largest number.
	Delete func(ctx context.Context, limit int) (int, error)
	// Growth, if set, counts the rows that this process adds to those tables.
	Growth *store.Growth
	// Paused, if set, skips rounds during an outage that is reported elsewhere.
	Paused func() bool
}

// Every is the time between rounds that find nothing more to do.
func Every(keep time.Duration) time.Duration {
	return min(max(keep/4, 100*time.Millisecond), time.Minute)
}

// Purger runs jobs on one schema.
type Purger struct {
	Store     *store.Store
	Logger    *slog.Logger
	Telemetry *telemetry.Telemetry
}

// Run purges until ctx ends. The first round comes soon, so that a process which
// never lives long still purges.
func (p Purger) Run(ctx context.Context, job Job) {
	wait := min(Every(job.Keep), time.Second)
	for pace.Sleep(ctx, wait) {
		wait = p.Round(ctx, job)
	}
}

// Round deletes one batch, and returns how long to rest before the next.
func (p Purger) Round(ctx context.Context, job Job) time.Duration {
	if job.Paused != nil && job.Paused() {
		return Every(job.Keep)
	}
	start := time.Now()
	// Cancelling a statement would destroy its connection, so a round runs to its end.
	round, cancel := context.WithTimeout(context.WithoutCancel(ctx), roundTimeout)
	defer cancel()
	var added float64
	if job.Growth != nil {
		added = job.Growth.PerSecond()
	}
	limit := roundSize(added)
	deleted, err := job.Delete(round, limit)
	shuttingDown := ctx.Err() != nil || errors.Is(err, puddle.ErrClosedPool)
	if !shuttingDown {
		p.record(ctx, job, err)
	}
	if err != nil || deleted < limit {
		return Every(job.Keep)
	}
	return restAfterFullRound(limit, time.Since(start), added)
}

// roundSize is a quarter of a second's new rows, since on a busy server a round's own
// round trips take long.
func roundSize(addedPerSecond float64) int { return int(min(max(addedPerSecond/4, Batch), 10*Batch)) }

func restAfterFullRound(deleted int, took time.Duration, addedPerSecond float64) time.Duration {
	keepingAhead := float64(deleted)/(lead*addedPerSecond) - took.Seconds() // Infinite if none are added.
	return time.Duration(max(min(restFactor*took.Seconds(), keepingAhead), 0) * float64(time.Second))
}

func (p Purger) record(ctx context.Context, job Job, failure error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	if failure == nil {
		_ = p.Store.ClearPurgeFailure(ctx, job.Name) // The next round clears it otherwise.
		return
	}
	p.Logger.Warn("semel: purging failed and will be tried again", "purge", job.Name, "error", failure)
	p.Telemetry.CountPurgeFailure(ctx, job.Name)
	_ = p.Store.RecordPurgeFailure(ctx, job.Name, failure) // The log and the metric have it.
}
