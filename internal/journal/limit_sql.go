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
	// AtOnce, if set, asks for a permit too. It has the given token, and lasts for Lease.
	AtOnce int
	Permit pg.ID
	Lease  time.Duration
	// Patience is the longest that the caller would sleep for its turn.
	Patience time.Duration
	// Waited is added to the limit's total, for the time that the caller has spent since it last asked.
	Waited time.Duration
}

// TurnVerdict is a limit's answer.
type TurnVerdict string

// The answers.
const (
	TurnTaken  TurnVerdict = "taken"   // the call may start after the wait
	TurnTooFar TurnVerdict = "too far" // nothing was taken; ask again after the wait
	TurnFull   TurnVerdict = "full"    // nothing was taken, since all permits are out
)

// relaxed starts a transaction whose commit does not wait for the disk, and so
// frees the limit's row at once. A crash of Postgres forgets a moment's turns.
func relaxed(b *pg.Batch) { b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) }

// takeTurn decides by Postgres's clock, so the copies' own need not agree.
//
// Callers that are sent away are told to come back one Spacing apart, each shortly
// before there is room, so that a long backlog does not ask again and again. That
// line is cut off at ten minutes, for a limit that is raised to take effect.
func takeTurn(ctx context.Context, db *pg.DB, r TurnRequest) (verdict TurnVerdict, wait time.Duration, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		// The lock is a statement of its own, so that the next one counts the permits of whoever had it before.
		b.Queue(`INSERT INTO {schema}.journal_limits AS l (name, scope) VALUES ($1::text, $2::text)
			ON CONFLICT (name, scope) DO UPDATE SET used_at = l.used_at WHERE false`, r.Name, r.Scope)
		b.Queue(`WITH state AS MATERIALIZED (
				SELECT at, greatest(at, next_at - $4::interval, closed_until) AS slot, return_at
				FROM {schema}.journal_limits, clock_timestamp() AS at WHERE name = $1::text AND scope = $2::text),
			answer AS MATERIALIZED (
				SELECT at, slot, greatest(slot - $8::interval / 2, least(coalesce(return_at + $3::interval, at), at + interval '10 min')) AS back, CASE
					WHEN slot > at + $8::interval THEN 'too far'
					WHEN $5::int > 0 AND $5::int <= (SELECT count(*) FROM {schema}.journal_permits
						WHERE name = $1::text AND scope = $2::text AND expires_at > at) THEN 'full'
					ELSE 'taken' END AS verdict FROM state),
			permit AS (INSERT INTO {schema}.journal_permits (name, scope, token, expires_at)
				SELECT $1::text, $2::text, $6::uuid, slot + $7::interval FROM answer WHERE verdict = 'taken' AND $5::int > 0),
			put_off AS (SELECT *, CASE verdict WHEN 'taken' THEN slot WHEN 'too far' THEN back ELSE at END - at AS wait FROM answer)
			UPDATE {schema}.journal_limits SET used_at = at, waited = waited + wait + $9::interval,
				next_at = CASE verdict WHEN 'taken' THEN greatest(next_at, slot) + $3::interval ELSE next_at END,
				return_at = CASE verdict WHEN 'too far' THEN back ELSE return_at END
			FROM put_off WHERE name = $1::text AND scope = $2::text RETURNING verdict, wait`,
			r.Name, r.Scope, r.Spacing, r.BurstTime, r.AtOnce, r.Permit.Arg(), r.Lease, r.Patience, r.Waited).
			QueryRow(func(row pgx.Row) error { return row.Scan(&verdict, &wait) })
	})
	return verdict, wait, err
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

// endTurn gives back a permit, if there is one, and closes the limit for a time, if that is set.
func endTurn(ctx context.Context, db *pg.DB, id LimitID, permit pg.ID, closeFor time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		relaxed(b)
		if closeFor > 0 {
			b.Queue(`UPDATE {schema}.journal_limits SET closed_until = greatest(closed_until, clock_timestamp() + $3::interval)
				WHERE name = $1::text AND scope = $2::text`, id.Name, id.Scope, closeFor)
		}
		b.Queue(`DELETE FROM {schema}.journal_permits WHERE name = $1::text AND scope = $2::text AND token = $3::uuid`, id.Name, id.Scope, permit.Arg())
	})
}

// LimitRecord is a limit, over all its scopes.
type LimitRecord struct {
	Name          string
	Running       int64
	WaitedSeconds float64
	// ClosedUntil is nil unless it is in the future.
	ClosedUntil *time.Time
}

// Limits lists the limits that have been used lately.
func Limits(ctx context.Context, db *pg.DB) ([]LimitRecord, error) {
	return pg.Collect[LimitRecord](ctx, db, `SELECT name, (SELECT count(*) FROM {schema}.journal_permits p WHERE p.name = l.name AND expires_at > now()),
			extract(epoch FROM sum(waited))::float8, max(closed_until) FILTER (WHERE closed_until > now())
		FROM {schema}.journal_limits l GROUP BY name ORDER BY name`)
}
