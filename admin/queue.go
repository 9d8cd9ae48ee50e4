package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/queue"
)

// mostListed is how many scopes, and how many blocked keys, a [Queue] lists.
const mostListed = 20

// Queue is the backlog that a consumer keeps in Postgres if it uses ordering keys,
// fair turns or consumer.PerScope. It has the tasks whose messages are acked, and that
// have not ended or been parked.
type Queue struct {
	Consumer string `json:"consumer"`
	// Queued counts the tasks, including those that are running. Its Oldest is when the
	// stream stored the first.
	Queued Level `json:"queued"`
	// Unplaced is how many of them have no place in the order yet, because an earlier
	// message of the stream has still to be copied to Postgres.
	Unplaced int64 `json:"unplaced"`
	// Scopes lists the 20 scopes with the most tasks, and ScopeCount counts all that have
	// any.
	Scopes     []ScopeBacklog `json:"scopes"`
	ScopeCount int64          `json:"scope_count"`
	// Blocked lists the 20 blocked ordering keys that most need attention. BlockedCount
	// counts all of them, and Behind all the tasks that they hold up.
	Blocked      []BlockedKey `json:"blocked"`
	BlockedCount int64        `json:"blocked_count"`
	Behind       int64        `json:"behind"`

	// stopped is those of Behind that wait for a person.
	stopped int64
}

// ScopeBacklog is one scope's part of a [Queue].
type ScopeBacklog struct {
	Scope string `json:"scope"`
	Level
}

// BlockedKey is an ordering key whose first task is parked, so that its later tasks
// cannot run.
type BlockedKey struct {
	Scope string `json:"scope"`
	// OrderingKey is cut short if it is long.
	OrderingKey string `json:"ordering_key"`
	// Key, State, Reason and Since are those of the first task.
	Key    string    `json:"key"`
	State  string    `json:"state"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// Behind counts the later tasks.
	Behind int64 `json:"behind"`
}

func (a *Admin) queues(ctx context.Context) ([]Queue, error) {
	scopes, err := queue.QueuedScopes(ctx, a.db, "", mostListed)
	if err != nil {
		return nil, err
	}
	blocked, err := queue.BlockedKeys(ctx, a.db, "", mostListed)
	if err != nil {
		return nil, err
	}
	queues := []Queue{}
	of := func(consumer string) *Queue {
		i := slices.IndexFunc(queues, func(q Queue) bool { return q.Consumer == consumer })
		if i < 0 {
			i = len(queues)
			queues = append(queues, Queue{Consumer: consumer, Scopes: []ScopeBacklog{}, Blocked: []BlockedKey{}})
		}
		return &queues[i]
	}
	for _, s := range scopes {
		q := of(s.Consumer)
		q.Queued, q.Unplaced, q.ScopeCount = Level{s.Total, s.TotalOldest}, s.Unplaced, s.Scopes
		q.Scopes = append(q.Scopes, ScopeBacklog{s.Scope, Level{s.Count, s.Oldest}})
	}
	for _, b := range blocked {
		q := of(b.Consumer)
		q.BlockedCount, q.Behind, q.stopped = b.Keys, b.TotalBehind, b.Stopped
		q.Blocked = append(q.Blocked, BlockedKey{b.Scope, b.OrderingKey, b.Key, b.State, b.Reason, b.Since, b.Behind})
	}
	slices.SortFunc(queues, func(a, b Queue) int { return cmp.Compare(a.Consumer, b.Consumer) })
	return queues, nil
}
