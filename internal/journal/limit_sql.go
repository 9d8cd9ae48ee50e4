package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// LimitID names a limit's row.
type LimitID struct{ Name, Scope string }

// TurnRequest asks a limit for a turn to call.
type TurnRequest struct {
	LimitID
	// Spacing is the time between two calls, and BurstTime how far they may run ahead of that.
	Spacing, BurstTime time.Duration
	AtOnce             int
	// Permit, if set, asks for a permit too. It has that token, and lasts for Lease.
	Permit pg.ID
	Lease  time.Duration
	// Patience is the longest that the caller would sleep for its turn.
	Patience time.Duration
	// Waited is added to the limit's total, for the time that the caller has spent since it last asked.
	Waited time.Duration

	// Task, if set, is a task that keeps to the limit's line.
	Task     pg.ID
	Consumer string
	StoredAt time.Time
}

// TurnAnswer is what a limit says to a request.
type TurnAnswer struct {
	Verdict TurnVerdict
	Wait    time.Duration
	// InLine is how long the task had stood in the line, which it has now left.
	InLine time.Duration
}

// TurnVerdict is the gist of a limit's answer.
type TurnVerdict string

// The answers.
const (
	TurnTaken  TurnVerdict = "taken"   // the call may start after the wait
	TurnTooFar TurnVerdict = "too far" // nothing was taken; ask again after the wait
	TurnFull   TurnVerdict = "full"    // nothing was taken, since all permits are out
	TurnBehind TurnVerdict = "behind"  // nothing was taken, since older tasks need the room that there is
)

// relaxed starts a transaction whose commit does not wait for the disk, and so
// frees the limit's row at once. A crash of Postgres forgets a moment's turns.
func relaxed(b *pg.Batch) { b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) }

// askLimit has the fields of a TurnRequest as takeTurn lists them.
//
// A task may go before older ones of the line if they still get their permits, and their turns
// are near. Otherwise a line would never end while tasks keep coming. One that the line has woken may go
// before more of them, since several start at a time.
//
// Callers that have no line are told to come back one Spacing apart, each shortly before
// there is room. That is cut off at ten minutes, for a limit that is raised to take effect.
var askLimit = `WITH state AS MATERIALIZED (
		SELECT at, greatest(at, next_at - $4::interval, closed_until) AS slot, greatest(at, next_at, closed_until) - $4::interval AS next_turn, return_at,
			CASE WHEN $5::int > 0 THEN $5::int - (SELECT count(*) FROM {schema}.journal_permits
				WHERE name = $1::text AND scope = $2::text AND expires_at > at) END AS free,
			(SELECT in_line_since FROM {schema}.task_pending WHERE id = $10::uuid AND line[1] = $1::text AND line[2] = $2::text AND reason = 'limited') AS since
		FROM {schema}.journal_limits, clock_timestamp() AS at WHERE name = $1::text AND scope = $2::text),
	room AS MATERIALIZED (
		SELECT *, greatest(1, least(` + mostMoved + `, free, 1 + floor(
			extract(epoch FROM slot - next_turn + CASE WHEN since IS NULL THEN interval '250 ms' ELSE interval '2 s' END)
			/ nullif(extract(epoch FROM $3::interval), 0))))::int AS room FROM state),
	answer AS MATERIALIZED (
		SELECT at, slot, since, greatest(slot - $8::interval / 2, least(coalesce(return_at + $3::interval, at), at + interval '10 min')) AS back, CASE
			WHEN $10::uuid IS NOT NULL AND room = (SELECT count(*) FROM (` +
	frontOfLine("ARRAY[$1::text, $2::text]", "$11::text", "(stored_at, id) < ($12::timestamptz, $10::uuid) AND id <> $10::uuid", "room.room") + `) older) THEN 'behind'
			WHEN slot > at + $8::interval THEN 'too far'
			WHEN free <= 0 THEN 'full'
			ELSE 'taken' END AS verdict FROM room),
	permit AS (INSERT INTO {schema}.journal_permits (name, scope, token, expires_at)
		SELECT $1::text, $2::text, $6::uuid, slot + $7::interval FROM answer WHERE verdict = 'taken' AND $5::int > 0),
	out_of_line AS (UPDATE {schema}.task_pending SET line = NULL WHERE id = $10::uuid AND (SELECT verdict = 'taken' AND since IS NOT NULL FROM answer)),
	put_off AS (SELECT *, CASE WHEN verdict = 'taken' OR $10::uuid IS NOT NULL THEN slot WHEN verdict = 'too far' THEN back ELSE at END - at AS wait,
		CASE WHEN verdict = 'taken' THEN at - coalesce(since, at) ELSE '0' END AS in_line FROM answer)
	UPDATE {schema}.journal_limits SET used_at = at, waited = waited + in_line + $9::interval + CASE WHEN verdict = 'taken' OR $10::uuid IS NULL THEN wait ELSE '0' END,
		spacing = $3::interval, burst_time = $4::interval, at_once = $13::int,
		next_at = CASE verdict WHEN 'taken' THEN greatest(next_at, slot) + $3::interval ELSE next_at END,
		return_at = CASE WHEN verdict = 'too far' AND $10::uuid IS NULL THEN back ELSE return_at END
	FROM put_off WHERE name = $1::text AND scope = $2::text RETURNING verdict, wait, in_line`

// takeTurn decides by Postgres's clock, so the copies' own need not agree.
func takeTurn(ctx context.Context, db *pg.DB, r TurnRequest) (a TurnAnswer, err error) {
	permits := r.AtOnce
	if r.Permit.IsZero() {
		permits = 0
	}
	err = db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		// The lock is a statement of its own, so that the next one counts the permits of whoever had it before.
		b.Queue(`INSERT INTO {schema}.journal_limits AS l (name, scope) VALUES ($1::text, $2::text)
			ON CONFLICT (name, scope) DO UPDATE SET used_at = l.used_at WHERE false`, r.Name, r.Scope)
		b.Queue(askLimit, r.Name, r.Scope, r.Spacing, r.BurstTime, permits, r.Permit.Arg(), r.Lease, r.Patience, r.Waited,
			r.Task.Arg(), r.Consumer, pg.TimeArg(r.StoredAt), r.AtOnce).
			QueryRow(func(row pgx.Row) error { return row.Scan(&a.Verdict, &a.Wait, &a.InLine) })
	})
	return a, err
}

// limitClosed reports whether a provider has asked for no calls until after the given time from now.
func limitClosed(ctx context.Context, db *pg.DB, id LimitID, after time.Duration) (closed bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT EXISTS (SELECT FROM {schema}.journal_limits WHERE name = $1::text AND scope = $2::text
			AND closed_until > clock_timestamp() + $3::interval)`, id.Name, id.Scope, after).
			QueryRow(func(row pgx.Row) error { return row.Scan(&closed) })
	})
	return closed, err
}

// renewPermit also brings back a permit that has lapsed, since its call still runs.
func renewPermit(ctx context.Context, db *pg.DB, id LimitID, permit pg.ID, lease time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		b.Queue(`INSERT INTO {schema}.journal_permits (name, scope, token, expires_at) VALUES ($1::text, $2::text, $3::uuid, clock_timestamp() + $4::interval)
			ON CONFLICT (name, scope, token) DO UPDATE SET expires_at = excluded.expires_at`, id.Name, id.Scope, permit.Arg(), lease)
	})
}

// endTurn closes the limit for a time, if that is set, and gives back a permit, if there is one.
// It says how many tasks it has made due.
func endTurn(ctx context.Context, db *pg.DB, by mover, id LimitID, permit pg.ID, closeFor time.Duration) (woken int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		if closeFor > 0 {
			b.Queue(`UPDATE {schema}.journal_limits SET closed_until = greatest(closed_until, clock_timestamp() + $3::interval)
				WHERE name = $1::text AND scope = $2::text`, id.Name, id.Scope, closeFor)
		} else {
			// Of two calls that end together, the second must see both permits free, or both would wake the same task.
			b.Queue(`SELECT FROM {schema}.journal_limits WHERE name = $1::text AND scope = $2::text FOR UPDATE`, id.Name, id.Scope)
		}
		if !permit.IsZero() {
			b.Queue(`DELETE FROM {schema}.journal_permits WHERE name = $1::text AND scope = $2::text AND token = $3::uuid`, id.Name, id.Scope, permit.Arg())
			moveLine(b, by, id, &woken)
		}
	})
	return woken, err
}
