package task

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
)

// Enrol puts a worker's consumer on the roster, with the subjects that it has handlers for,
// and says whether it has an OnEnd hook. A new one gets the placeholders of the cancels that are stored.
func Enrol(ctx context.Context, db *pg.DB, consumer string, hooked bool, subjects ...string) error {
	patterns := pg.ColumnOf(subjects, func(s string) string { return subject.Regexp(s) })
	subjects = pg.ColumnOf(subjects, text.Safe)
	var listed, unchanged bool
	err := db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT $1::text = ANY (consumers), ($1::text = ANY (hooked)) = $2::boolean AND routes @> $3::text[] AND routes <@ $3::text[]
			FROM {schema}.task_roster, LATERAL (SELECT ARRAY(SELECT subject FROM {schema}.task_routes WHERE consumer = $1::text AND dropped_at IS NULL)) r(routes)`,
			consumer, hooked, subjects).QueryRow(func(row pgx.Row) error { return row.Scan(&listed, &unchanged) })
	})
	if err != nil || listed && unchanged {
		return err
	}
	return db.In(ctx, nil, func(g pg.Guest) error {
		var stored []placeholder
		err := g.Send(ctx, func(b *pg.Batch) {
			b.LimitLockWait(pg.OperatorWait)
			b.Queue(`UPDATE {schema}.task_roster SET consumers = array_remove(consumers, $1::text) || $1::text,
				hooked = array_remove(hooked, $1::text) || CASE WHEN $2::boolean THEN ARRAY[$1::text] END`, consumer, hooked)
			b.Queue(`UPDATE {schema}.task_routes SET dropped_at = now() WHERE consumer = $1::text AND dropped_at IS NULL`, consumer)
			b.Queue(`INSERT INTO {schema}.task_routes (consumer, subject, pattern) SELECT DISTINCT $1::text, * FROM unnest($2::text[], $3::text[])
				ON CONFLICT (consumer, subject) DO UPDATE SET dropped_at = NULL`, consumer, subjects, patterns)
			pg.Each(b.Queue(`SELECT scope, key, error FROM {schema}.journal_answers a
				WHERE kind = 'cancel' AND subject IS NULL AND NOT $1::boolean AND `+journal.CancelStands, listed), func(rows pgx.Rows) error {
				p := placeholder{Hop: journal.Hop{Consumer: consumer}}
				err := rows.Scan(&p.scope, &p.key, &p.reason)
				stored = append(stored, p)
				return err
			})
		})
		if err != nil || len(stored) == 0 {
			return err
		}
		return g.Send(ctx, func(b *pg.Batch) { insertPlaceholders(b, stored, new([]pg.ID)) })
	})
}
