package admin

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// overdueAfter is how long a task is due before a worker is thought missing. It
// lets a restart pass unremarked.
const overdueAfter = 10 * time.Second

// readConsumers lists the inboxes. For those with a broker it counts the live
// workers, and the work that lies undone for lack of one.
func readConsumers(ctx context.Context, db *pg.DB) ([]Consumer, error) {
	return scanAll(ctx, db, func(rows pgx.Rows, c *Consumer) error {
		var hasTurn bool // Its queue has a task whose turn it is.
		err := rows.Scan(&c.Name, &c.Stream, &c.Durable, &c.SeenAt, &c.Workers, &c.Overdue.Count, pg.NullTime(&c.Overdue.Oldest), &hasTurn)
		c.Unattended = c.Stream != "" && c.Workers == 0 && (c.Overdue.Count > 0 || hasTurn)
		return err
	}, `SELECT c.name, c.stream, c.durable, c.seen_at, live.workers, overdue.tasks, overdue.oldest,
			EXISTS (SELECT FROM {schema}.queued_intake WHERE consumer = c.name)
				OR live.workers = 0 AND EXISTS (SELECT FROM {schema}.task_pending WHERE consumer = c.name AND due_at < now() AND state = 'queued' AND NOT behind)
		FROM {schema}.task_consumers c,
		LATERAL (SELECT count(*) AS workers FROM {schema}.upkeep_copies WHERE kind = 'worker' AND consumer = c.name AND alive_until > now()) live,
		LATERAL (SELECT now() - $1::bigint * interval '1 ms' AS latest) due,
		LATERAL (SELECT count(DISTINCT id) AS tasks, min(due_at) AS oldest FROM (
				SELECT id, due_at FROM {schema}.task_pending p WHERE consumer = c.name AND due_at < due.latest AND envelope IS NOT NULL
					AND state <> 'queued' AND NOT behind
				UNION ALL SELECT task, due_at FROM {schema}.journal_wakeups w WHERE consumer = c.name AND due_at < due.latest
					AND EXISTS (SELECT FROM {schema}.task_pending WHERE id = w.task AND state = 'waiting')
			) t WHERE live.workers = 0 AND c.stream <> '') overdue`, overdueAfter.Milliseconds())
}
