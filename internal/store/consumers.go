package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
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
			ON CONFLICT (name) DO UPDATE SET stream = excluded.stream, durable = excluded.durable, retention = excluded.retention, seen_at = now()
			WHERE excluded.stream <> '' OR c.stream = ''`, c.Name, c.Stream, c.Durable, c.Retention)
	})
}

// settled is true of a row t whose key has no unresolved task, in any
// consumer, no unsent message and no open effect, which is all that shows of an
// unresolved operation in a program with no worker.
const settled = `NOT EXISTS (SELECT FROM {schema}.pending p WHERE p.key = t.key AND p.scope = t.scope OFFSET 0)
	AND NOT EXISTS (SELECT FROM {schema}.effects e WHERE e.key = t.key AND e.scope = t.scope
		AND e.state || '' IN ('calling', 'unknown', 'held', 'undoing') OFFSET 0)
	AND (t.scope, t.key) NOT IN (SELECT scope, parent FROM {schema}.outbox)
	AND (t.scope, t.key) NOT IN (SELECT scope, key FROM {schema}.outbox)`

// Purge deletes up to limit rows from each of a consumer's tables, and returns
// the largest number. It keeps the keys of messages stored at or after backlog,
// if that is set, so that the watermark stays behind them. The consumer must be
// registered. One with no stream leaves purging to a worker of the same name.
func (s *Store) Purge(ctx context.Context, c Consumer, backlog time.Time, limit int) (deleted int, err error) {
	if c.Stream == "" {
		// Only a worker knows its backlog, and its retention may be the longer one.
		var hasWorker bool
		err = s.do(ctx, func(b *Batch) {
			b.queue(`SELECT EXISTS (SELECT FROM {schema}.consumers WHERE name = $1::text AND stream <> '')`, c.Name).
				QueryRow(func(row pgx.Row) error { return row.Scan(&hasWorker) })
		})
		if err != nil || hasWorker {
			return 0, err
		}
	}
	// What hangs on a key stays for as long as any inbox knows the key.
	forgotten := settled + ` AND NOT EXISTS (SELECT FROM {schema}.keys k WHERE ` + keyRange("k.id", "t.key") +
		` AND k.key = t.key AND k.scope = t.scope OFFSET 0)`
	expire := func(b *Batch, table, age, condition string) {
		b.queue(`DELETE FROM {schema}.`+table+` WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.`+table+` t
			WHERE consumer = $1::text AND `+age+` < now() - $2::interval AND `+condition+`
			ORDER BY `+age+` LIMIT $3::int FOR UPDATE OF t SKIP LOCKED))`, c.Name, c.Retention, limit).Exec(most(&deleted))
	}
	err = s.do(ctx, func(b *Batch) {
		// A request whose process died, and whose caller never came back.
		b.queue(`WITH stale AS (DELETE FROM {schema}.keys WHERE id = ANY (ARRAY(
				SELECT k.id FROM {schema}.pending t JOIN {schema}.keys k USING (id)
				WHERE t.consumer = $1::text AND t.due_at < now() - $2::interval AND t.envelope IS NULL
				LIMIT $3::int FOR UPDATE SKIP LOCKED)) RETURNING id)
			DELETE FROM {schema}.pending WHERE id = ANY (ARRAY(SELECT id FROM stale))`, c.Name, c.Retention, limit)
		b.queue(`WITH purged AS (DELETE FROM {schema}.keys WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.keys t
				WHERE consumer = $1::text AND last_seen < least(now() - $2::interval, $4::timestamptz) AND outcome IS NOT NULL
					AND NOT EXISTS (SELECT FROM {schema}.pending p WHERE p.key = t.key AND p.scope = t.scope OFFSET 0)
				ORDER BY last_seen LIMIT $3::int FOR UPDATE OF t SKIP LOCKED)) RETURNING last_seen),
			newest AS (SELECT max(last_seen) AS at, count(*) AS n FROM purged),
			advanced AS (UPDATE {schema}.consumers SET watermark = greatest(watermark, newest.at) FROM newest
				WHERE name = $1::text AND newest.n > 0)
			SELECT n FROM newest`, c.Name, c.Retention, limit, timeArg(backlog)).
			QueryRow(func(row pgx.Row) error { return row.Scan(&deleted) })
	})
	if err != nil {
		return 0, err
	}
	err = s.do(ctx, func(b *Batch) {
		expire(b, "effects", "created_at", `updated_at < now() - $2::interval AND state IN ('done', 'failed', 'rejected', 'undone')
			AND coalesce(guard_until < now(), true) AND `+forgotten)
		expire(b, "memos", "created_at", forgotten)
		expire(b, "attempts", "at", forgotten)
		b.queue(`DELETE FROM {schema}.activity WHERE consumer = $1::text AND minute < now() - interval '8 days'`, c.Name)
	})
	return deleted, err
}

// most raises n to the number of rows that a statement changed.
func most(n *int) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*n = max(*n, int(tag.RowsAffected()))
		return nil
	}
}
