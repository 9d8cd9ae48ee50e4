package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Lease names a task's row and its holder.
type Lease struct{ ID, Token ID }

func leaseArgs(leases []Lease) (ids, tokens []pgtype.UUID) {
	for _, l := range leases {
		ids, tokens = append(ids, l.ID.arg()), append(tokens, l.Token.arg())
	}
	return ids, tokens
}

// Renew extends leases, and returns those whose tasks must stop: true for one
// that is lost, and false for one that is cancelled. It passes over a row that is
// locked: while it is, nobody can take it over.
func (s *Store) Renew(ctx context.Context, leases []Lease, length time.Duration) (lost map[Lease]bool, err error) {
	ids, tokens := leaseArgs(leases)
	lost = map[Lease]bool{}
	err = s.do(ctx, func(b *Batch) {
		each(b.queue(`WITH mine AS (SELECT * FROM unnest($1::uuid[], $2::uuid[]) AS m(id, token)),
			renewed AS (UPDATE {schema}.pending SET due_at = clock_timestamp() + $3::interval WHERE id = ANY (ARRAY(
				SELECT p.id FROM mine, LATERAL (
					SELECT id FROM {schema}.pending WHERE id = mine.id AND token = mine.token FOR UPDATE SKIP LOCKED) p)))
			SELECT id, token, lost FROM (
				SELECT id, token, token IS DISTINCT FROM (SELECT token FROM {schema}.pending WHERE id = mine.id) AS lost,
					(SELECT `+mustStop+` FROM {schema}.pending p WHERE id = mine.id) AS cancelled FROM mine OFFSET 0) m
			WHERE lost OR cancelled`,
			ids, tokens, length),
			func(rows pgx.Rows) error {
				var l Lease
				var isLost bool
				err := rows.Scan(&l.ID, &l.Token, &isLost)
				lost[l] = isLost
				return err
			})
	})
	return lost, err
}

// mustStop is true of a task p that is cancelled, and has not begun to be given up.
const mustStop = `(NOT p.abandoning AND NOT p.discarding AND (SELECT cancelled IS NOT NULL FROM {schema}.keys WHERE id = p.id)) IS TRUE`

// Of the leases in $1 and $2, leased is true of the rows that still have one, and
// requireLeased fails unless the WITH query named changed has them all.
const (
	leased        = `id = ANY ($1::uuid[]) AND token = ($2::uuid[])[array_position($1::uuid[], id)]`
	requireLeased = `SELECT CASE WHEN (SELECT count(*) FROM changed) = cardinality($1::uuid[]) THEN true
		ELSE {schema}.fail('` + CodeLeaseLost + `') END`
)

// fence renews leases of distinct tasks. It fails the transaction with CodeLeaseLost
// if one is lost, or its task must stop.
func (b *Batch) fence(length time.Duration, leases ...Lease) {
	ids, tokens := leaseArgs(leases)
	b.queue(`WITH changed AS (UPDATE {schema}.pending p SET due_at = clock_timestamp() + $3::interval
		WHERE `+leased+` AND NOT `+mustStop+` RETURNING id) `+requireLeased, ids, tokens, length)
}

// EndLeases removes leased tasks' rows, or fails the transaction with
// CodeLeaseLost. It is a write, and goes last: a read would let a stale holder
// commit. It also starts the keys' retention from now.
func (b *Batch) EndLeases(leases ...Lease) {
	ids, tokens := leaseArgs(leases)
	b.queue(`WITH changed AS (DELETE FROM {schema}.pending WHERE `+leased+` RETURNING id),
		seen AS (UPDATE {schema}.keys SET last_seen = now() WHERE id = ANY ($1::uuid[]) AND last_seen < now()) `+requireLeased, ids, tokens)
}

// Charge counts a run as a crash before it starts, since a task that kills its
// process cannot say so afterwards. Any other end of the run overwrites it.
func (s *Store) Charge(ctx context.Context, l Lease, crashes, attempts int) (held bool, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.pending SET crashes = $3::int, attempts = $4::int WHERE id = $1::uuid AND token = $2::uuid`,
			l.ID.arg(), l.Token.arg(), crashes, attempts).Exec(affected(&held))
	})
	return held, err
}

// DropAside removes a message that was set aside, once the inbox has it.
func (s *Store) DropAside(ctx context.Context, l Lease) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`DELETE FROM {schema}.pending WHERE id = $1::uuid AND token = $2::uuid AND aside`, l.ID.arg(), l.Token.arg())
	})
}

// Release gives back a task that was taken and not run.
func (s *Store) Release(ctx context.Context, l Lease, crashes int, dueIn time.Duration) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.pending SET state = 'retrying', token = NULL, crashes = $3::int, due_at = clock_timestamp() + $4::interval
			WHERE id = $1::uuid AND token = $2::uuid`, l.ID.arg(), l.Token.arg(), crashes, dueIn)
	})
}
