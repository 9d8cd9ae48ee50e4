package history

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// retire keeps the former consumer from starting again, unless it has leftovers.
func (s *Start) retire(ctx context.Context) (left leftovers, err error) {
	err = s.do(ctx, func(b *pg.Batch) {
		b.Queue(`WITH leftovers AS (SELECT
				(SELECT count(*) FROM {schema}.upkeep_copies WHERE consumer = $1::text AND alive_until > now()) AS copies,
				(SELECT count(*) FROM {schema}.task_pending WHERE consumer = $1::text) +
					(SELECT count(*) FROM {schema}.queued_intake WHERE consumer = $1::text) AS unfinished,
				EXISTS (SELECT FROM {schema}.recovery_losses WHERE consumer = $1::text AND recovered_at IS NULL) AS alarmed),
			retired AS (UPDATE {schema}.task_consumers SET renamed_to = $2::text FROM leftovers
				WHERE name = $1::text AND copies + unfinished = 0 AND NOT alarmed)
			SELECT * FROM leftovers`, s.FormerName, s.Name).
			QueryRow(func(row pgx.Row) error { return row.Scan(&left.copies, &left.unfinished, &left.alarmed) })
	})
	return left, err
}

// keyPlace is a key's place in the order of age.
type keyPlace struct {
	lastSeen time.Time
	id       pg.ID
}

// copyKeys copies the keys after a place, and moves it. They are not moved, since an inbox may have the old name too.
func (s *Start) copyKeys(ctx context.Context, after *keyPlace) (more bool, err error) {
	const batch = 2000
	var oldIDs, newIDs []pg.ID
	err = s.do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT last_seen, id, scope, key, hop FROM {schema}.task_keys
			WHERE consumer = $1::text AND last_seen >= coalesce($2::timestamptz, '-infinity') AND coalesce((last_seen, id) > ($2::timestamptz, $3::uuid), true)
			ORDER BY last_seen, id LIMIT $4::int`, s.FormerName, pg.TimeArg(after.lastSeen), after.id.Arg(), batch), func(rows pgx.Rows) error {
			var task semel.Identity
			err := rows.Scan(&after.lastSeen, &after.id, &task.Scope, &task.Key, &task.Hop)
			oldIDs, newIDs = append(oldIDs, after.id), append(newIDs, schema.TaskID(s.Name, task))
			return err
		})
	})
	if err != nil {
		return false, err
	}
	return len(oldIDs) == batch, s.do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.task_keys SELECT renamed.* FROM unnest($1::uuid[], $2::uuid[]) AS r(old_id, new_id),
				LATERAL (SELECT k FROM {schema}.task_keys k WHERE id = r.old_id OFFSET 0) former,
				jsonb_populate_record(former.k, jsonb_build_object('id', r.new_id, 'consumer', $3::text)) renamed
			ON CONFLICT (id) DO NOTHING`, pg.IDArgs(oldIDs), pg.IDArgs(newIDs), s.Name)
	})
}

// inherit takes over the rest, and returns the former consumer's last beat. That consumer is
// left with no stream and off the roster, so that no signal, cancel or recovery waits for it.
func (s *Start) inherit(ctx context.Context, former record) (acked uint64, streamSeen int64, err error) {
	err = s.do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.task_consumers AS c (name, stream, durable, retention, watermark, filter)
			SELECT $2::text, $3::text, $4::text, $5::interval, watermark, $6::text[] FROM {schema}.task_consumers WHERE name = $1::text
			ON CONFLICT (name) DO UPDATE SET watermark = greatest(c.watermark, excluded.watermark), filter = coalesce(c.filter, excluded.filter),
				renamed_to = NULL, renamed_at = NULL`, former.Name, s.Name, s.Stream, s.Durable, s.Retention, former.Filter)
		b.Queue(`UPDATE {schema}.task_pauses p SET applies_to = $2::text WHERE applies_to = $1::text
			AND NOT EXISTS (SELECT FROM {schema}.task_pauses WHERE kind = p.kind AND applies_to = $2::text AND name = p.name)`, former.Name, s.Name)
		b.Queue(`INSERT INTO {schema}.task_routes AS r (consumer, subject, pattern, added_at, dropped_at)
			SELECT $2::text, subject, pattern, added_at, coalesce(dropped_at, now()) FROM {schema}.task_routes WHERE consumer = $1::text
			ON CONFLICT (consumer, subject) DO UPDATE SET added_at = least(r.added_at, excluded.added_at)`, former.Name, s.Name)
		b.Queue(`DELETE FROM {schema}.task_routes WHERE consumer = $1::text`, former.Name)
		b.Queue(`UPDATE {schema}.task_roster SET consumers = array_remove(consumers, $1::text), hooked = array_remove(hooked, $1::text)`, former.Name)
		b.Queue(`UPDATE {schema}.task_consumers SET stream = '', durable = '', renamed_at = now() WHERE name = $1::text`, former.Name)
		pg.Each(b.Queue(`SELECT acked_through, stream_seen FROM {schema}.recovery_beats WHERE consumer = $1::text`, former.Name),
			func(rows pgx.Rows) error { return rows.Scan(&acked, &streamSeen) })
	})
	return acked, streamSeen, err
}
