package history

import (
	"context"
	"database/sql/driver"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

func (s *Start) do(ctx context.Context, fill func(*pg.Batch)) error {
	ctx, cancel := s.Bounded(ctx)
	defer cancel()
	return s.DB.Do(ctx, fill)
}

// since is the microseconds from its start until pgx sends the statement, and so counts the wait for a connection.
type since struct{ start time.Time }

// Value reads the clock.
func (s since) Value() (driver.Value, error) { return time.Since(s.start).Microseconds(), nil }

// read has every consumer, by name. A key's last_seen is never before its message was stored,
// and the watermark stands for the keys that are purged.
func (s *Start) read(ctx context.Context) (map[string]record, error) {
	all := map[string]record{}
	return all, s.do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT now() - $1::bigint * interval '1 microsecond'`, since{s.Began}).QueryRow(func(row pgx.Row) error { return row.Scan(&s.began) })
		pg.Each(b.Queue(`SELECT name, stream, durable, filter, alongside, coalesce(renamed_to, ''), renamed_at IS NOT NULL, started_at, coalesce(adopted_at, 0),
			greatest(watermark, (SELECT max(last_seen) FROM {schema}.task_keys WHERE consumer = c.name)) FROM {schema}.task_consumers c`),
			func(rows pgx.Rows) error {
				r := record{routes: routes{}}
				err := rows.Scan(&r.Name, &r.Stream, &r.Durable, &r.Filter, &r.Alongside, &r.RenamedTo, &r.Renamed, pg.NullTime(&r.Started), &r.AdoptedAt,
					pg.NullTime(&r.Worked))
				all[r.Name] = r
				return err
			})
		pg.Each(b.Queue(`SELECT consumer, subject, added_at FROM {schema}.task_routes`), func(rows pgx.Rows) error {
			var consumer, pattern string
			var added time.Time
			err := rows.Scan(&consumer, &pattern, &added)
			if r, known := all[consumer]; known {
				r.routes[pattern] = added
			}
			return err
		})
	})
}

// settle records the consumer's settings. At its first start it also records the durable's
// filter, before that is widened, and which handlers are not new.
func (s *Start) settle(ctx context.Context, original []string) error {
	return s.do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.task_routes SET added_at = $3::timestamptz WHERE consumer = $1::text AND subject = ANY ($2::text[])
			AND (SELECT filter IS NULL FROM {schema}.task_consumers WHERE name = $1::text)`, s.Name, original, pg.TimeArg(always))
		b.Queue(`UPDATE {schema}.task_consumers SET filter = coalesce(filter, $2::text[]), alongside = coalesce($3::text[], '{}'),
			started_at = CASE WHEN filter IS NULL AND $4::boolean THEN now() ELSE started_at END,
			adopted_at = CASE WHEN $5::boolean THEN $6::bigint ELSE adopted_at END WHERE name = $1::text`,
			s.Name, s.durable.Filter, s.Alongside, s.isNew, s.durable.Foreign, s.durable.StreamSeen.UnixNano())
	})
}

func (s *Start) recordFilter(ctx context.Context, filter []string) error {
	return s.do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.task_consumers SET filter = $2::text[] WHERE name = $1::text`, s.Name, filter)
	})
}
