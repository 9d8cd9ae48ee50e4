package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Lease names a task's row and its holder.
type Lease struct{ ID, Token ID }

// Renew extends leases, and returns those that are lost. It passes over a row
// that is locked: while it is, nobody can take it over.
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
			SELECT id, token FROM mine WHERE token IS DISTINCT FROM (SELECT token FROM {schema}.pending WHERE id = mine.id)`,
			idArgs(ids), idArgs(tokens), length),
			func(rows pgx.Rows) error {
				var l Lease
				err := rows.Scan(&l.ID, &l.Token)
				lost[l] = true
				return err
			})
	})
	return lost, err
}

// fence renews a lease, or fails the transaction with CodeLeaseLost.
func (b *Batch) fence(l Lease, length time.Duration) {
	b.queue(`WITH held AS (UPDATE {schema}.pending SET due_at = clock_timestamp() + $3::interval
			WHERE id = $1::uuid AND token = $2::uuid RETURNING id)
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
