package pause

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// Covers is true of an unaliased row of task_pending that is paused. consumer is an expression for its consumer.
func Covers(consumer string) string {
	return coveredBy(`{schema}.task_pauses WHERE applies_to IN (` + consumer + `, '')`)
}

// coveredBy takes a FROM and a WHERE that give pauses. No subquery depends on the row, so each runs once.
func coveredBy(pauses string) string {
	return `(EXISTS (SELECT FROM ` + pauses + ` AND kind = 'consumer')
		OR scope IN (SELECT name FROM ` + pauses + ` AND kind = 'scope')
		OR subject ~ (SELECT string_agg(pattern, '|') FROM ` + pauses + ` AND kind = 'subject')
		OR reason = 'effect_paused' AND paused_effect IN (SELECT name FROM ` + pauses + ` AND kind = 'effect')) IS TRUE`
}

// Any is true if the consumer in $1 has a pause.
const Any = `EXISTS (SELECT FROM {schema}.task_pauses WHERE applies_to IN ($1::text, ''))`

const selectPauses = `SELECT kind, applies_to, name, pattern, actor, note, since FROM {schema}.task_pauses`

func collect(q *pgx.QueuedQuery, take func([]Pause) error) {
	q.Query(func(rows pgx.Rows) error {
		all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Pause])
		if err != nil {
			return err
		}
		return take(all)
	})
}

func readOfConsumer(b *pg.Batch, consumer string, take func([]Pause) error) {
	collect(b.Queue(selectPauses+` WHERE applies_to IN ($1::text, '') ORDER BY kind, applies_to, name`, consumer), take)
}

// ReadAll lists the pauses of every consumer.
func ReadAll(ctx context.Context, db *pg.DB) ([]Pause, error) {
	return pg.Collect[Pause](ctx, db, selectPauses+` ORDER BY applies_to, kind, name`)
}

// stoppedBy is true of a row that the pause in the first four parameters covers, and that no person holds up.
var stoppedBy = `$2::text IN ('', consumer) AND state NOT IN ('held', 'dead', 'conflict') AND envelope IS NOT NULL AND ` +
	coveredBy(`(SELECT $1::text AS kind, $3::text AS name, $4::text AS pattern) this WHERE true`)

func (p Pause) args(more ...any) []any {
	return append([]any{string(p.Kind), p.Consumer, p.Name, p.Pattern}, more...)
}

// CountTasks counts the tasks in Postgres that a pause covers, or would.
func CountTasks(ctx context.Context, db *pg.DB, p Pause) (n int, err error) {
	err = db.Read(ctx, func(rows pgx.Rows) error { return rows.Scan(&n) }, `SELECT count(*) FROM {schema}.task_pending WHERE `+stoppedBy, p.args()...)
	return n, err
}

// Add begins a pause, unless it stands already.
func Add(b *pg.Batch, p Pause, added *bool) {
	b.Queue(`INSERT INTO {schema}.task_pauses (kind, applies_to, name, pattern, actor, note)
		VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text) ON CONFLICT DO NOTHING`, p.args(p.Actor, p.Note)...).Exec(pg.Affected(added))
}

// Remove ends a pause.
func Remove(b *pg.Batch, t Target, removed *bool) {
	b.Queue(`DELETE FROM {schema}.task_pauses WHERE kind = $1::text AND applies_to = $2::text AND name = $3::text`,
		string(t.Kind), t.Consumer, t.Name).Exec(pg.Affected(removed))
}

// LeaveLines takes a pause's tasks out of the lines of limits, which they would hold up. They come
// back oldest first, and get their places again.
func LeaveLines(ctx context.Context, db *pg.DB, p Pause) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.task_pending SET line = NULL, due_at = least(due_at, stored_at) WHERE id = ANY (ARRAY(SELECT id FROM {schema}.task_pending
			WHERE line IS NOT NULL AND reason = 'limited' AND state = 'retrying' AND `+stoppedBy+` FOR UPDATE SKIP LOCKED))`, p.args()...)
	})
}

// StopAt notes the paused effect at which a task has just been parked.
func StopAt(b *pg.Batch, task pg.ID, effect string) {
	b.Queue(`UPDATE {schema}.task_pending SET paused_effect = $2::text WHERE id = $1::uuid`, task.Arg(), effect)
}
