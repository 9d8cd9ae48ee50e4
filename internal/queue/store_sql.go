package queue

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema/pause"
)

// store is one consumer's queue: its rows in task_pending.
//
// Order rests on two facts. No task is placed ahead of one that is there already,
// unless that one awaits it. And a row leaves its track only when its task has ended.
// So whatever was once first in its track may run at any later time, and a copy
// that acts on an old answer meets the key's claim, as for any duplicate. The lease
// of a queued row only spares such meetings, and counts towards the cap of its scope.
type store struct {
	pauses   *pause.View
	db       *pg.DB
	consumer string
	lease    time.Duration
	// subjects is a regular expression for those that this copy has handlers for. It takes a
	// parked task on another once that is overdue by orphaned.
	subjects string
	orphaned time.Duration
	caps     scopeCaps
	// passDead lets a track go on past a task that is dead.
	passDead bool
	// floors is by track.
	floors pg.Floors
}

// scopeCaps is the most tasks of one scope that may be leased at once, by route.
type scopeCaps map[string]int

// BriefLease is the longest that a dead copy keeps the tasks which have not claimed their keys,
// and an ordered consumer's messages. Nothing is lost if it lapses under a copy that is only slow.
const BriefLease = 3 * time.Second

func (q *store) briefLease() time.Duration { return min(q.lease, BriefLease) }

// trackID is the track of a task, or zero if it has no ordering key.
func trackID(consumer string, id semel.Identity, orderingKey string) pg.ID {
	if orderingKey == "" {
		return pg.ID{}
	}
	return pg.HashID("semel/track/v1", consumer, id.Scope, orderingKey)
}

// maxQueueBytes bounds the messages that one statement moves or reads, but for the last.
const maxQueueBytes = 16 << 20

// change runs statements that place, promote or lease rows. One lock for the whole queue
// puts them in a row, so each sees all the earlier ones. It is held for no round trip,
// and the answers must be small, so that a frozen client cannot keep it.
func (q *store) change(ctx context.Context, fill func(*pg.Batch)) error {
	return q.db.Do(ctx, func(b *pg.Batch) {
		b.LimitLockWait(5 * time.Second)
		b.Lock(q.consumer + "/queue")
		fill(b)
	})
}

// dueTurns sums up the rows of a relation, which are due, by their turns.
func dueTurns(rows string) string {
	return `SELECT route IS NOT NULL, CASE WHEN route IS NULL THEN '' ELSE scope END, coalesce(route, ''), priority, min(due_at)
		FROM ` + rows + ` GROUP BY 1, 2, 3, 4 ORDER BY 5`
}

// readTurns reads what dueTurns selects.
func readTurns(query *pgx.QueuedQuery, into *[]dueTurn) {
	pg.Each(query, func(rows pgx.Rows) error {
		var t dueTurn
		err := rows.Scan(&t.Filed, &t.Scope, &t.Route, &t.Priority, &t.Since)
		*into = append(*into, t)
		return err
	})
}

func (c scopeCaps) routes() []string { return slices.AppendSeq([]string{}, maps.Keys(c)) }
