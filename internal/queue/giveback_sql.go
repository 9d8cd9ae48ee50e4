package queue

import (
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// outcome is what became of a head and its followers.
type outcome struct {
	Head *head
	// Stored is the rows that are set aside, and whose tasks have a result or a row of their own.
	Stored []pg.ID
	// Release is set if the head is to be taken again, after Rest.
	Release bool
	Rest    time.Duration
}

// mostVacancies is how many one exchange handles.
const mostVacancies = 1000

// promote finds the heads of the tracks in $2, from the positions in $3 on, and of those with a
// vacancy since $4. $5 is whether a dead task is passed.
//
// The first row of a track is its head, with one exception: a descendant that has been placed
// ahead of a task waits until that one's run is over. A first row that is passed leaves its
// track. Then, or if a row is locked, the vacancy stays.
var promote = `WITH noted AS (
		DELETE FROM {schema}.queued_vacancies WHERE seq = ANY (ARRAY(SELECT seq ` + ownVacancies + `
			AND due_at >= coalesce($4::timestamptz, '-infinity') ORDER BY due_at LIMIT $6::int)) RETURNING track, position),
	first AS MATERIALIZED (
		SELECT v.track, f.*, f.state = 'conflict' OR f.state = 'dead' AND $5::boolean AS passed, ahead.id AS overtaken, ahead.token
		FROM (SELECT track, min(position) AS position FROM (TABLE noted UNION ALL SELECT * FROM unnest($2::uuid[], $3::bigint[])) v GROUP BY track) v
		CROSS JOIN LATERAL (SELECT id, state, behind, position, rank FROM {schema}.task_pending
			WHERE track = v.track AND position >= v.position ORDER BY position, rank, serial LIMIT 1) f
		LEFT JOIN LATERAL (SELECT id, token FROM {schema}.task_pending
			WHERE track = v.track AND position = f.position AND rank > f.rank AND NOT behind LIMIT 1) ahead ON true),
	changing AS MATERIALIZED (
		SELECT *, (SELECT state FROM {schema}.task_pending WHERE id = f.id FOR UPDATE SKIP LOCKED) IS NOT DISTINCT FROM state
			AND (overtaken IS NULL OR (SELECT token IS NULL FROM {schema}.task_pending WHERE id = f.overtaken FOR UPDATE SKIP LOCKED) IS TRUE) AS locked
		FROM first f WHERE (behind OR passed) AND token IS NULL ORDER BY position),
	demoted AS (UPDATE {schema}.task_pending SET behind = true WHERE id = ANY (ARRAY(SELECT overtaken FROM changing WHERE locked))),
	passed AS (UPDATE {schema}.task_pending SET behind = false, track = NULL WHERE id = ANY (ARRAY(SELECT id FROM changing WHERE locked AND passed))),
	left_open AS (INSERT INTO {schema}.queued_vacancies (consumer, track, position) SELECT $1::text, track, position FROM changing WHERE passed OR NOT locked),
	promoted AS (UPDATE {schema}.task_pending SET behind = false,
			due_at = CASE WHEN due_at <= now() OR due_at IS NULL AND state = 'queued' THEN clock_timestamp() ELSE due_at END
		WHERE id = ANY (ARRAY(SELECT id FROM changing WHERE locked AND NOT passed)) RETURNING scope, route, priority, due_at)
	` + dueTurns(`promoted WHERE due_at <= clock_timestamp()`)

func (q *store) giveBack(b *pg.Batch, x *exchange) {
	var stored, tokens, tracks []pg.ID
	var positions []int64
	for _, r := range x.Returned {
		h := r.Head
		stored = append(stored, r.Stored...)
		if h.Aside && h.State != schema.Queued {
			tokens = append(tokens, h.Token)
		}
		if r.Release {
			task.Release(b, &h.Pending, r.Rest)
		}
		if !h.Track.IsZero() {
			tracks, positions = append(tracks, h.Track), append(positions, h.Position)
			q.floors.Pass(h.Track.String(), h.Position)
		}
	}
	if len(stored) > 0 { // A row that its task has taken over is no longer queued, and has no lease.
		b.Queue(`DELETE FROM {schema}.task_pending WHERE id = ANY ($1::uuid[]) AND (state = 'queued' OR token = ANY ($2::uuid[]))`,
			pg.IDArgs(stored), pg.IDArgs(tokens))
	}
	if len(tracks) == 0 && !x.Vacancies {
		return
	}
	from := pg.TimeArg(x.VacanciesFrom)
	readTurns(b.Queue(promote, q.consumer, pg.IDArgs(tracks), positions, from, q.passDead, mostVacancies), &x.Promoted)
	b.Queue(`SELECT (SELECT min(due_at) `+ownVacancies+` AND due_at >= coalesce($2::timestamptz, '-infinity')) IS NOT NULL`, q.consumer, from).
		QueryRow(func(row pgx.Row) error { return row.Scan(&x.VacanciesLeft) })
}
