package queue

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// incomingTask is a task on its way into the queue.
type incomingTask struct {
	Consumer    string
	Identity    semel.Identity
	OrderingKey string
	// Route is the subject of its handler, or empty.
	Route   string
	Message *schema.Message
	// Parked is its row in task_pending, if it has one.
	Parked pg.ID
	// Awaited is set if a parent waits for it.
	Awaited bool

	ancestors []pg.ID
}

// maxShownKey is how much of an ordering key is kept for operators.
const maxShownKey = 256

var incomingColumns = []pg.Column[*incomingTask]{
	pg.Bigint("stream_seq", func(t *incomingTask) uint64 { return t.Message.Sequence }),
	pg.Time("stored_at", func(t *incomingTask) time.Time { return t.Message.StoredAt }),
	pg.UUID("task", func(t *incomingTask) pg.ID { return schema.TaskID(t.Consumer, t.Identity) }),
	pg.UUID("track", func(t *incomingTask) pg.ID { return trackID(t.Consumer, t.Identity, t.OrderingKey) }),
	pg.UUID("parked", func(t *incomingTask) pg.ID { return t.Parked }),
	pg.Text("scope", func(t *incomingTask) string { return t.Identity.Scope }),
	pg.Text("key", func(t *incomingTask) string { return t.Identity.Key }),
	pg.Text("ordering_key", func(t *incomingTask) string { return text.Clip(t.OrderingKey, maxShownKey) }),
	pg.Text("route", func(t *incomingTask) string { return text.Safe(t.Route) }),
	pg.Text("stream", func(t *incomingTask) string { return t.Message.Stream }),
	pg.Bytes("envelope", func(t *incomingTask) []byte { return t.Message.Envelope() }),
	pg.Bytes("payload", func(t *incomingTask) []byte { return pg.NotNull(t.Message.Payload) }),
	pg.Text("ancestors", func(t *incomingTask) string { return strings.Join(pg.ColumnOf(t.ancestors, pg.ID.String), ",") }),
}

// inStreamOrder has each message once. With one order everywhere, two copies cannot deadlock.
func inStreamOrder(tasks []*incomingTask) []*incomingTask {
	inStream := func(a, b *incomingTask) int {
		return cmp.Or(cmp.Compare(a.Message.Sequence, b.Message.Sequence), a.Message.StoredAt.Compare(b.Message.StoredAt))
	}
	tasks = slices.SortedFunc(slices.Values(tasks), inStream)
	return slices.CompactFunc(tasks, func(a, b *incomingTask) bool { return inStream(a, b) == 0 })
}

// copyIn inserts the rows of a relation r. The watermark is read now, since a
// purge holds it back only for messages that have not been acked. A message that
// is there already is written again, so that the commit waits for a standby.
func copyIn(rows, due string) string {
	return `INSERT INTO {schema}.queued_intake AS i (consumer, stream_seq, stored_at, task, track, parked, due, unrun_at,
			scope, key, ordering_key, route, stream, envelope, payload, ancestors)
		SELECT $1::text, stream_seq, stored_at, task, track, parked, ` + due + `,
			coalesce((SELECT last_seen FROM {schema}.task_keys k WHERE k.id = r.task),
				CASE WHEN stored_at <= (SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text) THEN stored_at END,
				greatest(now(), stored_at)),
			scope, key, ordering_key, route, stream, envelope, payload, string_to_array(nullif(ancestors, ''), ',')::uuid[]
		FROM ` + rows + `
		ON CONFLICT (consumer, stream_seq, stored_at) DO UPDATE SET parked = coalesce(excluded.parked, i.parked), due = i.due OR excluded.due`
}

var copyMessages = pg.NewBulk(copyIn("{rows}", "false"), incomingColumns...)

// Copy stores messages, which may then be acked.
func (q *store) Copy(ctx context.Context, tasks []*incomingTask) error {
	if err := q.findAncestors(ctx, tasks); err != nil {
		return err
	}
	return q.db.Do(ctx, func(b *pg.Batch) { copyMessages.Queue(b, inStreamOrder(tasks), q.consumer) })
}

// unplacedMessages describes the messages that have been copied and not placed.
type unplacedMessages struct {
	// LastArrival is 0 if there are none.
	LastArrival int64
	TopSequence uint64
	// Oddest is the newest of them that was stored before one with no higher sequence,
	// if OutOfStep is set, and otherwise the one with TopSequence.
	Oddest    schema.Message
	OutOfStep bool
	// Reused is set if another of them has the sequence of Oddest.
	Reused bool
}

// Unplaced reads them.
func (q *store) Unplaced(ctx context.Context) (u unplacedMessages, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT max(arrival) OVER (), max(stream_seq) OVER (), stream_seq, stored_at, out_of_step, reused FROM (
				SELECT arrival, stream_seq, stored_at, max(stored_at) OVER (ORDER BY stream_seq) > stored_at AS out_of_step,
					count(*) OVER (ORDER BY stream_seq RANGE CURRENT ROW) > 1 AS reused
				FROM {schema}.queued_intake WHERE consumer = $1::text) i
			ORDER BY out_of_step DESC, stored_at DESC, stream_seq DESC LIMIT 1`, q.consumer),
			func(rows pgx.Rows) error {
				return rows.Scan(&u.LastArrival, &u.TopSequence, &u.Oddest.Sequence, &u.Oddest.StoredAt, &u.OutOfStep, &u.Reused)
			})
	})
	return u, err
}

// horizon selects messages of which every earlier one is known to be in Postgres.
type horizon struct {
	Sequence uint64
	// Arrival and StoredAt are further upper bounds, if they are set.
	Arrival  int64
	StoredAt time.Time
}

// maxPlaced is about the most messages that one Place moves. Nothing is taken from
// the queue meanwhile.
const maxPlaced = 1000

const withinHorizon = `consumer = $1::text AND stream_seq <= $2::bigint
	AND ($3::bigint = 0 OR arrival <= $3::bigint) AND coalesce(stored_at <= $4::timestamptz, true)`

// place has the consumer in $1, the horizon in $2 to $4, and the limits in $5 and $6.
// It deletes by range and not by ctid, which would miss a row that Copy is writing again.
// The range ends before a descendant whose ancestor may be in it, and has no place yet.
//
// A copy of a task that has ended, or that waits for a person, needs only an
// answer, and gets a track to itself. A copy of a task in the queue goes right
// behind it. An awaited descendant goes just ahead of its nearest ancestor in the
// track. All else goes to the end.
const place = `WITH moved AS (
		DELETE FROM {schema}.queued_intake WHERE ` + withinHorizon + ` AND stream_seq <= (
			SELECT greatest(min(stream_seq), least(max(stream_seq), min(stream_seq) FILTER (WHERE may_follow_ancestor) - 1)) FROM (
			SELECT stream_seq, sum(size) OVER so_far - size AS before, awaited AND sum(parked) OVER so_far > parked AS may_follow_ancestor FROM (
				SELECT stream_seq, octet_length(envelope) + octet_length(payload) AS size, ancestors IS NOT NULL AS awaited,
					(parked IS NOT NULL)::int AS parked FROM {schema}.queued_intake
				WHERE ` + withinHorizon + ` ORDER BY stream_seq LIMIT $5::int) oldest
			WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)) sized WHERE before < $6::bigint)
		RETURNING *),
	numbered AS (
		SELECT m.*, (SELECT placed FROM {schema}.queued_consumers WHERE consumer = $1::text) + row_number() OVER (ORDER BY stream_seq, stored_at) AS serial,
			k.last_seen, m.parked IS NULL AND k.last_seen IS NOT NULL AND (k.outcome IS NOT NULL OR EXISTS (
				SELECT FROM {schema}.task_pending p WHERE p.id = m.task AND p.state IN ('held', 'dead') AND p.stream_seq <> m.stream_seq OFFSET 0)) AS answered
		FROM moved m LEFT JOIN LATERAL (SELECT outcome, last_seen FROM {schema}.task_keys k WHERE k.id = m.task OFFSET 0) k ON true),
	alone AS (
		SELECT n.*, coalesce(original.track, n.track) AS own_track, coalesce(original.position, ancestor.position, n.serial) AS own_position,
			coalesce(original.rank, ancestor.rank - 1, 0) AS own_rank, original.track IS NOT NULL AS is_copy
		FROM numbered n
		LEFT JOIN LATERAL (SELECT track, position, rank, stream_seq = n.stream_seq AND stored_at = n.stored_at AS same_message
			FROM (SELECT * FROM {schema}.queued_entries WHERE task = n.task OFFSET 0) e
			ORDER BY same_message DESC, track = n.track DESC, serial LIMIT 1) known ON true
		LEFT JOIN LATERAL (SELECT known.* WHERE known.track = n.track OR n.last_seen IS NULL) original ON true
		LEFT JOIN LATERAL (SELECT * FROM (SELECT e.position, e.rank FROM unnest(n.ancestors) AS a(task),
			LATERAL (SELECT * FROM {schema}.queued_entries WHERE task = a.task OFFSET 0) e
			WHERE e.track = n.track ORDER BY e.position, e.rank LIMIT 1) found WHERE n.ancestors IS NOT NULL OFFSET 0) ancestor ON true
		WHERE known.same_message IS NOT TRUE),
	placed AS MATERIALIZED (
		SELECT *, CASE WHEN answered THEN gen_random_uuid() ELSE first_value(own_track) OVER copies END AS to_track,
			CASE WHEN answered THEN serial ELSE first_value(own_position) OVER copies END AS position,
			CASE WHEN answered THEN 0 ELSE first_value(own_rank) OVER copies END AS rank,
			last_seen IS NULL AND NOT is_copy AND row_number() OVER copies = 1
				AND unrun_at > coalesce((SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text), '-infinity') AS is_new
		FROM alone WINDOW copies AS (PARTITION BY task ORDER BY answered, serial)),
	entries AS (
		INSERT INTO {schema}.queued_entries (track, position, rank, serial, task, parked, due, unrun_at, stream_seq, stored_at, key, route, stream, envelope, payload)
		SELECT to_track, position, rank, serial, task, parked, due, CASE WHEN NOT is_new THEN least(unrun_at, last_seen) END,
			stream_seq, stored_at, key, route, stream, envelope, payload FROM placed),
	tracks AS (
		INSERT INTO {schema}.queued_tracks (id, position, consumer, scope, route, ordering_key, state)
		SELECT DISTINCT ON (to_track) to_track, position, $1::text, scope, route, CASE WHEN answered THEN '' ELSE ordering_key END, 'ready'
		FROM placed ORDER BY to_track, position, rank, serial
		ON CONFLICT (id) DO NOTHING),
	overtaken AS (
		UPDATE {schema}.queued_tracks SET state = 'ready' WHERE id = ANY (ARRAY(SELECT to_track FROM placed WHERE rank < 0)) AND state || '' = 'blocked'),
	counted AS (
		UPDATE {schema}.queued_consumers SET placed = placed + (SELECT count(*) FROM moved) WHERE consumer = $1::text AND EXISTS (SELECT FROM moved))
	SELECT count(*) FROM moved`

// Place gives the oldest messages within a horizon their positions. It returns
// how many it moved.
func (q *store) Place(ctx context.Context, h horizon) (messages int, err error) {
	err = q.change(ctx, func(b *pg.Batch) {
		b.Queue(place, q.consumer, int64(h.Sequence), h.Arrival, pg.TimeArg(h.StoredAt), maxPlaced, maxQueueBytes).
			QueryRow(func(row pgx.Row) error { return row.Scan(&messages) })
	})
	return messages, err
}
