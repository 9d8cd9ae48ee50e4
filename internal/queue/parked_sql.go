package queue

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// askAgainAfter is when a task that waits for its turn comes due once more, in
// case the queue has forgotten that it asked.
const askAgainAfter = time.Minute

// askForTurn has the consumer in $1, and the tokens of the rows' leases in $2.
var askForTurn = pg.NewBulk(`WITH asking AS MATERIALIZED (
		SELECT r.*, e.row, e.track AS in_track FROM {rows} LEFT JOIN LATERAL (
			SELECT ctid AS row, track FROM {schema}.queued_entries
			WHERE task = r.task AND stream_seq = r.stream_seq AND stored_at = r.stored_at LIMIT 1) e ON true
		WHERE (SELECT token FROM {schema}.task_pending WHERE id = r.parked) = ANY ($2::uuid[])),
	marked AS (UPDATE {schema}.queued_entries e SET parked = r.parked, due = true, route = r.route FROM asking r WHERE e.ctid = r.row),
	unblocked AS (UPDATE {schema}.queued_tracks SET state = 'ready' WHERE id = ANY (ARRAY(SELECT in_track FROM asking)) AND state || '' = 'blocked')
	`+copyIn(`asking r WHERE row IS NULL`, "true"), incomingColumns...)

// Ask has parked tasks wait for their turn, and gives up their rows' leases. A task
// keeps the entry that it has, and otherwise joins the end of its track. Ask
// reports whether any did, and so has yet to be placed. It passes over a task whose
// lease is gone, which may have run since and been told to wait.
func (q *store) Ask(ctx context.Context, tasks []*incomingTask, rows []*task.Pending) (joined bool, err error) {
	if err := q.findAncestors(ctx, tasks); err != nil {
		return false, err
	}
	tokens := pg.ColumnOf(rows, func(p *task.Pending) pgtype.UUID { return p.Token.Arg() })
	err = q.change(ctx, func(b *pg.Batch) {
		askForTurn.Queue(b, inStreamOrder(tasks), q.consumer, tokens).Exec(pg.Affected(&joined))
		for _, p := range rows {
			b.Queue(`UPDATE {schema}.task_pending SET state = 'retrying', token = NULL, crashes = $3::int, due_at = clock_timestamp() + $4::interval
				WHERE id = $1::uuid AND token = $2::uuid`, p.ID.Arg(), p.Token.Arg(), p.Crashes, askAgainAfter)
		}
	})
	return joined, err
}

// resume has the new token in $1, the lease's length in $2, and in $3 the number of
// crashes from which a run is counted only when it starts.
var resume = pg.NewBulk(`WITH first AS MATERIALIZED (
		SELECT r.n, e.row, e.parked FROM {rows}, `+referenced+`
		WHERE e.due AND r.token = (SELECT token FROM {schema}.queued_tracks WHERE id = r.track)),
	locked AS MATERIALIZED (
		SELECT f.n, p.* FROM first f, LATERAL (
			SELECT id, crashes FROM {schema}.task_pending WHERE id = f.parked AND state = 'retrying' FOR UPDATE SKIP LOCKED) p),
	answered AS (UPDATE {schema}.queued_entries SET due = false WHERE ctid = ANY (ARRAY(SELECT row FROM first f
		WHERE n IN (SELECT n FROM locked) OR (SELECT state FROM {schema}.task_pending WHERE id = f.parked) IS DISTINCT FROM 'retrying')))
	UPDATE {schema}.task_pending p SET state = 'running', token = $1::uuid, due_at = clock_timestamp() + $2::interval,
		crashes = p.crashes + (p.crashes < $3::int)::int, updated_at = now()
	WHERE p.id = ANY (ARRAY(SELECT id FROM locked))
	RETURNING (SELECT min(n) FROM locked WHERE id = p.id), p.id, p.aside, p.scope, p.key, p.hop,
		coalesce((SELECT cancelled FROM {schema}.task_keys WHERE id = p.id), ''), `+task.ProgressColumns+`,
		(SELECT min(crashes) FROM locked WHERE id = p.id)`,
	entryColumns(pg.UUID("token", func(r entryRef) pg.ID { return r.track.Token }), pg.Int("n", func(r entryRef) int { return r.n }))...)

// Resume leases the rows in task_pending of tracks whose first entry is Due, as LeaseDueRows
// would. It returns them by track, and leaves out those that are not to be had.
func (q *store) Resume(ctx context.Context, tracks []*track) (map[*track]*task.Pending, error) {
	token, resumed := pg.NewToken(), map[*track]*task.Pending{}
	refs := make([]entryRef, len(tracks))
	for i, t := range tracks {
		refs[i] = entryRef{track: t, entry: t.Entries[0], n: i}
	}
	err := q.change(ctx, func(b *pg.Batch) {
		pg.Each(resume.Queue(b, refs, token.Arg(), q.Lease, task.SuspectCrashes),
			func(rows pgx.Rows) error {
				p := &task.Pending{State: schema.Running, Token: token}
				var n int
				if err := rows.Scan(append([]any{&n, &p.ID, &p.Aside, &p.Scope, &p.Key, &p.Hop, &p.Cancelled}, p.Targets()...)...); err != nil {
					return err
				}
				t := tracks[n]
				p.Message, p.Unreadable = t.Entries[0].Message, t.Entries[0].Unreadable
				resumed[t] = p
				return nil
			})
	})
	if err != nil {
		return nil, err
	}
	return resumed, nil
}
