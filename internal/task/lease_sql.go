package task

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// RenewLeases extends leases, and returns those whose tasks must stop: true for one
// that is lost, and false for one that is cancelled. It passes over a row that is
// locked: while it is, nobody can take it over.
func RenewLeases(ctx context.Context, db *pg.DB, leases []schema.Lease, length time.Duration) (lost map[schema.Lease]bool, err error) {
	ids, tokens := schema.LeaseArgs(leases)
	lost = map[schema.Lease]bool{}
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`WITH mine AS (SELECT * FROM unnest($1::uuid[], $2::uuid[]) AS m(id, token)),
			renewed AS (UPDATE {schema}.task_pending SET due_at = clock_timestamp() + $3::interval WHERE id = ANY (ARRAY(
				SELECT p.id FROM mine, LATERAL (
					SELECT id FROM {schema}.task_pending WHERE id = mine.id AND token = mine.token FOR UPDATE SKIP LOCKED) p)))
			SELECT id, token, lost FROM (
				SELECT id, token, token IS DISTINCT FROM (SELECT token FROM {schema}.task_pending WHERE id = mine.id) AS lost,
					(SELECT `+schema.MustStop+` FROM {schema}.task_pending p WHERE id = mine.id) AS cancelled FROM mine OFFSET 0) m
			WHERE lost OR cancelled`,
			ids, tokens, length),
			func(rows pgx.Rows) error {
				var l schema.Lease
				var isLost bool
				err := rows.Scan(&l.ID, &l.Token, &isLost)
				lost[l] = isLost
				return err
			})
	})
	return lost, err
}

// endLeases removes leased tasks' rows, or fails the transaction with
// CodeLeaseLost. It is a write, and goes last: a read would let a stale holder
// commit. It also starts the keys' retention from now, and keeps their time in the queue.
func endLeases(b *pg.Batch, leases ...schema.Lease) {
	ids, tokens := schema.LeaseArgs(leases)
	b.Queue(`WITH changed AS (DELETE FROM {schema}.task_pending WHERE `+schema.Leased+` RETURNING id, consumer, track, position, behind, stored_at, created_at),
		vacated AS (`+schema.LeaveVacancies("changed")+`),
		seen AS (UPDATE {schema}.task_keys k SET last_seen = greatest(last_seen, now()), stored_at = c.stored_at, begun_at = c.created_at
			FROM changed c WHERE k.id = c.id) `+schema.RequireLeased, ids, tokens)
}

// chargeCrash counts a run as a crash before it starts, since a task that kills its
// process cannot say so afterwards. Any other end of the run overwrites it.
func chargeCrash(ctx context.Context, db *pg.DB, l schema.Lease, crashes, attempts int) (held bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.task_pending SET crashes = $3::int, attempts = $4::int WHERE id = $1::uuid AND token = $2::uuid`,
			l.ID.Arg(), l.Token.Arg(), crashes, attempts).Exec(pg.Affected(&held))
	})
	return held, err
}

// Release gives back a row that was leased, with the counts that p has.
func Release(b *pg.Batch, p *Pending, dueIn time.Duration) {
	b.Queue(`UPDATE {schema}.task_pending SET state = CASE WHEN state = 'queued' THEN state ELSE 'retrying' END, token = NULL, crashes = $3::int,
			stalls = greatest(stalls, $4::int), due_at = clock_timestamp() + $5::interval
		WHERE id = $1::uuid AND token = $2::uuid`, p.ID.Arg(), p.Token.Arg(), p.Crashes, p.Stalls, dueIn)
}
