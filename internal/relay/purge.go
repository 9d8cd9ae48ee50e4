package relay

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/upkeep"
)

// SentPurge purges the messages that were sent longer ago than keep.
func SentPurge(db *pg.DB, keep time.Duration) upkeep.Purge {
	return upkeep.Purge{Name: "sent messages", Keep: keep, Growth: &db.Messages, Delete: func(ctx context.Context, limit int) (int, error) {
		return purgeSent(ctx, db, keep, limit)
	}}
}

// purgeSent deletes up to limit messages sent longer ago than keep.
func purgeSent(ctx context.Context, db *pg.DB, keep time.Duration, limit int) (deleted int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`DELETE FROM {schema}.relay_sent WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.relay_sent WHERE created_at < now() - $1::interval AND sent_at < now() - $1::interval
			ORDER BY created_at LIMIT $2::int FOR UPDATE SKIP LOCKED))`, keep, limit).Exec(pg.Most(&deleted))
	})
	return deleted, err
}
