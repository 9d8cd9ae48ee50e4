package upkeep

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// PurgeBatch is the most rows that one round deletes from one table, unless rows are added very fast.
const PurgeBatch = 1000

const (
	roundTimeout  = 30 * time.Second
	recordTimeout = 5 * time.Second
	// restFactor leaves five sixths of a connection's time to tasks while a purge catches up.
	restFactor = 5
	// lead is how much faster than its process adds rows a purge deletes them, if need
	// be with no rest at all.
	lead = 1.25
)

// Purge is one thing to purge.
type Purge struct {
	// Name is what the log, the metrics and doctor call it.
	Name string
	// Keep is how long its rows are kept, which sets how often it runs.
	Keep time.Duration
	// Delete removes up to limit rows from each of its tables, and returns the largest number.
	Delete func(ctx context.Context, limit int) (int, error)
	// Growth, if set, counts the rows that this process adds to those tables.
	Growth *pg.Growth
	// Paused, if set, skips rounds during an outage that is reported elsewhere.
	Paused func() bool
}

// PurgeEvery is the time between rounds that find nothing more to do.
func PurgeEvery(keep time.Duration) time.Duration {
	return min(max(keep/4, 100*time.Millisecond), time.Minute)
}

// Purger runs purges on one schema. It paces the rounds, bounds them, and makes a purge
// that keeps failing visible.
type Purger struct {
	DB        *pg.DB
	Logger    *slog.Logger
	Telemetry *telemetry.Telemetry
}

// Run purges until ctx ends. The first round comes soon, so that a process which
// never lives long still purges.
func (p Purger) Run(ctx context.Context, job Purge) {
	pace.Repeat(ctx, min(PurgeEvery(job.Keep), time.Second), func() time.Duration { return p.Round(ctx, job) })
}

// Round deletes one batch, and returns how long to rest before the next.
func (p Purger) Round(ctx context.Context, job Purge) time.Duration {
	if job.Paused != nil && job.Paused() {
		return PurgeEvery(job.Keep)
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
		return PurgeEvery(job.Keep)
	}
	return restAfterFullRound(limit, time.Since(start), added)
}

// roundSize is a quarter of a second's new rows, since on a busy server a round's own
// round trips take long.
func roundSize(addedPerSecond float64) int {
	return int(min(max(addedPerSecond/4, PurgeBatch), 10*PurgeBatch))
}

func restAfterFullRound(deleted int, took time.Duration, addedPerSecond float64) time.Duration {
	keepingAhead := float64(deleted)/(lead*addedPerSecond) - took.Seconds() // Infinite if none are added.
	return time.Duration(max(min(restFactor*took.Seconds(), keepingAhead), 0) * float64(time.Second))
}

func (p Purger) record(ctx context.Context, job Purge, failure error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	if failure == nil {
		_ = clearPurgeFailure(ctx, p.DB, job.Name) // The next round clears it otherwise.
		return
	}
	p.Logger.Warn("semel: purging failed and will be tried again", "purge", job.Name, "error", failure)
	p.Telemetry.CountPurgeFailure(ctx, job.Name)
	_ = recordPurgeFailure(ctx, p.DB, job.Name, failure) // The log and the metric have it.
}
