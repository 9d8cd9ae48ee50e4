package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Lease names a task's row and its holder.
type Lease struct{ ID, Token ID }

// Renew extends leases, and returns those whose tasks must stop: true for one
// that is lost, and false for one that is cancelled. It passes over a row that is
// locked: while it is, nobody can take it over.
func (s *Store) Renew(ctx context.Context, leases []Lease, length time.Duration) (lost map[Lease]bool, err error) {
	ids, tokens := make([]ID, len(leases)), make([]ID, len(leases))
	for i, l := range leases {
		ids[i], tokens[i] = l.ID, l.Token
	}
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
			idArgs(ids), idArgs(tokens), length),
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

// fence renews a lease. It fails the transaction with CodeLeaseLost if that is
// lost, or its task must stop.
func (b *Batch) fence(l Lease, length time.Duration) {
	b.queue(`WITH held AS (UPDATE {schema}.pending p SET due_at = clock_timestamp() + $3::interval
			WHERE id = $1::uuid AND token = $2::uuid AND NOT `+mustStop+` RETURNING id)
		SELECT CASE WHEN EXISTS (SELECT FROM held) THEN true ELSE {schema}.fail('`+CodeLeaseLost+`') END`,
		l.ID.arg(), l.Token.arg(), length)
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
