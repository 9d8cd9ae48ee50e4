package journal

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// MaxRecalled bounds the bytes of the memos that one Recall brings, and those of the
// effects that its caller keeps.
const MaxRecalled = 16 << 20

// Recollection is what the ledger holds for a task.
type Recollection struct {
	// Memos has all the task's memos. Those past MaxRecalled have no value.
	Memos map[pg.ID][]byte
	// Effects has all the records of its key and its foreign calls, oldest first.
	Effects []*Effect
	// Called says which of those are the calls that CallsMade returns.
	Called map[pg.ID]bool
}

// readRecollection reads a task's memos and effects in one round trip.
func readRecollection(ctx context.Context, db *pg.DB, consumer string, id semel.Identity) (r Recollection, err error) {
	r.Memos = map[pg.ID][]byte{}
	task := schema.TaskID(consumer, id).Arg()
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT id, CASE WHEN sum(octet_length(value)) OVER (ROWS UNBOUNDED PRECEDING) <= $5::bigint THEN value END
			FROM {schema}.journal_memos WHERE `+ofTask, id.Key, id.Scope, consumer, id.Hop, MaxRecalled),
			func(rows pgx.Rows) error {
				var memo pg.ID
				var value []byte
				err := rows.Scan(&memo, &value)
				r.Memos[memo] = value
				return err
			})
		pg.ReturnedIDs(b.Queue(`SELECT id FROM {schema}.journal_effects WHERE `+madeByTask, id.Key, id.Scope, consumer, id.Hop, task),
			func(called map[pg.ID]bool) { r.Called = called })
		ReadEffects(b, &r.Effects, `id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE key = $1::text AND scope = $2::text) || `+
			ForeignCalls("$3")+`) ORDER BY created_at`, id.Key, id.Scope, task)
	})
	return r, err
}

// TaskKey is a task and its key.
type TaskKey struct {
	ID  pg.ID
	Key string
}

var findRecorded = pg.NewBulk(`SELECT id FROM {rows} WHERE
	EXISTS (SELECT FROM {schema}.journal_memos WHERE key = r.key OFFSET 0) OR EXISTS (SELECT FROM {schema}.journal_effects WHERE key = r.key OFFSET 0)
	OR EXISTS (SELECT FROM {schema}.journal_effect_callers WHERE task = r.id OFFSET 0)`,
	pg.UUID("id", func(p TaskKey) pg.ID { return p.ID }),
	pg.Text("key", func(p TaskKey) string { return p.Key }))

// FindRecorded tells found for which of the tasks Recall may bring anything. Even a
// fresh key can have records: another hop's, or those of a request that failed.
func FindRecorded(b *pg.Batch, tasks []TaskKey, found func(map[pg.ID]bool)) {
	pg.ReturnedIDs(findRecorded.Queue(b, tasks), found)
}
