package queue

import (
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
)

// trackResult is what became of a track that was taken.
type trackResult struct {
	Track *track
	// Ended is the entries whose tasks have.
	Ended []*entry
	// Parked is the entry that now has a row in task_pending, if any, and ParkedAs that row.
	Parked   *entry
	ParkedAs pg.ID
	// Rest is how long nobody should take the track.
	Rest time.Duration
	// InDoubt is set if a task may have committed without saying so.
	InDoubt bool
}

// entryRef finds an entry. Its message is checked too, since a crash of Postgres
// may have undone its placing, and given its position to another.
type entryRef struct {
	track *track
	entry *entry
	// n and parkedAs are for the statements that have such a column.
	n        int
	parkedAs pg.ID
}

// referenced selects the entries e of a relation r that has the entryColumns.
const referenced = `LATERAL (SELECT ctid AS row, * FROM {schema}.queued_entries
	WHERE track = r.track AND position = r.position AND serial = r.serial AND stream_seq = r.stream_seq OFFSET 0) e`

func entryColumns(more ...pg.Column[entryRef]) []pg.Column[entryRef] {
	return append(more,
		pg.UUID("track", func(r entryRef) pg.ID { return r.track.ID }),
		pg.Bigint("position", func(r entryRef) int64 { return r.entry.position }),
		pg.Bigint("serial", func(r entryRef) int64 { return r.entry.serial }),
		pg.Bigint("stream_seq", func(r entryRef) uint64 { return r.entry.Message.Sequence }))
}

var (
	deleteEntries = pg.NewBulk(`DELETE FROM {schema}.queued_entries WHERE ctid = ANY (ARRAY(SELECT row FROM {rows}, `+referenced+`))`,
		entryColumns()...)
	markParked = pg.NewBulk(`UPDATE {schema}.queued_entries SET parked = found.parked FROM (
			SELECT row, r.parked FROM {rows}, `+referenced+` WHERE e.parked IS NULL OFFSET 0) found
		WHERE ctid = found.row`,
		entryColumns(pg.UUID("parked", func(r entryRef) pg.ID { return r.parkedAs }))...)
)

func (q *store) giveBack(b *pg.Batch, returned []*trackResult) {
	var ended, parked []entryRef
	var mayHaveEnded []pg.ID
	for _, r := range returned {
		for _, e := range r.Ended {
			ended = append(ended, entryRef{track: r.Track, entry: e})
		}
		if r.Parked != nil {
			parked = append(parked, entryRef{track: r.Track, entry: r.Parked, parkedAs: r.ParkedAs})
		}
		if r.Parked != nil || slices.ContainsFunc(r.Track.Entries, func(e *entry) bool { return e.Parked }) {
			mayHaveEnded = append(mayHaveEnded, r.Track.ID)
		}
	}
	if len(ended) > 0 {
		deleteEntries.Queue(b, ended)
	}
	if len(parked) > 0 {
		markParked.Queue(b, parked)
	}
	if len(mayHaveEnded) > 0 {
		b.Queue(`DELETE FROM {schema}.queued_entries WHERE ctid = ANY (ARRAY(
			SELECT e.row FROM unnest($1::uuid[]) AS r(id), LATERAL (SELECT * FROM {schema}.queued_tracks WHERE id = r.id OFFSET 0) t,
				LATERAL (SELECT ctid AS row, * `+firstEntries+` LIMIT 1) e
			WHERE `+hasEnded("$2::boolean")+`))`, pg.IDArgs(mayHaveEnded), q.PassDead)
	}
	release.Queue(b, returned)
}

// release sets each track's state from its first entry. One in doubt is left to
// lapse. Nothing behind a parked task can have run, whoever took the track before.
var release = pg.NewBulk(`WITH found AS MATERIALIZED (
		SELECT t.row, r.rest, r.in_doubt, e.position, e.route, e.parked IS NOT NULL AND NOT e.due AS blocked,
			e.parked IS NULL AND e.position <= t.lapsed_through AS may_have_run
		FROM {rows}
		CROSS JOIN LATERAL (SELECT ctid AS row, * FROM {schema}.queued_tracks WHERE id = r.id AND token = r.token OFFSET 0) t
		LEFT JOIN LATERAL (SELECT * `+firstEntries+` LIMIT 1) e ON true),
	emptied AS (DELETE FROM {schema}.queued_tracks WHERE ctid = ANY (ARRAY(SELECT row FROM found WHERE position IS NULL)))
	UPDATE {schema}.queued_tracks t SET position = f.position, route = f.route, token = NULL,
		state = CASE WHEN blocked THEN 'blocked' WHEN in_doubt THEN 'taken' WHEN rest > 0 THEN 'resting' ELSE 'ready' END,
		until = CASE WHEN NOT blocked AND (in_doubt OR rest > 0) THEN clock_timestamp() + rest * interval '1 ms' END,
		lapses = CASE WHEN may_have_run THEN lapses ELSE 0 END,
		lapsed_at = CASE WHEN may_have_run THEN lapsed_at END, lapsed_through = CASE WHEN may_have_run THEN lapsed_through END
	FROM found f WHERE t.ctid = f.row AND f.position IS NOT NULL`,
	pg.UUID("id", func(r *trackResult) pg.ID { return r.Track.ID }),
	pg.UUID("token", func(r *trackResult) pg.ID { return r.Track.Token }),
	pg.Bigint("rest", func(r *trackResult) int64 { return r.Rest.Milliseconds() }),
	pg.Bool("in_doubt", func(r *trackResult) bool { return r.InDoubt }))
