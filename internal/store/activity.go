package store

import (
	"context"
	"time"
)

// AddActivity adds to a consumer's counts for this minute.
func (s *Store) AddActivity(ctx context.Context, consumer string, done, duplicates, parked int64) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.activity AS a VALUES ($1::text, date_trunc('minute', now()), $2::bigint, $3::bigint, $4::bigint)
			ON CONFLICT (consumer, minute) DO UPDATE SET done = a.done + excluded.done,
				duplicates = a.duplicates + excluded.duplicates, parked = a.parked + excluded.parked`,
			consumer, done, duplicates, parked)
	})
}

// Level is how many rows wait in one way, and for how long the oldest has.
type Level struct {
	// Kind is "task", "effect" or "outbox".
	Kind          string
	State, Reason string
	Count         int64
	Oldest        time.Duration
}

// Levels measures a consumer's unfinished tasks and unknown effects, and the
// whole outbox. Messages that are delayed on purpose do not count.
func (s *Store) Levels(ctx context.Context, consumer string) ([]Level, error) {
	return collect[Level](ctx, s, `
		SELECT 'task', state, reason, count(*), now() - min(`+parkedSince+`) FROM {schema}.pending v
			WHERE consumer = $1::text AND state <> 'running' GROUP BY state, reason
		UNION ALL SELECT 'effect', 'unknown', '', count(*), coalesce(now() - min(created_at), '0') FROM {schema}.effects
			WHERE consumer = $1::text AND (state = 'unknown' OR state = 'calling' AND deadline < now())
		UNION ALL SELECT 'outbox', '', '', count(*), coalesce(now() - min(not_before), '0') FROM `+unsentMessages+` o
			WHERE not_before <= now()`, consumer)
}
