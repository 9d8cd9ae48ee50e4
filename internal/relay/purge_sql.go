package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// SetKeep records how long a consumer's sent messages are kept, for every relay on the schema.
// The empty sender stands for all that have no setting, and a keep of 0 removes the setting.
func SetKeep(ctx context.Context, db *pg.DB, sender string, keep time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		if keep == 0 {
			b.Queue(`DELETE FROM {schema}.relay_keeps WHERE sender = $1::text`, sender)
			return
		}
		b.Queue(`INSERT INTO {schema}.relay_keeps VALUES ($1::text, $2::interval) ON CONFLICT (sender) DO UPDATE SET keep = excluded.keep`, sender, keep)
	})
}

// generalKeep has DefaultKeepSent in $1.
const generalKeep = `coalesce((SELECT keep FROM {schema}.relay_keeps WHERE sender = ''), $1::interval)`

// readKeeps lists the different times for which messages are kept.
func readKeeps(ctx context.Context, db *pg.DB) (keeps []time.Duration, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT keep FROM {schema}.relay_keeps UNION SELECT `+generalKeep, DefaultKeepSent).Query(func(rows pgx.Rows) (err error) {
			keeps, err = pgx.CollectRows(rows, pgx.RowTo[time.Duration])
			return err
		})
	})
	return keeps, err
}

// purgeSent deletes up to limit of the messages that are kept for keep and have had it, of
// those written since from. next is how far it has looked.
func purgeSent(ctx context.Context, db *pg.DB, keep time.Duration, from time.Time, limit int) (deleted int, next time.Time, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`WITH purged AS (DELETE FROM {schema}.relay_sent WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.relay_sent
				WHERE created_at >= coalesce($3::timestamptz, '-infinity') AND created_at < now() - $2::interval AND sent_at < now() - $2::interval
					AND CASE WHEN consumer = ANY (ARRAY(SELECT sender FROM {schema}.relay_keeps))
						THEN consumer = ANY (ARRAY(SELECT sender FROM {schema}.relay_keeps WHERE keep = $2::interval))
						ELSE `+generalKeep+` = $2::interval END
				ORDER BY created_at LIMIT $4::int FOR UPDATE SKIP LOCKED)) RETURNING created_at)
			SELECT count(*), CASE WHEN count(*) = $4::int THEN max(created_at) ELSE now() - $2::interval - interval '1 minute' END FROM purged`,
			DefaultKeepSent, keep, pg.TimeArg(from), limit).QueryRow(func(row pgx.Row) error { return row.Scan(&deleted, &next) })
	})
	return deleted, next, err
}
