package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// wakeBatch is the most wakeups that one transaction handles.
const wakeBatch = 500

// WaitCanEnd is true of a wait w that a run of its task would end. It must agree
// with the rules of package wait, or a task is woken for ever.
const WaitCanEnd = `w.ended_at IS NOT NULL OR w.deadline <= clock_timestamp() OR CASE
	WHEN w.kind = 'sleep' THEN false
	WHEN w.kind = 'children' THEN NOT EXISTS (SELECT FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open')
	ELSE (SELECT bool_or(state NOT IN ('open', 'closed')) OR bool_and(state = 'closed') AND (w.kind = 'signal' OR w.deadline IS NULL)
		FROM {schema}.journal_answers WHERE id = ANY (w.answers)) END`

// sweepChildren settles the answers of children that a release without waits has
// ended. It has the parents in $1.
var sweepChildren = `WITH ended AS (
		SELECT a.id, e.* FROM (SELECT DISTINCT unnest(w.answers) AS id FROM {schema}.task_pending p,
			LATERAL (SELECT answers FROM {schema}.journal_waits WHERE id = ANY (p.waits) OFFSET 0) w WHERE p.id = ANY ($1::uuid[])) awaited,
		LATERAL (SELECT id, scope, child FROM {schema}.journal_answers WHERE id = awaited.id AND kind = 'child' AND state = 'open' OFFSET 0) a,
		LATERAL (SELECT CASE outcome WHEN 'done' THEN 'given' ELSE outcome END AS state, result AS value, '' AS error FROM {schema}.task_keys k
				WHERE ` + schema.KeyRange("k.id", "a.child") + ` AND k.key = a.child AND k.scope = a.scope AND k.hop = '' AND finished_at IS NOT NULL
			UNION ALL SELECT 'dead', NULL, error FROM {schema}.task_pending WHERE key = a.child AND scope = a.scope AND hop = '' AND state = 'dead'
			LIMIT 1) e),
	settled AS (UPDATE {schema}.journal_answers a SET state = ended.state, value = ended.value, error = ended.error, settled_at = clock_timestamp()
		FROM ended WHERE a.id = ended.id AND a.id = ANY (ARRAY(SELECT id FROM ended)) AND a.state = 'open' RETURNING waiters) ` + WakeWaiters

// Wake looks at the consumer's tasks that have a wakeup due. It makes due those
// that can go on or are cancelled, and sets a timer for each of the others. sweep
// is the longest time between two looks at a task's children.
func Wake(ctx context.Context, db *pg.DB, consumer string, cursor *pg.Cursor, sweep time.Duration) error {
	var tasks, timed []pg.ID
	b := db.OwnBatch(time.Minute)
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, pg.Millis(pg.OperatorWait))
	pg.Each(b.Queue(`DELETE FROM {schema}.journal_wakeups WHERE seq = ANY (ARRAY(SELECT seq FROM {schema}.journal_wakeups
			WHERE consumer = $1::text AND `+pg.DueSince("$3")+` ORDER BY due_at LIMIT $2::int FOR UPDATE SKIP LOCKED))
		RETURNING task, timer`, consumer, wakeBatch, pg.TimeArg(cursor.From())),
		func(rows pgx.Rows) error {
			var task pg.ID
			var timer bool
			err := rows.Scan(&task, &timer)
			tasks = append(tasks, task)
			if timer {
				timed = append(timed, task)
			}
			return err
		})
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)

	// Each statement from here on sees all that was committed with those wakeups. A
	// task that is running needs none: parking it adds another.
	const parked = `p.id = ANY ($1::uuid[]) AND p.state <> 'running'`
	ids := pg.IDArgs(tasks)
	b = db.NewBatch()
	b.Queue(`SELECT FROM {schema}.task_pending p WHERE `+parked+` ORDER BY id FOR UPDATE`, ids)
	if len(timed) > 0 {
		b.Queue(sweepChildren, pg.IDArgs(timed))
	}
	b.Queue(`UPDATE {schema}.task_pending p SET `+schema.Afresh+`, due_at = now(), waits = NULL, abandoning = true, reason = 'abandoning',
			error = 'cancelled: ' || (SELECT cancelled FROM {schema}.task_keys WHERE id = p.id)
		WHERE `+parked+` AND `+schema.MustStop, ids)
	b.Queue(`UPDATE {schema}.task_pending p SET state = 'retrying', reason = 'woken', error = '', due_at = now(), waits = NULL, updated_at = now()
		WHERE `+parked+` AND NOT abandoning AND EXISTS (SELECT FROM {schema}.journal_waits w WHERE w.id = ANY (p.waits) AND (`+WaitCanEnd+`))`, ids)
	b.Queue(`DELETE FROM {schema}.journal_wakeups WHERE seq = ANY (ARRAY(
		SELECT seq FROM {schema}.journal_wakeups WHERE task = ANY ($1::uuid[]) AND timer FOR UPDATE SKIP LOCKED))`, ids)
	// Children are looked at again after a quarter of the time that they have had.
	b.Queue(`INSERT INTO {schema}.journal_wakeups (task, consumer, timer, due_at)
		SELECT p.id, p.consumer, true, least(now() + interval '24 hours', (
			SELECT min(least(w.deadline, CASE WHEN EXISTS (SELECT FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND kind = 'child')
				THEN now() + greatest(least((now() - w.created_at) / 4, $2::bigint * interval '1 microsecond'), interval '1 second') END))
			FROM {schema}.journal_waits w WHERE w.id = ANY (p.waits)))
		FROM {schema}.task_pending p WHERE `+parked+` AND p.waits IS NOT NULL AND NOT abandoning`, ids, sweep.Microseconds())
	return tx.Commit(ctx, b)
}
