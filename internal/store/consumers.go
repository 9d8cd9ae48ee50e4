package store

import (
	"context"
	"time"
)

// Consumer is an inbox's name and settings, as operators see them.
type Consumer struct {
	Name, Stream, Durable string
	Retention             time.Duration
}

// Register records that a consumer is in use. One with no stream leaves in
// place what a worker of the same name has recorded.
func (s *Store) Register(ctx context.Context, c Consumer) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.consumers AS c (name, stream, durable, retention) VALUES ($1::text, $2::text, $3::text, $4::interval)
			ON CONFLICT (name) DO UPDATE SET stream = excluded.stream, durable = excluded.durable, retention = excluded.retention, seen_at = now(),
				watermark = greatest(c.watermark, c.return_watermark)
			WHERE excluded.stream <> '' OR c.stream = ''`, c.Name, c.Stream, c.Durable, c.Retention)
	})
}
