package queue

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// incomingTask is a task on its way to its place in the queue.
type incomingTask struct {
	Consumer string
	Identity semel.Identity
	// OrderingKey counts only if Ordered is set, which says that the copy has ordering keys.
	OrderingKey string
	Ordered     bool
	// Route is the subject of its handler, or empty.
	Route    string
	Priority int32
	Message  *schema.Message
	// Row is its row in task_pending, if it has one already.
	Row pg.ID
	// Awaited is set if a parent waits for it.
	Awaited bool

	ancestors []pg.ID
}

// maxShownKey is how much of an ordering key is kept for operators.
const maxShownKey = 256

// incomingColumns leaves out the message of a task that has a row.
func incomingColumns(more ...pg.Column[*incomingTask]) []pg.Column[*incomingTask] {
	unlessStored := func(part func(*schema.Message) []byte) func(*incomingTask) []byte {
		return func(t *incomingTask) []byte {
			if !t.Row.IsZero() {
				return []byte{}
			}
			return pg.NotNull(part(t.Message))
		}
	}
	return append(more,
		pg.Bigint("stream_seq", func(t *incomingTask) uint64 { return t.Message.Sequence }),
		pg.Time("stored_at", func(t *incomingTask) time.Time { return t.Message.StoredAt }),
		pg.UUID("task", func(t *incomingTask) pg.ID { return schema.TaskID(t.Consumer, t.Identity) }),
		pg.Text("scope", func(t *incomingTask) string { return t.Identity.Scope }),
		pg.Text("key", func(t *incomingTask) string { return t.Identity.Key }),
		pg.Text("hop", func(t *incomingTask) string { return t.Identity.Hop }),
		pg.Text("route", func(t *incomingTask) string { return text.Safe(t.Route) }),
		pg.Int("priority", func(t *incomingTask) int { return int(t.Priority) }),
		pg.Text("subject", func(t *incomingTask) string { return text.Safe(t.Message.Subject) }),
		pg.Text("stream", func(t *incomingTask) string { return t.Message.Stream }),
		pg.Bytes("envelope", unlessStored((*schema.Message).Envelope)),
		pg.Bytes("payload", unlessStored(func(m *schema.Message) []byte { return m.Payload })))
}

func (t *incomingTask) shownKey() string { return text.Clip(t.OrderingKey, maxShownKey) }

// inStreamOrder has each message once. With one order everywhere, two copies cannot deadlock.
func inStreamOrder(tasks []*incomingTask) []*incomingTask {
	inStream := func(a, b *incomingTask) int {
		return cmp.Or(cmp.Compare(a.Message.Sequence, b.Message.Sequence), a.Message.StoredAt.Compare(b.Message.StoredAt))
	}
	tasks = slices.SortedFunc(slices.Values(tasks), inStream)
	return slices.CompactFunc(tasks, func(a, b *incomingTask) bool { return inStream(a, b) == 0 })
}

const watermark = `(SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text)`

// unrunAt is for a message r whose key may have run. The watermark is read before the ack,
// since a purge holds it back only for messages that have not been acked.
const unrunAt = `(SELECT last_seen FROM {schema}.task_keys k WHERE k.id = r.task), CASE WHEN stored_at <= ` + watermark + ` THEN stored_at END`

// insertQueued starts the statement that makes rows of messages. What it selects is followed by
// the id, due_at, unrun_at, ordering_key, and the columns that are given. While such a row
// is there its key is not purged, so a task that had not run by then is never too old.
func insertQueued(columns string) string {
	return `INSERT INTO {schema}.task_pending (aside, consumer, state, reason, error, attempts, stalls, crashes, abandoning,
			scope, key, hop, route, priority, subject, envelope, payload, stream, stream_seq, stored_at, id, due_at, unrun_at, ordering_key` + columns + `)
		SELECT true, $1::text, 'queued', '', '', 0, 0, 0, false,
			scope, key, hop, route, priority, subject, envelope, payload, stream, stream_seq, stored_at, `
}

var (
	queueUnordered = pg.NewBulk(`WITH queued AS (`+insertQueued("")+`id, clock_timestamp(), coalesce(`+unrunAt+`, 'infinity'), CASE WHEN ordered THEN '' END
			FROM {rows} ON CONFLICT (id) DO NOTHING RETURNING scope, route, priority, due_at) `+dueTurns("queued"),
		incomingColumns(
			pg.UUID("id", func(t *incomingTask) pg.ID { return schema.AsideID(t.Consumer, t.Message) }),
			pg.Bool("ordered", func(t *incomingTask) bool { return t.Ordered }))...)

	takeIn = pg.NewBulk(`INSERT INTO {schema}.queued_intake AS i (consumer, stream_seq, stored_at, task, track, parked, unrun_at,
				scope, key, hop, ordering_key, route, priority, subject, stream, envelope, payload, ancestors)
			SELECT $1::text, stream_seq, stored_at, task, track, parked, coalesce(`+unrunAt+`, greatest(now(), stored_at)),
				scope, key, hop, ordering_key, route, priority, subject, stream, envelope, payload, string_to_array(nullif(ancestors, ''), ',')::uuid[]
			FROM {rows} ON CONFLICT (consumer, stream_seq, stored_at) DO UPDATE SET parked = i.parked OR excluded.parked`,
		incomingColumns(
			pg.UUID("track", func(t *incomingTask) pg.ID { return trackID(t.Consumer, t.Identity, t.OrderingKey) }),
			pg.Text("ordering_key", (*incomingTask).shownKey),
			pg.Bool("parked", func(t *incomingTask) bool { return !t.Row.IsZero() }),
			pg.Text("ancestors", func(t *incomingTask) string { return strings.Join(pg.ColumnOf(t.ancestors, pg.ID.String), ",") }))...)
)

// shareIntake keeps intake_from as it is until the commit. It is also a write, so that the commit
// waits for a standby even if every message is there already.
const shareIntake = `SELECT FROM {schema}.queued_consumers WHERE consumer = $1::text FOR KEY SHARE`

// queueIntake adds the tasks that have an ordering key to queued_intake.
func (q *store) queueIntake(b *pg.Batch, tasks []*incomingTask) {
	ordered := inStreamOrder(slices.DeleteFunc(slices.Clone(tasks), func(t *incomingTask) bool { return t.OrderingKey == "" }))
	b.Queue(shareIntake, q.consumer)
	if len(ordered) == 0 {
		return
	}
	b.Queue(`UPDATE {schema}.queued_consumers SET intake_from = $2::bigint WHERE consumer = $1::text AND intake_from > $2::bigint`,
		q.consumer, int64(ordered[0].Message.Sequence))
	takeIn.Queue(b, ordered, q.consumer)
}

// Copy stores messages, which may then be acked. Those with no ordering key are due at once.
func (q *store) Copy(ctx context.Context, tasks []*incomingTask) (due []dueTurn, err error) {
	if err := q.findAncestors(ctx, tasks); err != nil {
		return nil, err
	}
	unordered := inStreamOrder(slices.DeleteFunc(slices.Clone(tasks), func(t *incomingTask) bool { return t.OrderingKey != "" }))
	err = q.db.Do(ctx, func(b *pg.Batch) {
		q.queueIntake(b, tasks)
		if len(unordered) > 0 {
			readTurns(queueUnordered.Queue(b, unordered, q.consumer), &due)
		}
	})
	return due, err
}

// File gives tasks that have rows their turns. One that has an ordering key and no track waits to be placed.
func (q *store) File(ctx context.Context, tasks []*incomingTask) error {
	if err := q.findAncestors(ctx, tasks); err != nil {
		return err
	}
	tasks = slices.SortedFunc(slices.Values(tasks), func(a, b *incomingTask) int { return slices.Compare(a.Row[:], b.Row[:]) })
	return q.change(ctx, func(b *pg.Batch) {
		for _, t := range tasks {
			b.Queue(`UPDATE {schema}.task_pending SET scope = $2::text, key = $3::text, hop = $4::text, route = $5::text, priority = $6::int,
					ordering_key = CASE WHEN track IS NULL AND $7::boolean THEN $8::text ELSE ordering_key END,
					behind = behind OR track IS NULL AND $8::text <> '' WHERE id = $1::uuid`,
				t.Row.Arg(), t.Identity.Scope, t.Identity.Key, t.Identity.Hop, text.Safe(t.Route), t.Priority, t.Ordered, t.shownKey())
		}
		q.queueIntake(b, tasks)
	})
}
