package upkeep

import (
	"context"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// PurgeFailure is a purge whose last rounds have all failed.
type PurgeFailure struct {
	Name     string
	Since    time.Time
	Failures int
	Error    string
}

// recordPurgeFailure counts one more failed round.
func recordPurgeFailure(ctx context.Context, db *pg.DB, name string, failure error) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.upkeep_failures AS f (name, error) VALUES ($1::text, $2::text)
			ON CONFLICT (name) DO UPDATE SET last_at = now(), failures = f.failures + 1, error = excluded.error`,
			name, text.Clip(failure.Error(), schema.MaxError))
	})
}

// clearPurgeFailure records that a round has succeeded.
func clearPurgeFailure(ctx context.Context, db *pg.DB, name string) error {
	return db.Do(ctx, func(b *pg.Batch) { b.Queue(`DELETE FROM {schema}.upkeep_failures WHERE name = $1::text`, name) })
}

// FailingPurges lists the purges that have failed more than once in a row.
func FailingPurges(ctx context.Context, db *pg.DB) ([]PurgeFailure, error) {
	return pg.Collect[PurgeFailure](ctx, db, `SELECT name, since, failures, error FROM {schema}.upkeep_failures WHERE failures > 1 ORDER BY name`)
}
