package admin

import (
	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// memoTitle names a row of journal_memos. One that knows what it was inside is a committed transaction.
const memoTitle = `CASE WHEN inside IS NULL THEN 'memo ' ELSE 'transaction ' END || name`

// stepsOfTask reads the stepRecords of the task $1. Memos under other keys are not its own to forget.
var stepsOfTask = `SELECT s.* FROM {schema}.task_pending v, LATERAL (
		SELECT id, id, ` + memoTitle + `, CASE WHEN inside IS NOT NULL THEN 'act'
				WHEN EXISTS (SELECT FROM {schema}.journal_memo_callers c JOIN {schema}.task_pending p ON p.id = c.task WHERE c.memo = m.id OFFSET 0) THEN 'shared'
				ELSE 'memo' END, created_at, inside
			FROM {schema}.journal_memos m WHERE ` + ofTasksHop + `
		UNION ALL SELECT id, id, format('effect %s (%s)', name, label), CASE WHEN state IN ('calling', 'unknown', 'done') THEN 'act' ELSE 'mark' END, created_at, inside
			FROM {schema}.journal_effects e WHERE ` + effectOfTask + ` AND undoes IS NULL
		UNION ALL SELECT id, step, name, CASE WHEN state = 'open' THEN 'failure' ELSE 'mark' END, created_at, NULL
			FROM {schema}.journal_failures WHERE ` + ofTasksHop + ` AND state <> 'forgiven'
		UNION ALL SELECT id, id, kind || ' ' || name, CASE WHEN kind IN ('start', 'emit') THEN 'act' ELSE 'mark' END, created_at, inside
			FROM {schema}.journal_waits WHERE key = v.key AND task = v.id
		UNION ALL SELECT id, id, kind || ' ' || name, 'signal', ended_at, NULL
			FROM {schema}.journal_waits WHERE key = v.key AND task = v.id AND winner LIKE 'signal %'
	) s(id, step, title, role, at, inside) WHERE v.id = $1::uuid ORDER BY s.at`

// planRewinds gives each task its rewind, or the reason why it has none.
func planRewinds(b *pg.Batch, tasks []*Task, from string) {
	for _, t := range tasks {
		b.Queue(stepsOfTask, t.id.Arg()).Query(func(rows pgx.Rows) error {
			records, err := pgx.CollectRows(rows, pgx.RowToStructByPos[stepRecord])
			t.rewind, t.noRewind = planRewind(records, from)
			return err
		})
	}
}

// queueRewind carries out the rewind of a locked task.
//
// A failure is replayed while its followers lead to a step that stands. So the new row takes the
// place of the deleted memos among them: a step that failed before the rewind's first must not be
// tried again, if a call that made up for it stands.
func queueRewind(b *pg.Batch, t *Task) {
	r, forgiven := t.rewind, pg.NewToken().Arg()
	b.Queue(`DELETE FROM {schema}.journal_memos WHERE id = ANY ($1::uuid[])`, pg.IDArgs(r.memos))
	b.Queue(`UPDATE {schema}.journal_failures SET state = 'released' WHERE id = ANY ($1::uuid[])`, pg.IDArgs(r.failures))
	b.Queue(`UPDATE {schema}.journal_failures SET followers = followers || $1::uuid
		WHERE key = $2::text AND followers && $3::uuid[]`, forgiven, t.Key, pg.IDArgs(r.memos))
	b.Queue(`INSERT INTO {schema}.journal_failures (id, consumer, scope, key, hop, name, state, followers)
		SELECT $1::uuid, consumer, scope, key, hop, $3::text, 'forgiven', coalesce($4::uuid[], '{}') FROM {schema}.task_pending WHERE id = $2::uuid`,
		forgiven, t.id.Arg(), r.From, pg.IDArgs(r.acts))
}
