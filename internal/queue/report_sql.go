package queue

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/telemetry"
)

// Relations for reports, about the consumer in $1, or about all if that is empty.
const (
	// Messages has those that are acked, and whose tasks have not ended, taken a lease or been parked.
	Messages = `(SELECT consumer, scope, priority, stored_at, false AS unplaced FROM {schema}.task_pending WHERE $1::text IN ('', consumer) AND state = 'queued'
		UNION ALL SELECT consumer, scope, priority, stored_at, true FROM {schema}.queued_intake WHERE $1::text IN ('', consumer) AND NOT parked)`

	// ParkedHeads has the tasks that block their ordering keys, each with the number that it holds up.
	ParkedHeads = `(SELECT id, consumer, scope, ordering_key, key, state, reason, created_at,
			(SELECT count(*) FROM {schema}.task_pending WHERE track = h.track AND (key, hop) <> (h.key, h.hop)) AS behind
		FROM {schema}.task_pending h WHERE $1::text IN ('', consumer) AND track IS NOT NULL AND NOT behind AND state NOT IN ('queued', 'running'))`
)

// Cycles has the heads that wait for each other for good, by id. Each awaits a descendant that is behind
// the head of the ordering key waits_for. The search starts from the children that are behind, which are few.
var Cycles = `(WITH RECURSIVE heads AS MATERIALIZED (
		SELECT h.id, h.track, h.position, h.scope, h.waits FROM (
			SELECT DISTINCT track FROM {schema}.task_pending
			WHERE behind AND position('` + message.HeaderAwaited + `'::bytea IN envelope) > 0 LIMIT 1000) t,
			LATERAL (SELECT * FROM {schema}.task_pending WHERE track = t.track ORDER BY position, rank, serial LIMIT 1) h),
	awaited AS (
		SELECT id AS head, track, position, scope, waits, false AS behind, ''::text AS ordering_key FROM heads
		UNION SELECT parent.head, child.* FROM awaited parent, LATERAL (
			SELECT c.track, c.position, c.scope, c.waits, c.behind, c.ordering_key
			FROM {schema}.journal_waits w, {schema}.journal_answers a, {schema}.task_pending c
			WHERE w.id = ANY (parent.waits) AND w.kind = 'children' AND w.deadline IS NULL AND a.id = ANY (w.answers) AND a.state = 'open'
				AND c.key = a.child AND c.scope = parent.scope AND c.state <> 'conflict' OFFSET 0) child),
	edges AS MATERIALIZED (
		SELECT DISTINCT a.head, h.id AS blocker, a.ordering_key FROM awaited a JOIN heads h USING (track) WHERE a.behind AND a.position > h.position),
	reached AS (TABLE edges UNION SELECT r.head, e.blocker, r.ordering_key FROM reached r JOIN edges e ON e.head = r.blocker)
	SELECT head AS id, min(ordering_key) AS waits_for FROM reached WHERE blocker = head GROUP BY head)`

// level reads the queue's gauges.
func (q *store) level(ctx context.Context, consumer string) (l telemetry.QueueLevel, err error) {
	err = q.db.Read(ctx, func(rows pgx.Rows) error {
		return rows.Scan(&l.Tasks, &l.Scopes, &l.LargestScope, &l.Oldest, &l.BlockedKeys, &l.Behind)
	}, `SELECT * FROM (SELECT coalesce(sum(tasks), 0)::bigint, count(*), coalesce(max(tasks), 0), greatest(now() - min(oldest), '0') FROM (
			SELECT count(*) AS tasks, min(stored_at) AS oldest FROM `+Messages+` m GROUP BY scope) scopes) queued,
		(SELECT count(*), coalesce(sum(behind), 0)::bigint FROM `+ParkedHeads+` h) blocked`, consumer)
	return l, err
}
