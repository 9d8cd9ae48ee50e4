package journal

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// MaxRecalled bounds the bytes of the memos that one Recall brings, and those of the
// effects that its caller keeps.
const MaxRecalled = 16 << 20

// recollection is what the ledger holds for a task.
type recollection struct {
	// Memos has all the task's memos. Those past MaxRecalled have no value.
	Memos map[pg.ID][]byte
	// Questions has those of the memos that have one.
	Questions map[pg.ID][]byte
	// OfOtherRequest is set if a request with other content has made one of them.
	OfOtherRequest bool
	// Effects has all the records of its key and its foreign calls, oldest first.
	Effects []*Effect
	// Called says which of those are the task's own calls that did or may have done something.
	Called map[pg.ID]bool
	// Acts is in the order in which they began.
	Acts     []act
	Failures []failureRecord
}

// actsOfTask also says whether the task owes each. It does not owe a call that another task has made under its key.
var actsOfTask = `SELECT id, name, inside, is_call, is_open, ` + ofThisTask("at", "$5") + ` AND NOT (is_call AND EXISTS (
		SELECT FROM {schema}.journal_effect_callers c WHERE effect = a.id AND task <> $5::uuid
			AND attempt = (SELECT attempt FROM {schema}.journal_effects WHERE id = a.id) OFFSET 0)) FROM (
	SELECT id, format('effect %s (%s)', name, label), inside, true, state <> 'done', updated_at FROM {schema}.journal_effects WHERE ` + madeByTask + `
	UNION ALL SELECT id, 'transaction ' || name, inside, false, false, created_at FROM {schema}.journal_memos WHERE ` + ofTask + ` AND inside IS NOT NULL
	UNION ALL SELECT id, kind || ' ' || name, inside, false, false, created_at FROM {schema}.journal_waits WHERE key = $1::text AND task = $5::uuid AND inside IS NOT NULL
	) a(id, name, inside, is_call, is_open, at) ORDER BY at`

// readRecollection reads a task's memos, effects and failures in one round trip.
func readRecollection(ctx context.Context, db *pg.DB, h Holder, request []byte) (r recollection, err error) {
	r.Memos, r.Questions, r.Called = map[pg.ID][]byte{}, map[pg.ID][]byte{}, map[pg.ID]bool{}
	consumer, id, task := h.Consumer, h.Identity, h.Lease.ID.Arg()
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT id, CASE WHEN sum(octet_length(value)) OVER (ROWS UNBOUNDED PRECEDING) <= $5::bigint THEN value END,
				question, coalesce(request <> $6::bytea, false)
			FROM {schema}.journal_memos WHERE `+ofTask, id.Key, id.Scope, consumer, id.Hop, MaxRecalled, request),
			func(rows pgx.Rows) error {
				var memo pg.ID
				var value, question []byte
				var ofOther bool
				err := rows.Scan(&memo, &value, &question, &ofOther)
				r.Memos[memo], r.Questions[memo], r.OfOtherRequest = value, question, r.OfOtherRequest || ofOther
				return err
			})
		pg.Each(b.Queue(actsOfTask, id.Key, id.Scope, consumer, id.Hop, task), func(rows pgx.Rows) error {
			var a act
			var isCall, isOwed bool
			err := rows.Scan(&a.ID, &a.Name, &a.Inside, &isCall, &a.IsOpen, &isOwed)
			r.Called[a.ID] = isCall
			if isOwed {
				r.Acts = append(r.Acts, a)
			}
			return err
		})
		readFailures(b, h, &r.Failures)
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
	OR EXISTS (SELECT FROM {schema}.journal_effect_callers WHERE task = r.id OFFSET 0)
	OR EXISTS (SELECT FROM {schema}.journal_failures WHERE key = r.key OFFSET 0)`,
	pg.UUID("id", func(p TaskKey) pg.ID { return p.ID }),
	pg.Text("key", func(p TaskKey) string { return p.Key }))

// FindRecorded tells found for which of the tasks Recall may bring anything. Even a
// fresh key can have records: another hop's, or those of a request that failed.
func FindRecorded(b *pg.Batch, tasks []TaskKey, found func(map[pg.ID]bool)) {
	pg.ReturnedIDs(findRecorded.Queue(b, tasks), found)
}
