package queue

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// observe reads the queue's gauges from Postgres at each collection, until stop.
func observe(db *pg.DB, t *telemetry.Telemetry) (stop func(), err error) {
	return t.ObserveQueue(func(ctx context.Context, consumer string) (level telemetry.QueueLevel, err error) {
		scopes, err := QueuedScopes(ctx, db, consumer, 1)
		if err != nil {
			return level, err
		}
		for _, s := range scopes {
			level.Tasks, level.Scopes, level.LargestScope, level.Oldest = s.Total, s.Scopes, s.Count, max(time.Since(s.TotalOldest), 0)
		}
		keys, err := BlockedKeys(ctx, db, consumer, 1)
		for _, k := range keys {
			level.BlockedKeys, level.Behind = k.Keys, k.TotalBehind
		}
		return level, err
	})
}
