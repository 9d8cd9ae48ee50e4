package task

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/upkeep"
)

// Backlog returns when the oldest message that a worker has yet to ack was
// stored, or zero if there is none.
type Backlog func(ctx context.Context) (time.Time, error)

// WorkerPurge purges the keys of a consumer that reads a stream, and all that hangs on
// them. It never passes the backlog.
func WorkerPurge(db *pg.DB, c schema.Consumer, backlog Backlog) upkeep.Purge {
	var s sweeper
	return upkeep.Purge{Name: "consumer " + c.Name, Keep: c.Retention, Growth: &db.Records, Delete: func(ctx context.Context, limit int) (int, error) {
		// An inbox of the same name takes purging over from a worker that is no longer seen.
		if err := schema.Register(ctx, db, c); err != nil {
			return 0, err
		}
		asked := time.Now()
		oldest, err := backlog(ctx)
		if err != nil {
			return 0, fmt.Errorf("ask the broker for the backlog: %w", err)
		}
		if oldest.IsZero() {
			oldest = asked // A duplicate may be stored before the purge gets to run.
		}
		return s.round(ctx, db, c, oldest, limit)
	}}
}

// InboxPurge is Worker for a consumer with no stream.
func InboxPurge(db *pg.DB, c schema.Consumer) upkeep.Purge {
	var s sweeper
	return upkeep.Purge{Name: "consumer " + c.Name, Keep: c.Retention, Delete: func(ctx context.Context, limit int) (int, error) {
		if err := schema.Register(ctx, db, c); err != nil {
			return 0, err
		}
		return s.round(ctx, db, c, time.Time{}, limit)
	}}
}

// sweepEvery is the longest time between two sweeps.
const sweepEvery = time.Hour

// sweeper keeps rounds from reading again the rows that are past their retention and still needed,
// such as those of tasks that wait for weeks. A round goes on from where the last one ended. Now and
// then a sweep starts from the oldest row, and finds those that have become free in another way
// than by the purge of their key.
type sweeper struct {
	// since is zero during a sweep, which goes on for as long as its rounds are full.
	since     time.Time
	nextSweep time.Time
	// halvings shrinks the rounds after one has run out of time. A key may have 100,000 events of progress.
	halvings int
}

func (s *sweeper) round(ctx context.Context, db *pg.DB, c schema.Consumer, backlog time.Time, limit int) (int, error) {
	if time.Now().After(s.nextSweep) {
		s.since = time.Time{}
	}
	size := max(limit>>s.halvings, 1)
	done, err := purgeRound{consumer: c, limit: size, backlog: backlog, since: s.since}.run(ctx, db)
	switch {
	case err != nil && ctx.Err() != nil && size > 1:
		s.halvings++
		return 0, err
	case err != nil:
		return done.most, err
	case done.most >= size:
		return max(done.most, limit), nil // There is more to do.
	}
	s.halvings = 0
	if s.since.IsZero() {
		if err := journal.WriteAbsent(ctx, db, c.Name); err != nil {
			return done.most, err
		}
		// A second for each key that has stayed, so that sweeps cost the same however many there are.
		stayed, err := countOverdue(ctx, db, c, int(sweepEvery.Seconds()))
		if err != nil {
			return done.most, err
		}
		s.nextSweep = time.Now().Add(min(c.Retention/4+time.Duration(stayed)*time.Second, sweepEvery))
	}
	s.since = done.until
	return done.most, nil
}
