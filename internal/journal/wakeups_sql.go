package journal

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// wakeBatch is the most wakeups that one transaction handles.
const wakeBatch = 500

// WaitCanEnd is true of a wait w that a run of its task would end. It must agree
// with the rules in wait_race.go, or a task is woken for ever. A round that another task
// has taken or closed counts too, since the run moves the wait on to the next.
const WaitCanEnd = `w.ended_at IS NOT NULL OR w.deadline <= clock_timestamp() OR CASE
	WHEN w.kind = 'sleep' THEN false
	WHEN w.kind = 'children' AND (SELECT state = 'open' FROM {schema}.journal_answers WHERE id = w.lacks) THEN false
	WHEN w.kind = 'children' THEN NOT EXISTS (SELECT FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open')
	ELSE (SELECT bool_or(state <> 'open' AND (state <> 'closed' OR w.task <> ALL (takers)))
			OR bool_and(state = 'closed') AND (w.kind = 'signal' OR w.deadline IS NULL)
		FROM {schema}.journal_answers WHERE id = ANY (w.answers)) END`

// Wake looks at the consumer's tasks that have a wakeup. It makes due those that can
// go on or are cancelled.
func Wake(ctx context.Context, db *pg.DB, consumer string, cursor *pg.Cursor) error {
	var tasks []pg.ID
	b := db.OwnBatch(time.Minute)
	b.LimitLockWait(pg.OperatorWait)
	pg.ReturnedIDs(b.Queue(`DELETE FROM {schema}.journal_wakeups WHERE seq = ANY (ARRAY(SELECT seq FROM {schema}.journal_wakeups
			WHERE consumer = $1::text AND `+pg.DueSince("$3")+` ORDER BY due_at LIMIT $2::int FOR UPDATE SKIP LOCKED))
		RETURNING task`, consumer, wakeBatch, pg.TimeArg(cursor.From())),
		func(found map[pg.ID]bool) { tasks = slices.Collect(maps.Keys(found)) })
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
	b.Queue(`UPDATE {schema}.task_pending p SET `+schema.Afresh+`, due_at = now(), waits = NULL, abandoning = true, reason = 'abandoning',
			error = 'cancelled: ' || (SELECT cancelled FROM {schema}.task_keys WHERE id = p.id)
		WHERE `+parked+` AND `+schema.MustStop, ids)
	// Ids are hashes, so the child that is picked outlasts half of the others on average.
	b.Queue(`UPDATE {schema}.journal_waits w SET lacks = (SELECT id FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' ORDER BY id LIMIT 1)
		WHERE id = ANY (ARRAY(SELECT unnest(waits) FROM {schema}.task_pending p WHERE `+parked+`)) AND kind = 'children' AND CASE
			WHEN (SELECT state = 'open' FROM {schema}.journal_answers WHERE id = w.lacks) THEN false ELSE cardinality(answers) > 1 END`, ids)
	b.Queue(`UPDATE {schema}.task_pending p SET state = 'retrying', reason = 'woken', error = '', due_at = now(), waits = NULL, updated_at = now()
		WHERE `+parked+` AND NOT abandoning AND EXISTS (SELECT FROM {schema}.journal_waits w WHERE w.id = ANY (p.waits) AND (`+WaitCanEnd+`))`, ids)
	return tx.Commit(ctx, b)
}
