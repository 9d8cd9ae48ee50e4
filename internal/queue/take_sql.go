package queue

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// turn is the tracks of one scope whose first tasks have one handler. Turns are
// served in the order of their names, round and round.
type turn struct{ Scope, Route string }

// scopeCaps is the most tracks of one scope that may be taken at once, by route.
type scopeCaps map[string]int

func (c scopeCaps) args() (routes []string, caps []int32) {
	routes, caps = []string{}, []int32{}
	for route, most := range c {
		routes, caps = append(routes, route), append(caps, int32(min(most, 1<<31-1)))
	}
	return routes, caps
}

// wantedTracks says which tracks to take.
type wantedTracks struct {
	Tracks int
	// After is the turn that was served last.
	After turn
	Caps  scopeCaps
}

// track is one that has been taken.
type track struct {
	schema.Lease
	turn
	// Lapses is how many copies took its first tasks and never reported back.
	Lapses int
	// Depth is how many entries Read fetches. It starts at 1.
	Depth int
	// Entries is its first, from Read. It may be empty.
	Entries []*entry

	// unrunAt is a time before which no copy can have run its entries.
	unrunAt time.Time
}

// entry is a task in a track.
type entry struct {
	Route   string
	Message schema.Message
	// Unreadable says why Message has no headers, and perhaps no subject.
	Unreadable error
	// Parked is set if the task has had a row in task_pending, and Due if that waits only for its turn.
	Parked, Due bool
	// UnrunAt is the time to compare with the watermark, if the task's key is unknown.
	UnrunAt time.Time

	position, serial int64
}

const readyTurn = `SELECT scope, route FROM {schema}.queued_tracks WHERE consumer = $1::text AND state = 'ready'`

// take has the consumer in $1, wantedTracks in $2 to $6, and the token and the lease's length in $7 and $8.
// It steps through the index from one turn to the next, however many tracks each has.
const take = `WITH RECURSIVE later AS (
		(` + readyTurn + ` AND (scope, route) > ($2::text, $3::text) ORDER BY scope, route LIMIT 1)
		UNION ALL SELECT next.* FROM later t, LATERAL (` + readyTurn + ` AND (scope, route) > (t.scope, t.route) ORDER BY scope, route LIMIT 1) next),
	earlier AS (
		(` + readyTurn + ` ORDER BY scope, route LIMIT 1)
		UNION ALL SELECT next.* FROM earlier t, LATERAL (` + readyTurn + ` AND (scope, route) > (t.scope, t.route) ORDER BY scope, route LIMIT 1) next
		WHERE (t.scope, t.route) < ($2::text, $3::text)),
	turns AS MATERIALIZED (SELECT *, row_number() OVER () AS turn FROM (
		SELECT scope, route, room FROM (SELECT * FROM later UNION ALL SELECT * FROM earlier WHERE (scope, route) <= ($2::text, $3::text)) t,
			LATERAL (SELECT ($6::int[])[array_position($5::text[], t.route)] AS cap) c,
			LATERAL (SELECT CASE WHEN cap IS NULL THEN $4::int ELSE cap - (SELECT count(*) FROM {schema}.queued_tracks
				WHERE consumer = $1::text AND scope = t.scope AND route = t.route AND until IS NOT NULL AND token IS NOT NULL) END AS room OFFSET 0) r
		WHERE room > 0 LIMIT $4::int) open),
	picked AS MATERIALIZED (
		SELECT t.*, turn, row_number() OVER (PARTITION BY turn ORDER BY position) AS round FROM turns, LATERAL (
			SELECT ctid AS row, id, scope, route, position, lapses, lapsed_at FROM {schema}.queued_tracks
			WHERE consumer = $1::text AND state = 'ready' AND scope = turns.scope AND route = turns.route
			ORDER BY position LIMIT least(room, ($4::int - 1) / (SELECT count(*) FROM turns) + 1)) t
		ORDER BY round, turn LIMIT $4::int),
	taken AS (UPDATE {schema}.queued_tracks SET state = 'taken', token = $7::uuid, taken_at = now(), until = clock_timestamp() + $8::interval
		WHERE ctid = ANY (ARRAY(SELECT row FROM picked)))
	SELECT id, scope, route, lapses, coalesce(lapsed_at, now()) FROM picked ORDER BY round, turn`

// Exchange gives back tracks, and takes others, in the order of their turns.
func (q *store) Exchange(ctx context.Context, returned []*trackResult, want wantedTracks) (taken []*track, err error) {
	token := pg.NewToken()
	routes, caps := want.Caps.args()
	err = q.change(ctx, func(b *pg.Batch) {
		if len(returned) > 0 {
			q.giveBack(b, returned)
		}
		if want.Tracks == 0 {
			return
		}
		pg.Each(b.Queue(take, q.consumer, want.After.Scope, want.After.Route, want.Tracks, routes, caps, token.Arg(), q.Lease),
			func(rows pgx.Rows) error {
				t := &track{Lease: schema.Lease{Token: token}, Depth: 1}
				taken = append(taken, t)
				return rows.Scan(&t.ID, &t.Scope, &t.Route, &t.Lapses, &t.unrunAt)
			})
	})
	if err != nil {
		return nil, err
	}
	return taken, nil
}

// Read fetches the first entries of tracks. If they are too large, the first of
// each come before the second of any. A track whose lease is gone has none: a crash of
// Postgres may have undone it, and given the entries other positions.
func (q *store) Read(ctx context.Context, tracks []*track) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT n, position, serial, route, parked IS NOT NULL, due, unrun_at, envelope, payload, stream, stream_seq, stored_at FROM (
				SELECT r.n, e.*, sum(size) OVER (ORDER BY nth, r.n ROWS UNBOUNDED PRECEDING) - size AS before
				FROM unnest($1::uuid[], $2::uuid[], $3::int[]) WITH ORDINALITY AS r(id, token, depth, n),
					LATERAL (SELECT id, position FROM {schema}.queued_tracks WHERE id = r.id AND token = r.token OFFSET 0) t, LATERAL (
					SELECT *, row_number() OVER () AS nth, octet_length(envelope) + octet_length(payload) AS size
					FROM (SELECT * `+firstEntries+` LIMIT r.depth) first) e) sized
			WHERE before < $4::bigint ORDER BY nth, n`,
			pg.ColumnOf(tracks, func(t *track) pgtype.UUID { return t.ID.Arg() }),
			pg.ColumnOf(tracks, func(t *track) pgtype.UUID { return t.Token.Arg() }),
			pg.ColumnOf(tracks, func(t *track) int32 { return int32(t.Depth) }), maxQueueBytes),
			func(rows pgx.Rows) error {
				e := new(entry)
				m := &e.Message
				var n int
				var envelope []byte
				err := rows.Scan(&n, &e.position, &e.serial, &e.Route, &e.Parked, &e.Due, pg.NullTime(&e.UnrunAt),
					&envelope, &m.Payload, &m.Stream, &m.Sequence, &m.StoredAt)
				if err != nil {
					return err
				}
				t := tracks[n-1]
				if e.UnrunAt.IsZero() || t.unrunAt.Before(e.UnrunAt) {
					e.UnrunAt = t.unrunAt
				}
				e.Unreadable = m.OpenEnvelope(envelope)
				t.Entries = append(t.Entries, e)
				return nil
			})
	})
}
