package admin

import (
	"time"

	"github.com/semel/semel/internal/schema"
)

// mostListed is how many scopes, and how many blocked keys, a [Queue] lists.
const mostListed = 20

// Queue is the backlog that a consumer keeps in Postgres if it uses ordering keys,
// fair turns, priorities or consumer.PerScope. It has the tasks whose messages are acked, and that
// have not ended, taken a lease or been parked.
type Queue struct {
	Consumer string `json:"consumer"`
	// Queued counts the tasks, including short ones that are running. Its Oldest is when the
	// stream stored the first.
	Queued Level `json:"queued"`
	// Unplaced is how many of them have no place in the order yet, because an earlier
	// message of the stream has still to be copied to Postgres.
	Unplaced int64 `json:"unplaced"`
	// Scopes lists the 20 scopes with the most tasks, and ScopeCount counts all that have
	// any.
	Scopes     []ScopeBacklog `json:"scopes"`
	ScopeCount int64          `json:"scope_count"`
	// Priorities lists the 20 highest that tasks have. It is empty if all have 0.
	Priorities []PriorityBacklog `json:"priorities"`
	// Blocked lists the 20 blocked ordering keys that most need attention. BlockedCount
	// counts all of them, and Behind all the tasks that they hold up.
	Blocked      []BlockedKey `json:"blocked"`
	BlockedCount int64        `json:"blocked_count"`
	Behind       int64        `json:"behind"`

	// stopped is those of Behind that wait for a person.
	stopped int64
	// cycles is the first tasks of the ordering keys that wait for each other.
	cycles Level
}

// ScopeBacklog is one scope's part of a [Queue].
type ScopeBacklog struct {
	Scope string `json:"scope"`
	Level
}

// PriorityBacklog is the part of a [Queue] that has one priority.
type PriorityBacklog struct {
	Priority int `json:"priority"`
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
	// WaitsFor is set if the first task is in a cycle: it awaits a child that is behind the
	// first task of this ordering key, which in the end awaits one that is behind this.
	WaitsFor string `json:"waits_for,omitempty"`
}

// reasonCycle is that of the tasks in a cycle, in [Status.Attention]. They are parked as waiting.
const reasonCycle = "order_cycle"

const cycleRemedy = "Each awaits a child that is behind another of them, so none can end. The queue's list names them. Cancel one task of each cycle."

func (s *Status) noteCycles() {
	for _, q := range s.Queues {
		if q.cycles.Count > 0 {
			s.Attention = append(s.Attention, Group{
				Kind: KindTask, Consumer: q.Consumer, State: string(schema.Waiting), Reason: reasonCycle, Level: q.cycles, NeedsPerson: true, Remedy: cycleRemedy,
			})
		}
	}
}
