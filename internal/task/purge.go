package task

import (
	"context"
	"fmt"
	"time"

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
		return PurgeRound(ctx, db, c, oldest, limit)
	}}
}

// InboxPurge is Worker for a consumer with no stream.
func InboxPurge(db *pg.DB, c schema.Consumer) upkeep.Purge {
	return upkeep.Purge{Name: "consumer " + c.Name, Keep: c.Retention, Delete: func(ctx context.Context, limit int) (int, error) {
		if err := schema.Register(ctx, db, c); err != nil {
			return 0, err
		}
		return PurgeRound(ctx, db, c, time.Time{}, limit)
	}}
}
