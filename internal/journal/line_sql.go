package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema/pause"
)

// These are about a row of task_pending whose line is set.
const (
	// inLine is false once the task has gone elsewhere: it was cancelled, say. A task keeps its reason while it runs.
	inLine = `reason = 'limited'`
	// lateForTurn is true of a task that was made due and has not come for its turn. The line goes on without it.
	lateForTurn = `(CASE state WHEN 'running' THEN updated_at ELSE due_at END < now() - interval '3 s')`
)

// frontOfLine selects the oldest tasks of a line, up to a number, that meet a condition. It leaves
// out another consumer whose first task is late, since that one's workers may all be gone.
func frontOfLine(line, ownConsumer, condition, limit string) string {
	const inOrder = ` ORDER BY stored_at, id LIMIT `
	rows := `FROM {schema}.task_pending WHERE line = ` + line + ` AND consumer = c.name AND ` + inLine
	return `SELECT p.* FROM {schema}.task_consumers c,
			LATERAL (SELECT id, stored_at ` + rows + ` AND NOT ` + lateForTurn + ` AND ` + condition + inOrder + limit + `) p
		WHERE (SELECT true FROM {schema}.task_pending WHERE line = ` + line + ` AND ` + inLine + ` ORDER BY consumer LIMIT 1)
			AND (c.name = ` + ownConsumer + ` OR NOT (SELECT ` + lateForTurn + ` ` + rows + inOrder + `1))` + inOrder + limit
}

// mostMoved bounds the tasks of one line that a statement looks at.
const mostMoved = `1000`

// moveStatement goes on from a WITH that has some lines. It has the mover in $1 and $3, and in $2 how
// far ahead turns are given out. The first of a line is always given its time, so that it is shown, but
// no later one than in ten minutes, for a limit that is raised to take effect.
//
// A task is due a little before its turn, to make up for the time that it takes to start, as far as there are lanes to wait in.
var moveStatement = `, limits AS MATERIALIZED (
		SELECT line, spacing, opens, next_turn, greatest(0, least(` + mostMoved + `,
			CASE WHEN at_once > 0 THEN at_once - (SELECT count(*) FROM {schema}.journal_permits
				WHERE name = line[1] AND scope = line[2] AND expires_at > now()) END,
			CASE WHEN greatest(opens, next_turn) > now() + $2::interval THEN 1
				ELSE 1 + floor(extract(epoch FROM now() + $2::interval - next_turn) / nullif(extract(epoch FROM spacing), 0)) END))::int AS room
		FROM lines, LATERAL (SELECT spacing, at_once, greatest(now(), closed_until) AS opens, greatest(next_at, now(), closed_until) - burst_time AS next_turn
			FROM {schema}.journal_limits WHERE name = line[1] AND scope = line[2] OFFSET 0) l),
	turns AS MATERIALIZED (
		SELECT id, least(now() + interval '10 min', greatest(now(), opens,
			next_turn + ahead * spacing - least(greatest($3::int * spacing, '25 ms'), '100 ms'))) AS at
		FROM limits l, LATERAL (SELECT id, row_number() OVER (ORDER BY stored_at, id) - 1 AS ahead
			FROM (` + frontOfLine("l.line", "$1::text", "true", "l.room") + `) front) front),
	sooner AS MATERIALIZED (SELECT turns.* FROM turns, LATERAL (SELECT FROM {schema}.task_pending
		WHERE id = turns.id AND state || '' = 'retrying' AND due_at - interval '25 ms' > turns.at FOR UPDATE SKIP LOCKED) p),
	moved AS (UPDATE {schema}.task_pending p SET due_at = (SELECT at FROM sooner WHERE id = p.id) WHERE id = ANY (ARRAY(SELECT id FROM sooner)))
	SELECT (SELECT count(*) FROM lines), (SELECT count(*) FROM sooner)`

var (
	moveOneLine = `WITH lines(line) AS (SELECT $4::text[] WHERE (SELECT true FROM {schema}.task_pending 
		WHERE line = $4::text[] AND ` + inLine + ` ORDER BY consumer LIMIT 1))` + moveStatement
	moveAllLines = `WITH RECURSIVE every(line) AS (SELECT '{}'::text[]
			UNION ALL SELECT (SELECT line FROM {schema}.task_pending WHERE line > every.line AND ` + inLine + ` ORDER BY line LIMIT 1) FROM every WHERE line IS NOT NULL),
		lines AS MATERIALIZED (SELECT line FROM every WHERE (SELECT true FROM {schema}.task_pending
			WHERE line = every.line AND consumer = $1::text AND ` + inLine + ` ORDER BY stored_at, id LIMIT 1))` + moveStatement
)

// JoinLine puts a task that has just been parked as limited in the limit's line. One that has been
// paused meanwhile would hold that up, and so comes back when its pause ends.
func JoinLine(b *pg.Batch, consumer string, task pg.ID, id LimitID) {
	b.Queue(joinLine, consumer, task.Arg(), id.line())
}

var joinLine = `UPDATE {schema}.task_pending p SET line = CASE WHEN NOT paused THEN $3::text[] END, due_at = CASE WHEN paused THEN now() ELSE due_at END,
		in_line_since = CASE WHEN line = $3::text[] THEN in_line_since ELSE now() END
	FROM (SELECT ` + pause.Covers("$1::text") + ` AS paused FROM {schema}.task_pending WHERE id = $2::uuid OFFSET 0) this WHERE p.id = $2::uuid`

// moveLines moves the lines that a consumer's tasks stand in. It says how many there are, and how many tasks it made due sooner.
func moveLines(ctx context.Context, db *pg.DB, by mover) (found, woken int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		b.Queue(moveAllLines, by.consumer, moveAhead, by.inPlace).QueryRow(func(row pgx.Row) error { return row.Scan(&found, &woken) })
	})
	return found, woken, err
}

// moveLine moves one line, for a permit that has been freed.
func moveLine(b *pg.Batch, by mover, id LimitID, woken *int) {
	b.Queue(moveOneLine, by.consumer, time.Duration(0), by.inPlace, id.line()).QueryRow(func(row pgx.Row) error { return row.Scan(nil, woken) })
}

func (id LimitID) line() []string { return []string{id.Name, id.Scope} }
