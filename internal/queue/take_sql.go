package queue

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Turn is the tracks of one scope whose first tasks have one handler. Turns are
// served in the order of their names, round and round.
type Turn struct{ Scope, Route string }

// Caps is the most tracks of one scope that may be taken at once, by route.
type Caps map[string]int

func (c Caps) args() (routes []string, caps []int32) {
	routes, caps = []string{}, []int32{}
	for route, most := range c {
		routes, caps = append(routes, route), append(caps, int32(min(most, 1<<31-1)))
	}
	return routes, caps
}

// Want says which tracks to take.
type Want struct {
	Tracks int
	// After is the turn that was served last.
	After Turn
	Caps  Caps
}

// Track is one that has been taken.
type Track struct {
	schema.Lease
	Turn
	// Lapses is how many copies took its first tasks and never reported back.
	Lapses int
	// Depth is how many entries Read fetches. It starts at 1.
	Depth int
	// Entries is its first, from Read. It may be empty.
	Entries []*Entry

	// unrunAt is a time before which no copy can have run its entries.
	unrunAt time.Time
}

// Entry is a task in a track.
type Entry struct {
	Route   string
	Message schema.Message
	// Unreadable says why Message has no headers, and perhaps no subject.
	Unreadable error
	// Parked is set if the task has had a row in pending, and Due if that waits only for its turn.
	Parked, Due bool
	// UnrunAt is the time to compare with the watermark, if the task's key is unknown.
	UnrunAt time.Time

	position, serial int64
}

const readyTurn = `SELECT scope, route FROM {schema}.queued_tracks WHERE consumer = $1::text AND state = 'ready'`

// take has the consumer in $1, Want in $2 to $6, and the token and the lease's length in $7 and $8.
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
func (q *Queue) Exchange(ctx context.Context, returned []*Return, want Want) (taken []*Track, err error) {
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
				t := &Track{Lease: schema.Lease{Token: token}, Depth: 1}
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
func (q *Queue) Read(ctx context.Context, tracks []*Track) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT n, position, serial, route, parked IS NOT NULL, due, unrun_at, envelope, payload, stream, stream_seq, stored_at FROM (
				SELECT r.n, e.*, sum(size) OVER (ORDER BY nth, r.n ROWS UNBOUNDED PRECEDING) - size AS before
				FROM unnest($1::uuid[], $2::uuid[], $3::int[]) WITH ORDINALITY AS r(id, token, depth, n),
					LATERAL (SELECT id, position FROM {schema}.queued_tracks WHERE id = r.id AND token = r.token OFFSET 0) t, LATERAL (
					SELECT *, row_number() OVER () AS nth, octet_length(envelope) + octet_length(payload) AS size
					FROM (SELECT * `+firstEntries+` LIMIT r.depth) first) e) sized
			WHERE before < $4::bigint ORDER BY nth, n`,
			pg.ColumnOf(tracks, func(t *Track) pgtype.UUID { return t.ID.Arg() }),
			pg.ColumnOf(tracks, func(t *Track) pgtype.UUID { return t.Token.Arg() }),
			pg.ColumnOf(tracks, func(t *Track) int32 { return int32(t.Depth) }), maxQueueBytes),
			func(rows pgx.Rows) error {
				e := new(Entry)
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

// Return is what became of a track that was taken.
type Return struct {
	Track *Track
	// Ended is the entries whose tasks have.
	Ended []*Entry
	// Parked is the entry that now has a row in pending, if any, and ParkedAs that row.
	Parked   *Entry
	ParkedAs pg.ID
	// Rest is how long nobody should take the track.
	Rest time.Duration
	// InDoubt is set if a task may have committed without saying so.
	InDoubt bool
}

// entryRef finds an entry. Its message is checked too, since a crash of Postgres
// may have undone its placing, and given its position to another.
type entryRef struct {
	track pg.ID
	entry *Entry
}

// referenced selects the entries e of a relation r that starts with entryArgs.
const referenced = `LATERAL (SELECT ctid AS row, * FROM {schema}.queued_entries
	WHERE track = r.track AND position = r.position AND serial = r.serial AND stream_seq = r.stream_seq OFFSET 0) e`

func entryArgs(refs []entryRef) []any {
	return []any{
		pg.ColumnOf(refs, func(r entryRef) pgtype.UUID { return r.track.Arg() }),
		pg.ColumnOf(refs, func(r entryRef) int64 { return r.entry.position }),
		pg.ColumnOf(refs, func(r entryRef) int64 { return r.entry.serial }),
		pg.ColumnOf(refs, func(r entryRef) int64 { return int64(r.entry.Message.Sequence) }),
	}
}

func (q *Queue) giveBack(b *pg.Batch, returned []*Return) {
	var ended, parked []entryRef
	var parkedAs, mayHaveEnded []pg.ID
	for _, r := range returned {
		for _, e := range r.Ended {
			ended = append(ended, entryRef{r.Track.ID, e})
		}
		if r.Parked != nil {
			parked, parkedAs = append(parked, entryRef{r.Track.ID, r.Parked}), append(parkedAs, r.ParkedAs)
		}
		if r.Parked != nil || slices.ContainsFunc(r.Track.Entries, func(e *Entry) bool { return e.Parked }) {
			mayHaveEnded = append(mayHaveEnded, r.Track.ID)
		}
	}
	if len(ended) > 0 {
		b.Queue(`DELETE FROM {schema}.queued_entries WHERE ctid = ANY (ARRAY(
			SELECT row FROM unnest($1::uuid[], $2::bigint[], $3::bigint[], $4::bigint[]) AS r(track, position, serial, stream_seq),
				 `+referenced+`))`, entryArgs(ended)...)
	}
	if len(parked) > 0 {
		b.Queue(`UPDATE {schema}.queued_entries SET parked = found.parked FROM (
				SELECT row, r.parked FROM unnest($1::uuid[], $2::bigint[], $3::bigint[], $4::bigint[], $5::uuid[])
					AS r(track, position, serial, stream_seq, parked), `+referenced+`
				WHERE e.parked IS NULL OFFSET 0) found
			WHERE ctid = found.row`, append(entryArgs(parked), pg.IDArgs(parkedAs))...)
	}
	if len(mayHaveEnded) > 0 {
		b.Queue(`DELETE FROM {schema}.queued_entries WHERE ctid = ANY (ARRAY(
			SELECT e.row FROM unnest($1::uuid[]) AS r(id), LATERAL (SELECT * FROM {schema}.queued_tracks WHERE id = r.id OFFSET 0) t,
				LATERAL (SELECT ctid AS row, * `+firstEntries+` LIMIT 1) e
			WHERE `+hasEnded("$2::boolean")+`))`, pg.IDArgs(mayHaveEnded), q.PassDead)
	}
	b.Queue(release,
		pg.ColumnOf(returned, func(r *Return) pgtype.UUID { return r.Track.ID.Arg() }),
		pg.ColumnOf(returned, func(r *Return) pgtype.UUID { return r.Track.Token.Arg() }),
		pg.ColumnOf(returned, func(r *Return) int64 { return r.Rest.Milliseconds() }),
		pg.ColumnOf(returned, func(r *Return) bool { return r.InDoubt }))
}

// release sets each track's state from its first entry. One in doubt is left to
// lapse. Nothing behind a parked task can have run, whoever took the track before.
const release = `WITH found AS MATERIALIZED (
		SELECT t.row, r.rest, r.in_doubt, e.position, e.route, e.parked IS NOT NULL AND NOT e.due AS blocked,
			e.parked IS NULL AND e.position <= t.lapsed_through AS may_have_run
		FROM unnest($1::uuid[], $2::uuid[], $3::bigint[], $4::boolean[]) AS r(id, token, rest, in_doubt)
		CROSS JOIN LATERAL (SELECT ctid AS row, * FROM {schema}.queued_tracks WHERE id = r.id AND token = r.token OFFSET 0) t
		LEFT JOIN LATERAL (SELECT * ` + firstEntries + ` LIMIT 1) e ON true),
	emptied AS (DELETE FROM {schema}.queued_tracks WHERE ctid = ANY (ARRAY(SELECT row FROM found WHERE position IS NULL)))
	UPDATE {schema}.queued_tracks t SET position = f.position, route = f.route, token = NULL,
		state = CASE WHEN blocked THEN 'blocked' WHEN in_doubt THEN 'taken' WHEN rest > 0 THEN 'resting' ELSE 'ready' END,
		until = CASE WHEN NOT blocked AND (in_doubt OR rest > 0) THEN clock_timestamp() + rest * interval '1 ms' END,
		lapses = CASE WHEN may_have_run THEN lapses ELSE 0 END,
		lapsed_at = CASE WHEN may_have_run THEN lapsed_at END, lapsed_through = CASE WHEN may_have_run THEN lapsed_through END
	FROM found f WHERE t.ctid = f.row AND f.position IS NOT NULL`
