package queue

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/task"
)

// SayOrdered records that a copy with ordering keys is alive for a time. It returns the
// count that SayUnordered and LeftUnplaced raise.
func (q *store) SayOrdered(ctx context.Context, aliveFor time.Duration) (unordered int64, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.queued_consumers (consumer, ordered_until) VALUES ($1::text, now() + $2::interval)
			ON CONFLICT (consumer) DO UPDATE SET ordered_until = excluded.ordered_until RETURNING unordered`, q.consumer, aliveFor).
			QueryRow(func(row pgx.Row) error { return row.Scan(&unordered) })
	})
	return unordered, err
}

// SayUnordered records that a copy without ordering keys is about to run tasks, unless one with them is alive.
func (q *store) SayUnordered(ctx context.Context) (ordered bool, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.queued_consumers AS c (consumer, unordered) VALUES ($1::text, 1)
			ON CONFLICT (consumer) DO UPDATE SET unordered = c.unordered + (c.ordered_until > now() IS NOT TRUE)::int
			RETURNING ordered_until > now() IS TRUE`, q.consumer).QueryRow(func(row pgx.Row) error { return row.Scan(&ordered) })
	})
	return ordered, err
}

// LeftUnplaced records that such a copy has stored a task after all.
func (q *store) LeftUnplaced(ctx context.Context) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.queued_consumers SET unordered = unordered + 1 WHERE consumer = $1::text`, q.consumer)
	})
}

// TookOver clears the count, unless it has risen again. It also has a head found for each track whose
// own has been deleted by hand, or is dead and now to be passed.
func (q *store) TookOver(ctx context.Context, unordered int64) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.queued_consumers SET unordered = 0 WHERE consumer = $1::text AND unordered = $2::bigint`, q.consumer, unordered)
		b.Queue(`INSERT INTO {schema}.queued_vacancies (consumer, track, position) SELECT $1::text, track, 0 FROM {schema}.task_pending
			WHERE track IS NOT NULL AND consumer || '' = $1::text GROUP BY track HAVING bool_and(behind OR state = 'dead' AND $2::boolean)`, q.consumer, q.passDead)
	})
}

// Unfiled lists, by id, the next of the consumer's rows that have no turn, or whose ordering key nobody
// has asked for if ordered is set. They have their messages, and nothing of their progress.
func (q *store) Unfiled(ctx context.Context, after pg.ID, ordered bool) (rows []*task.Pending, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT id, aside, state, scope, key, hop, `+messageColumns+` FROM (
				SELECT *, sum(size) OVER (ORDER BY id) - size AS before FROM (
					SELECT *, `+messageSize+` AS size FROM {schema}.task_pending
					WHERE id > $2::uuid AND consumer || '' = $1::text AND envelope IS NOT NULL AND stored_at IS NOT NULL
						AND (route IS NULL OR $3::boolean AND ordering_key IS NULL)
					ORDER BY id LIMIT 1000) page) p
			WHERE before < $4::bigint ORDER BY id`, q.consumer, after.String(), ordered, maxQueueBytes),
			func(r pgx.Rows) error {
				p := new(task.Pending)
				rows = append(rows, p)
				return scanMessage(r, new(time.Time), &p.Message, &p.Unreadable, []any{&p.ID, &p.Aside, &p.State, &p.Scope, &p.Key, &p.Hop})
			})
	})
	return rows, err
}
