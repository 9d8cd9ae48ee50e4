package queue

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// store is the queue in Postgres: one consumer's messages that have been acked and
// wait for their turn.
//
// Order rests on two facts. No task is placed ahead of one that is there already,
// unless that one awaits it. And an entry is deleted only when its task has ended.
// So whatever was once first in its track may run at any later time, and a copy
// that acts on an old answer meets the key's claim, as for any duplicate. A track's
// lease only spares such meetings, and counts towards the cap of its scope.
type store struct {
	db       *pg.DB
	consumer string
	// Lease is how long a track that was taken stays so without a renewal.
	Lease time.Duration
	// PassDead lets a track go on past a task that is dead.
	PassDead bool
}

// newStore returns a consumer's queue.
func newStore(db *pg.DB, consumer string) *store { return &store{db: db, consumer: consumer} }

// trackID is the track of a task. With no ordering key, it has one to itself.
func trackID(consumer string, id semel.Identity, orderingKey string) pg.ID {
	if orderingKey == "" {
		return schema.TaskID(consumer, id)
	}
	return pg.HashID("semel/track/v1", consumer, id.Scope, orderingKey)
}

// maxQueueBytes bounds the messages that one statement moves or reads, but for the last.
const maxQueueBytes = 16 << 20

// change runs statements that change entries or tracks. One lock for the whole
// queue puts them in a row, so each statement sees all earlier changes and may
// find rows by ctid. It is held for no round trip, and the answers must be small,
// so that a frozen client cannot keep it.
//
// The commit does not wait for the disk. All that a crash can lose is worked out
// again, and a task that relies on it commits later in the same log.
func (q *store) change(ctx context.Context, fill func(*pg.Batch)) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT set_config('synchronous_commit', 'off', true), set_config('lock_timeout', '5s', true)`)
		b.Lock(q.consumer + "/queue")
		fill(b)
	})
}

// Open records that the consumer has a queue. It reports whether the tasks that
// are parked have their places in it.
func (q *store) Open(ctx context.Context) (adopted bool, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.queued_consumers AS q (consumer) VALUES ($1::text)
			ON CONFLICT (consumer) DO UPDATE SET adopted = q.adopted RETURNING adopted`, q.consumer).
			QueryRow(func(row pgx.Row) error { return row.Scan(&adopted) })
	})
	return adopted, err
}

// Exists reports whether a copy has opened the queue.
func (q *store) Exists(ctx context.Context) (exists bool, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT FROM {schema}.queued_consumers WHERE consumer = $1::text`, q.consumer).Exec(pg.Affected(&exists))
	})
	return exists, err
}

// SetAdopted changes what Open reports, and says whether the consumer has a queue.
func (q *store) SetAdopted(ctx context.Context, adopted bool) (exists bool, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.queued_consumers SET adopted = $2::boolean WHERE consumer = $1::text`, q.consumer, adopted).Exec(pg.Affected(&exists))
	})
	return exists, err
}

// Parked lists the next of the consumer's unfinished tasks by id, with their
// messages and nothing of their progress.
func (q *store) Parked(ctx context.Context, after pg.ID) (rows []*task.Pending, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT id, aside, scope, key, hop, envelope, payload, stream, stream_seq, stored_at FROM (
				SELECT *, sum(size) OVER (ORDER BY id) - size AS before FROM (
					SELECT *, octet_length(envelope) + coalesce(octet_length(payload), 0) AS size FROM {schema}.task_pending
					WHERE id > $2::uuid AND consumer || '' = $1::text AND state <> 'conflict' AND envelope IS NOT NULL AND stored_at IS NOT NULL
					ORDER BY id LIMIT 1000) page) p
			WHERE before < $3::bigint ORDER BY id`, q.consumer, after.String(), maxQueueBytes),
			func(r pgx.Rows) error {
				p := new(task.Pending)
				m := &p.Message
				var envelope []byte
				err := r.Scan(&p.ID, &p.Aside, &p.Scope, &p.Key, &p.Hop, &envelope, &m.Payload, &m.Stream, &m.Sequence, &m.StoredAt)
				p.Unreadable = m.OpenEnvelope(envelope)
				rows = append(rows, p)
				return err
			})
	})
	return rows, err
}

// firstEntries selects the entries of the track t, in their order.
const firstEntries = `FROM {schema}.queued_entries e WHERE e.track = t.id AND e.position >= t.position ORDER BY e.position, e.rank, e.serial`

// parkedRow selects the row in task_pending that keeps the entry e from ending. A row
// with another message is not this entry's, which is then only a copy of it.
const parkedRow = `FROM {schema}.task_pending p WHERE p.id = ANY (ARRAY[e.task, e.parked])
	AND p.stream_seq = e.stream_seq AND p.stored_at = e.stored_at AND p.state <> 'conflict'`

// hasEnded is true of a parked entry e that its track need not wait for. passDead is a boolean.
func hasEnded(passDead string) string {
	return `e.parked IS NOT NULL AND NOT EXISTS (SELECT ` + parkedRow + ` AND NOT (` + passDead + ` AND p.state = 'dead') OFFSET 0)`
}
