package admin

import (
	"cmp"
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/queue"
)

// Each of these lists up to $2 rows for each consumer.
var (
	longestScopes = `SELECT consumer, scope, n, oldest, scopes, total, unplaced, total_oldest FROM (
			SELECT consumer, scope, count(*) AS n, min(stored_at) AS oldest,
				count(*) OVER whole AS scopes, (sum(count(*)) OVER whole)::bigint AS total,
				(sum(count(*) FILTER (WHERE unplaced)) OVER whole)::bigint AS unplaced, min(min(stored_at)) OVER whole AS total_oldest,
				row_number() OVER (whole ORDER BY count(*) DESC, scope) AS place
			FROM ` + queue.Messages + ` m GROUP BY consumer, scope WINDOW whole AS (PARTITION BY consumer)) scopes
		WHERE place <= $2::int ORDER BY consumer, place`

	highestPriorities = `SELECT consumer, priority, n, oldest FROM (
			SELECT consumer, priority, count(*) AS n, min(stored_at) AS oldest, bool_or(priority <> 0) OVER whole AS used,
				row_number() OVER (whole ORDER BY priority DESC) AS place
			FROM ` + queue.Messages + ` m GROUP BY consumer, priority WINDOW whole AS (PARTITION BY consumer)) priorities
		WHERE used AND place <= $2::int ORDER BY consumer, place`

	// First come those that need a person, and then those with the most tasks behind them.
	blockedKeys = `SELECT consumer, scope, ordering_key, key, state, reason, created_at, behind, coalesce(waits_for, ''),
			keys, total_behind, stopped, cycles, oldest_cycle FROM (
			SELECT *, count(*) OVER whole AS keys, (sum(behind) OVER whole)::bigint AS total_behind,
				coalesce(sum(behind) FILTER (WHERE state IN ('held', 'dead')) OVER whole, 0)::bigint AS stopped,
				count(waits_for) OVER whole AS cycles, min(created_at) FILTER (WHERE waits_for IS NOT NULL) OVER whole AS oldest_cycle,
				row_number() OVER (whole ORDER BY waits_for IS NULL, state IN ('held', 'dead') DESC, behind DESC, ordering_key) AS place
			FROM (SELECT * FROM ` + queue.ParkedHeads + ` h OFFSET 0) h LEFT JOIN ` + queue.Cycles + ` c USING (id) WINDOW whole AS (PARTITION BY consumer)) keys
		WHERE place <= $2::int ORDER BY consumer, place`
)

func readQueues(ctx context.Context, db *pg.DB) ([]Queue, error) {
	queues := []Queue{}
	of := func(consumer string) *Queue {
		i := slices.IndexFunc(queues, func(q Queue) bool { return q.Consumer == consumer })
		if i < 0 {
			i = len(queues)
			queues = append(queues, Queue{Consumer: consumer, Scopes: []ScopeBacklog{}, Priorities: []PriorityBacklog{}, Blocked: []BlockedKey{}})
		}
		return &queues[i]
	}
	var row Queue
	readScope := func(rows pgx.Rows) error {
		var s ScopeBacklog
		err := rows.Scan(&row.Consumer, &s.Scope, &s.Count, &s.Oldest, &row.ScopeCount, &row.Queued.Count, &row.Unplaced, &row.Queued.Oldest)
		q := of(row.Consumer)
		q.Scopes, q.ScopeCount, q.Queued, q.Unplaced = append(q.Scopes, s), row.ScopeCount, row.Queued, row.Unplaced
		return err
	}
	readPriority := func(rows pgx.Rows) error {
		var p PriorityBacklog
		err := rows.Scan(&row.Consumer, &p.Priority, &p.Count, &p.Oldest)
		q := of(row.Consumer)
		q.Priorities = append(q.Priorities, p)
		return err
	}
	readBlocked := func(rows pgx.Rows) error {
		var b BlockedKey
		err := rows.Scan(&row.Consumer, &b.Scope, &b.OrderingKey, &b.Key, &b.State, &b.Reason, &b.Since, &b.Behind, &b.WaitsFor,
			&row.BlockedCount, &row.Behind, &row.stopped, &row.cycles.Count, pg.NullTime(&row.cycles.Oldest))
		q := of(row.Consumer)
		q.Blocked, q.BlockedCount, q.Behind, q.stopped, q.cycles = append(q.Blocked, b), row.BlockedCount, row.Behind, row.stopped, row.cycles
		return err
	}
	err := db.Read(ctx, readScope, longestScopes, "", mostListed)
	if err == nil && len(queues) > 0 {
		err = db.Read(ctx, readPriority, highestPriorities, "", mostListed)
	}
	if err == nil {
		err = db.Read(ctx, readBlocked, blockedKeys, "", mostListed)
	}
	slices.SortFunc(queues, func(a, b Queue) int { return cmp.Compare(a.Consumer, b.Consumer) })
	return queues, err
}
