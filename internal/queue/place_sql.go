package queue

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// inIntake is true of the consumer's messages in queued_intake. It passes over the rows that are
// gone, which an old transaction keeps in the index.
const inIntake = `consumer = $1::text AND stream_seq >= (SELECT intake_from FROM {schema}.queued_consumers WHERE consumer = $1::text)`

// SkipPlaced moves intake_from towards a sequence, unless messages are being copied.
func (q *store) SkipPlaced(ctx context.Context, to uint64) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT set_config('synchronous_commit', 'off', true), set_config('semel.locked', count(*)::text, true) FROM (
			SELECT FROM {schema}.queued_consumers WHERE consumer = $1::text AND intake_from < $2::bigint FOR UPDATE SKIP LOCKED) c`, q.consumer, int64(to))
		b.Queue(`UPDATE {schema}.queued_consumers SET intake_from = least($2::bigint, (SELECT min(stream_seq) FROM {schema}.queued_intake WHERE `+inIntake+`))
			WHERE consumer = $1::text AND current_setting('semel.locked') = '1'`, q.consumer, int64(to))
	})
}

// unplacedMessages describes the messages that have been copied and not placed.
type unplacedMessages struct {
	// TopSequence is 0 if there are none.
	TopSequence uint64
	// Oddest is the newest of them that was stored before one with no higher sequence,
	// if OutOfStep is set, and otherwise the one with TopSequence.
	Oddest    schema.Message
	OutOfStep bool
	// Reused is set if another of them has the sequence of Oddest.
	Reused bool
	// Newest is when the last of them was stored.
	Newest time.Time
	// Unordered is not 0 if a copy without ordering keys may have parked earlier tasks.
	Unordered int64
}

// Unplaced reads them.
func (q *store) Unplaced(ctx context.Context) (u unplacedMessages, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT max(stream_seq) OVER (), max(stored_at) OVER (), stream_seq, stored_at, out_of_step, reused FROM (
				SELECT stream_seq, stored_at, max(stored_at) OVER (ORDER BY stream_seq) > stored_at AS out_of_step,
					count(*) OVER (ORDER BY stream_seq RANGE CURRENT ROW) > 1 AS reused
				FROM {schema}.queued_intake WHERE `+inIntake+`) i
			ORDER BY out_of_step DESC, stored_at DESC, stream_seq DESC LIMIT 1`, q.consumer),
			func(rows pgx.Rows) error {
				return rows.Scan(&u.TopSequence, &u.Newest, &u.Oddest.Sequence, &u.Oddest.StoredAt, &u.OutOfStep, &u.Reused)
			})
		pg.Each(b.Queue(`SELECT unordered FROM {schema}.queued_consumers WHERE consumer = $1::text`, q.consumer),
			func(rows pgx.Rows) error { return rows.Scan(&u.Unordered) })
	})
	return u, err
}

// horizon selects messages of which every earlier one is known to be in Postgres.
type horizon struct {
	Sequence uint64
	// StoredAt is a further upper bound, if it is set.
	StoredAt time.Time
}

// maxPlaced is about the most messages that one Place moves. Nothing is taken from
// the queue meanwhile.
const maxPlaced = 1000

const withinHorizon = inIntake + ` AND stream_seq <= $2::bigint AND coalesce(stored_at <= $3::timestamptz, true)`

// The parts of the statement place, which has the consumer in $1, the horizon in $2 and $3, the limits in $4 and $5,
// and the floors in $6 and $7.
var (
	// moved goes by range, which includes a row that Copy is writing again. The range ends
	// before a descendant whose ancestor may be in it, and has no place yet.
	moved = `moved AS (
		DELETE FROM {schema}.queued_intake WHERE ` + withinHorizon + ` AND stream_seq <= (
			SELECT greatest(min(stream_seq), least(max(stream_seq), min(stream_seq) FILTER (WHERE may_follow_ancestor) - 1)) FROM (
			SELECT stream_seq, sum(size) OVER so_far - size AS before, awaited AND sum(parked) OVER so_far > parked AS may_follow_ancestor FROM (
				SELECT stream_seq, ` + messageSize + ` AS size, ancestors IS NOT NULL AS awaited, parked::int FROM {schema}.queued_intake
				WHERE ` + withinHorizon + ` ORDER BY stream_seq LIMIT $4::int) oldest
			WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)) sized WHERE before < $5::bigint)
		RETURNING *)`

	// located has each message's own place. A copy of a task that has ended, or that waits for a
	// person, needs only an answer, and gets no track. A copy of a task in a track goes right behind it.
	// An awaited descendant goes just ahead of its nearest ancestor in the track. All else goes to the end.
	located = `numbered AS MATERIALIZED (SELECT *, nextval('{schema}.queued_positions') AS serial FROM (SELECT * FROM moved ORDER BY stream_seq, stored_at) m),
	located AS (
		SELECT n.*, k.last_seen, NOT n.parked AND (k.outcome IS NOT NULL OR known.state IN ('held', 'dead') AND NOT known.aside) IS TRUE AS answered,
			coalesce(original.track, n.track) AS own_track, coalesce(original.position, ancestor.position, n.serial) AS own_position,
			coalesce(original.rank, ancestor.rank - 1, 0) AS own_rank
		FROM numbered n
		LEFT JOIN LATERAL (SELECT outcome, last_seen FROM {schema}.task_keys WHERE id = n.task OFFSET 0) k ON true
		LEFT JOIN LATERAL (SELECT state, aside, track, position, rank, stream_seq = n.stream_seq AND stored_at = n.stored_at AS same_message
			FROM {schema}.task_pending WHERE key = n.key AND scope || '' = n.scope AND hop = n.hop AND consumer || '' = $1::text
			ORDER BY same_message DESC NULLS LAST, aside, serial LIMIT 1) known ON NOT n.parked
		LEFT JOIN LATERAL (SELECT known.* WHERE known.track = n.track OR known.track IS NOT NULL AND k.last_seen IS NULL) original ON true
		LEFT JOIN LATERAL (SELECT * FROM (SELECT p.position, p.rank FROM unnest(n.ancestors) AS a(id),
			LATERAL (SELECT * FROM {schema}.task_pending WHERE id = a.id OFFSET 0) p
			WHERE p.track = n.track ORDER BY p.position, p.rank LIMIT 1) found WHERE n.ancestors IS NOT NULL OFFSET 0) ancestor ON true
		WHERE known.same_message IS NOT TRUE)`

	// placed gives the copies of a task the place of the first, and makes a head of the first in an empty track.
	// That is searched from its end, where the rows that are gone are fewest.
	placed = `placed AS MATERIALIZED (
		SELECT *, CASE WHEN to_track IS NULL THEN false WHEN parked OR row_number() OVER (PARTITION BY to_track ORDER BY position, rank, serial) > 1 THEN true
			ELSE (SELECT true FROM {schema}.task_pending p WHERE p.track = to_track AND p.position >= ` + pg.Floor("to_track::text", "$6", "$7") + `
				ORDER BY p.position DESC LIMIT 1) IS NOT NULL END AS behind
		FROM (SELECT *, CASE WHEN NOT answered THEN first_value(own_track) OVER copies END AS to_track,
				first_value(own_position) OVER copies AS position, first_value(own_rank) OVER copies AS rank
			FROM located WINDOW copies AS (PARTITION BY task ORDER BY answered, serial)) l ORDER BY serial)`

	// joined gives their places to the rows that File has left waiting. A vacancy has their tracks' heads found, and those of descendants.
	joined = `joining AS MATERIALIZED (SELECT p.id, to_track, placed.position, placed.rank, placed.serial FROM placed, LATERAL (
			SELECT id FROM {schema}.task_pending WHERE key = placed.key AND consumer || '' = $1::text AND stream_seq = placed.stream_seq
				AND stored_at = placed.stored_at AND behind AND track IS NULL OFFSET 0) p WHERE parked),
	joined AS (UPDATE {schema}.task_pending p SET (track, position, rank, serial) = (SELECT to_track, position, rank, serial FROM joining WHERE id = p.id)
		WHERE id = ANY (ARRAY(SELECT id FROM joining))),
	noted AS (INSERT INTO {schema}.queued_vacancies (consumer, track, position)
		SELECT DISTINCT $1::text, to_track, 0 FROM placed WHERE to_track IS NOT NULL AND (parked OR rank < 0))`
)

var place = `WITH ` + moved + `, ` + located + `, ` + placed + `, ` + joined + `,
	queued AS (` + insertQueued(", track, position, rank, serial, behind") + `gen_random_uuid(), CASE WHEN NOT behind THEN clock_timestamp() END,
			CASE WHEN last_seen IS NULL AND unrun_at > coalesce(` + watermark + `, '-infinity') THEN 'infinity' ELSE least(unrun_at, last_seen) END,
			CASE WHEN answered THEN '' ELSE ordering_key END, to_track, position, rank, serial, behind
		FROM placed WHERE NOT parked RETURNING scope, route, priority, due_at)
	SELECT (SELECT count(*) FROM moved), EXISTS (SELECT FROM placed WHERE parked OR rank < 0), due.*
	FROM (SELECT) one LEFT JOIN (SELECT scope, route, priority, min(due_at) FROM queued WHERE due_at IS NOT NULL GROUP BY 1, 2, 3) due ON true ORDER BY 6`

func (q *store) placeArgs(h horizon) []any {
	return append([]any{q.consumer, int64(h.Sequence), pg.TimeArg(h.StoredAt), maxPlaced, maxQueueBytes}, q.floors.Args()...)
}

// placement is what Place has done.
type placement struct {
	Messages  int
	Vacancies bool
	Due       []dueTurn
}

// Place moves the oldest messages within a horizon to their tracks.
func (q *store) Place(ctx context.Context, h horizon) (p placement, err error) {
	err = q.change(ctx, func(b *pg.Batch) {
		if raise := q.floors.Busy(); raise != nil { // Rows are placed only under this lock, and below others only beside one that is there.
			raise.Queue(b, `SELECT min(position) FROM {schema}.task_pending WHERE track = r.line::uuid AND position >= r.floor`)
		}
		pg.Each(b.Queue(place, q.placeArgs(h)...), func(rows pgx.Rows) error {
			var scope, route *string
			var priority *int32
			var since time.Time
			err := rows.Scan(&p.Messages, &p.Vacancies, &scope, &route, &priority, pg.NullTime(&since))
			if err == nil && !since.IsZero() {
				p.Due = append(p.Due, dueTurn{turn{true, *scope, *route, *priority}, since})
			}
			return err
		})
	})
	return p, err
}
