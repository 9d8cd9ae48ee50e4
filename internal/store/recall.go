package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
)

// MaxRecalled bounds the bytes of the memos that one Recall brings, and those of the
// effects that its caller keeps.
const MaxRecalled = 16 << 20

// Recollection is what the ledger holds for a task.
type Recollection struct {
	// Memos has all the task's memos. Those past MaxRecalled have no value.
	Memos map[ID][]byte
	// Effects has all the records of its key and its foreign calls, oldest first.
	Effects []*Effect
	// Called says which of those are the calls that CallsMade returns.
	Called map[ID]bool
}

// Recall reads a task's memos and effects in one round trip.
func (s *Store) Recall(ctx context.Context, consumer string, id semel.Identity) (r Recollection, err error) {
	r.Memos = map[ID][]byte{}
	task := TaskID(consumer, id).arg()
	err = s.do(ctx, func(b *Batch) {
		each(b.queue(`SELECT id, CASE WHEN sum(octet_length(value)) OVER (ROWS UNBOUNDED PRECEDING) <= $5::bigint THEN value END
			FROM {schema}.memos WHERE `+ofTask, id.Key, id.Scope, consumer, id.Hop, MaxRecalled),
			func(rows pgx.Rows) error {
				var memo ID
				var value []byte
				err := rows.Scan(&memo, &value)
				r.Memos[memo] = value
				return err
			})
		returnedIDs(b.queue(`SELECT id FROM {schema}.effects WHERE `+madeByTask, id.Key, id.Scope, consumer, id.Hop, task),
			func(called map[ID]bool) { r.Called = called })
		b.effects(&r.Effects, `id = ANY (ARRAY(SELECT id FROM {schema}.effects WHERE key = $1::text AND scope = $2::text) || `+
			foreignCalls("$3")+`) ORDER BY created_at`, id.Key, id.Scope, task)
	})
	return r, err
}

var findRecorded = newBulk(1, `id uuid, key text`, `SELECT id FROM {rows} WHERE
	EXISTS (SELECT FROM {schema}.memos WHERE key = r.key OFFSET 0) OR EXISTS (SELECT FROM {schema}.effects WHERE key = r.key OFFSET 0)
	OR EXISTS (SELECT FROM {schema}.effect_callers WHERE task = r.id OFFSET 0)`)

// FindRecorded tells found for which of the tasks Recall may bring anything. Even a
// fresh key can have records: another hop's, or those of a request that failed.
func (b *Batch) FindRecorded(tasks []*Pending, found func(map[ID]bool)) {
	returnedIDs(b.queue(findRecorded.of(len(tasks)),
		column(tasks, func(p *Pending) pgtype.UUID { return p.ID.arg() }),
		column(tasks, func(p *Pending) string { return p.Key })), found)
}
