package store

import (
	"context"
	"time"

	"github.com/semel/semel/internal/text"
)

// PurgeFailure is a purge whose last rounds have all failed.
type PurgeFailure struct {
	Name     string
	Since    time.Time
	Failures int
	Error    string
}

// RecordPurgeFailure counts one more failed round.
func (s *Store) RecordPurgeFailure(ctx context.Context, name string, failure error) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.purge_failures AS f (name, error) VALUES ($1::text, $2::text)
			ON CONFLICT (name) DO UPDATE SET last_at = now(), failures = f.failures + 1, error = excluded.error`,
			name, text.Clip(failure.Error(), MaxError))
	})
}

// ClearPurgeFailure records that a round has succeeded.
func (s *Store) ClearPurgeFailure(ctx context.Context, name string) error {
	return s.do(ctx, func(b *Batch) { b.queue(`DELETE FROM {schema}.purge_failures WHERE name = $1::text`, name) })
}

// FailingPurges lists the purges that have failed more than once in a row.
func (s *Store) FailingPurges(ctx context.Context) ([]PurgeFailure, error) {
	return collect[PurgeFailure](ctx, s, `SELECT name, since, failures, error FROM {schema}.purge_failures WHERE failures > 1 ORDER BY name`)
}
