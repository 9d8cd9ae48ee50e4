package schema

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
)

// Consumer is an inbox's name and settings, as operators see them.
type Consumer struct {
	Name, Stream, Durable string
	Retention             time.Duration
}

// Register records that a consumer is in use. One with no stream leaves in
// place what a worker of the same name has recorded.
func Register(ctx context.Context, db *pg.DB, c Consumer) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.task_consumers AS c (name, stream, durable, retention) VALUES ($1::text, $2::text, $3::text, $4::interval)
			ON CONFLICT (name) DO UPDATE SET stream = excluded.stream, durable = excluded.durable, retention = excluded.retention, seen_at = now()
			WHERE excluded.stream <> '' OR c.stream = ''`, c.Name, c.Stream, c.Durable, c.Retention)
	})
}

// ReadConsumers lists the inboxes by name.
func ReadConsumers(ctx context.Context, db *pg.DB) ([]Consumer, error) {
	return pg.Collect[Consumer](ctx, db, `SELECT name, stream, durable, retention FROM {schema}.task_consumers ORDER BY name`)
}
