package queue

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
)

// findAncestors fills in, for each awaited task with an ordering key, the consumer's
// tasks that wait for it, directly or through children in any consumer. Behind one
// of those in a track, it would never run.
func (q *store) findAncestors(ctx context.Context, tasks []*incomingTask) error {
	// next has, by the answer that is read next, the tasks whose ancestry has come to it.
	next := map[pg.ID][]*incomingTask{}
	for _, t := range tasks {
		if t.Awaited && t.OrderingKey != "" {
			answer := journal.ChildID(t.Identity)
			next[answer] = append(next[answer], t)
		}
	}
	for len(next) > 0 { // A child's key is a hash of its parent's, so there are no cycles.
		var answers []pg.ID
		for id := range next {
			answers = append(answers, id)
		}
		children := next
		next = map[pg.ID][]*incomingTask{}
		err := q.db.Do(ctx, func(b *pg.Batch) {
			pg.Each(b.Queue(`SELECT a.id, a.scope, a.key, ARRAY(SELECT id FROM {schema}.task_pending p
					WHERE p.key = a.key AND p.scope = a.scope AND p.consumer || '' = $1::text AND NOT p.aside)
				FROM unnest($2::uuid[]) AS r(id), LATERAL (SELECT * FROM {schema}.journal_answers WHERE id = r.id AND state = 'open' OFFSET 0) a`,
				q.consumer, pg.IDArgs(answers)),
				func(rows pgx.Rows) error {
					var answer pg.ID
					var parent semel.Identity
					var hops []pg.ID
					if err := rows.Scan(&answer, &parent.Scope, &parent.Key, &hops); err != nil {
						return err
					}
					for _, t := range children[answer] {
						t.ancestors = append(t.ancestors, hops...)
					}
					above := journal.ChildID(parent)
					next[above] = append(next[above], children[answer]...)
					return nil
				})
		})
		if err != nil {
			return err
		}
	}
	return nil
}
