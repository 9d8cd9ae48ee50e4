package queue

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// sweepRound is one round of a copy's upkeep.
type sweepRound struct {
	// Held is the tracks that the copy has, whose leases are renewed.
	Held []schema.Lease
	// MaxDepth is the most entries of a track that any copy runs at once.
	MaxDepth int
	// From is where the search among the blocked tracks goes on. Sweep moves it.
	From int64
}

var renewTracks = pg.NewBulk(`UPDATE {schema}.queued_tracks SET until = clock_timestamp() + $1::interval WHERE ctid = ANY (ARRAY(
		SELECT t.ctid FROM {rows}, LATERAL (SELECT ctid FROM {schema}.queued_tracks WHERE id = r.id AND token = r.token OFFSET 0) t))`,
	pg.UUID("id", func(l schema.Lease) pg.ID { return l.ID }),
	pg.UUID("token", func(l schema.Lease) pg.ID { return l.Token }))

// Sweep makes those tracks ready whose lease or rest is over, and those whose
// parked task has ended with no worker's help, as by a discard.
func (q *store) Sweep(ctx context.Context, s *sweepRound) error {
	return q.change(ctx, func(b *pg.Batch) {
		if len(s.Held) > 0 {
			renewTracks.Queue(b, s.Held, q.Lease)
		}
		b.Queue(`UPDATE {schema}.queued_tracks t SET state = 'ready', token = NULL, until = NULL, lapses = lapses + (state = 'taken')::int,
				lapsed_at = CASE WHEN state = 'taken' THEN least(lapsed_at, taken_at) ELSE lapsed_at END,
				lapsed_through = CASE WHEN state <> 'taken' THEN lapsed_through
					ELSE (SELECT max(position) FROM (SELECT e.position `+firstEntries+` LIMIT $2::int) first) END
			WHERE consumer = $1::text AND until < now()`, q.consumer, s.MaxDepth)
		b.Queue(`WITH page AS MATERIALIZED (SELECT ctid AS row, id, position FROM {schema}.queued_tracks
				WHERE consumer = $1::text AND state = 'blocked' AND position > $2::bigint ORDER BY position LIMIT 1000),
			freed AS (UPDATE {schema}.queued_tracks SET state = 'ready' WHERE ctid = ANY (ARRAY(
				SELECT row FROM page t LEFT JOIN LATERAL (SELECT * `+firstEntries+` LIMIT 1) e ON true
				WHERE e.parked IS NULL OR `+hasEnded("$3::boolean")+`)))
			SELECT CASE WHEN count(*) = 1000 THEN max(position) ELSE 0 END FROM page`, q.consumer, s.From, q.PassDead).
			QueryRow(func(row pgx.Row) error { return row.Scan(&s.From) })
	})
}

// Runnable counts the tasks that could start now, if there were lanes for all: the
// first of each track that is ready, within the caps.
func (q *store) Runnable(ctx context.Context, c scopeCaps) (n int, err error) {
	routes, caps := c.args()
	err = q.db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT coalesce(sum(least(tracks, ($3::int[])[array_position($2::text[], route)])), 0)::bigint FROM (
			SELECT route, count(*) AS tracks FROM {schema}.queued_tracks WHERE consumer = $1::text AND state = 'ready' GROUP BY scope, route) turns`,
			q.consumer, routes, caps).QueryRow(func(row pgx.Row) error { return row.Scan(&n) })
	})
	return n, err
}
