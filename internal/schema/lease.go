package schema

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/pg"
)

// Lease names a task's row and its holder.
type Lease struct{ ID, Token pg.ID }

// LeaseArgs is the leases as two parameters.
func LeaseArgs(leases []Lease) (ids, tokens []pgtype.UUID) {
	for _, l := range leases {
		ids, tokens = append(ids, l.ID.Arg()), append(tokens, l.Token.Arg())
	}
	return ids, tokens
}

// MustStop is true of a task p that is cancelled, and has not begun to be given up.
const MustStop = `(NOT p.abandoning AND NOT p.discarding AND (SELECT cancelled IS NOT NULL FROM {schema}.task_keys WHERE id = p.id)) IS TRUE`

// Of the leases in $1 and $2, Leased is true of the rows that still have one, and
// RequireLeased fails unless the WITH query named changed has them all.
const (
	Leased        = `id = ANY ($1::uuid[]) AND token = ($2::uuid[])[array_position($1::uuid[], id)]`
	RequireLeased = `SELECT CASE WHEN (SELECT count(*) FROM changed) = cardinality($1::uuid[]) THEN true
		ELSE {schema}.fail('` + pg.CodeLeaseLost + `') END`
)

// FenceLeases keeps the leases of distinct tasks from being taken until the transaction ends. It
// fails that with CodeLeaseLost if one is lost, or its task must stop. It renews only those whose
// renewal is late, as it is if it has met this lock, since a new time costs an entry in each index.
func FenceLeases(b *pg.Batch, length time.Duration, leases ...Lease) {
	ids, tokens := LeaseArgs(leases)
	b.Queue(`WITH changed AS (SELECT id, due_at FROM {schema}.task_pending p WHERE `+Leased+` AND NOT `+MustStop+` FOR NO KEY UPDATE),
		renewed AS (UPDATE {schema}.task_pending SET due_at = clock_timestamp() + $3::interval
			WHERE id = ANY (ARRAY(SELECT id FROM changed WHERE due_at < clock_timestamp() + $3::interval * 0.75))) `+RequireLeased, ids, tokens, length)
}
