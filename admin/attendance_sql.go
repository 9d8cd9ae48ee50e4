package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
)

// attendance is a consumer's live workers, and the work that lies undone for lack of one.
type attendance struct {
	Consumer string
	Workers  int
	// Overdue counts the tasks that no worker has taken, and Oldest is when the
	// first of them came due. They are measured only if Workers is 0.
	Overdue int64
	Oldest  *time.Time
	// Queued is set if its queue has a task whose turn it is.
	Queued bool
}

// readAttendance lists the consumers that have a broker. A task counts as overdue
// once it has been due for grace.
//
// A worker of a release that needs only schema version 1 is not recorded. It
// shows by the activity that it counts, which excuses due rows, and does not
// excuse wakeups, since it never takes those.
func readAttendance(ctx context.Context, db *pg.DB, grace time.Duration) ([]attendance, error) {
	return pg.Collect[attendance](ctx, db, `SELECT c.name, live.workers, overdue.tasks, overdue.oldest,
			EXISTS (SELECT FROM {schema}.queued_intake WHERE consumer = c.name)
				OR EXISTS (SELECT FROM {schema}.queued_tracks WHERE consumer = c.name COLLATE "C" AND state = 'ready')
				OR EXISTS (SELECT FROM {schema}.queued_tracks WHERE consumer = c.name COLLATE "C" AND until < due.latest)
		FROM {schema}.task_consumers c,
		LATERAL (SELECT count(*) AS workers FROM {schema}.upkeep_copies WHERE kind = 'worker' AND consumer = c.name AND alive_until > now()) live,
		LATERAL (SELECT now() - $1::bigint * interval '1 ms' AS latest) due,
		LATERAL (SELECT count(DISTINCT id) AS tasks, min(due_at) AS oldest FROM (
				SELECT id, due_at FROM {schema}.task_pending p WHERE consumer = c.name AND due_at < due.latest AND envelope IS NOT NULL
					AND NOT EXISTS (SELECT FROM {schema}.task_activity a
						WHERE a.consumer = c.name AND a.minute > greatest(p.due_at, now() - interval '2 min'))
				UNION ALL SELECT task, due_at FROM {schema}.journal_wakeups w WHERE consumer = c.name AND due_at < due.latest
					AND EXISTS (SELECT FROM {schema}.task_pending WHERE id = w.task AND state = 'waiting')
			) t WHERE live.workers = 0) overdue
		WHERE c.stream <> ''`, grace.Milliseconds())
}
