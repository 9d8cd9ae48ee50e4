package upkeep

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// Observe reads the gauges from Postgres at each collection, until stop.
func Observe(db *pg.DB, t *telemetry.Telemetry) (stop func(), err error) {
	return t.Observe(func(ctx context.Context, consumer string) ([]telemetry.Level, error) {
		return levels(ctx, db, consumer)
	})
}

// levels measures a consumer's unfinished tasks and unknown effects, and the
// whole outbox. Messages that are delayed on purpose do not count.
func levels(ctx context.Context, db *pg.DB, consumer string) ([]telemetry.Level, error) {
	return pg.Collect[telemetry.Level](ctx, db, `
		SELECT 'task', state, reason, count(*), now() - min(`+schema.ParkedSince+`) FROM {schema}.task_pending v
			WHERE consumer = $1::text AND state NOT IN ('running', 'queued') GROUP BY state, reason
		UNION ALL SELECT 'effect', 'unknown', '', count(*), coalesce(now() - min(created_at), '0') FROM {schema}.journal_effects
			WHERE consumer = $1::text AND (state = 'unknown' OR state = 'calling' AND deadline < now()) AND NOT `+schema.IsSaidAbsent+`
		UNION ALL SELECT 'outbox', '', '', count(*), coalesce(now() - min(not_before), '0') FROM {schema}.relay_unsent o
			WHERE not_before <= now()`, consumer)
}
