package task

import (
	"context"

	"github.com/semel/semel/internal/pg"
)

// addActivity adds to a consumer's counts for this minute.
func addActivity(ctx context.Context, db *pg.DB, consumer string, done, duplicates, parked, givenUp int64) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.task_activity AS a VALUES ($1::text, date_trunc('minute', now()), $2::bigint, $3::bigint, $4::bigint, $5::bigint)
			ON CONFLICT (consumer, minute) DO UPDATE SET done = a.done + excluded.done,
				duplicates = a.duplicates + excluded.duplicates, parked = a.parked + excluded.parked, given_up = a.given_up + excluded.given_up`,
			consumer, done, duplicates, parked, givenUp)
	})
}
