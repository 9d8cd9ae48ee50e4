package tasks

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/schema"
)

// Phase is where a task is in its life.
type Phase string

const (
	// Unknown means that Postgres has nothing of the key. It may be in its stream.
	Unknown Phase = "unknown"
	// Queued means that it is on its way to a worker, or behind other tasks.
	Queued Phase = "queued"
	// Running means that a worker is running its long handler. A short handler's run
	// cannot be seen until it commits.
	Running Phase = "running"
	// Waiting means that it is parked on its Waits.
	Waiting Phase = "waiting"
	// Retrying means that it runs again at Until.
	Retrying Phase = "retrying"
	// Held means that it waits for a person to decide.
	Held Phase = "held"
	// Dead means that it has failed for good, unless it is redriven.
	Dead Phase = "dead"
	// Done means that it has committed, with its Result.
	Done Phase = "done"
	// GivenUp means that it was abandoned, cancelled or discarded, or has expired. Reason says which.
	GivenUp Phase = "given_up"
)

// State is how the task with a key stands. If several tasks have the key, through
// handoffs or in several consumers, it describes one that is unfinished, or else the
// last to finish. One that is done with no result gives way to any other of the last hop.
type State struct {
	Phase    Phase  `json:"state"`
	Consumer string `json:"consumer,omitempty"`
	// Behind lists the consumers that have yet to get a message which another has had. Until they
	// have, the key is Queued, unless they have had no worker for an hour, and so may be retired.
	Behind []string `json:"behind,omitempty"`
	// Reason is why it is parked, or how it was given up. Error has the details.
	Reason string `json:"reason,omitempty"`
	Error  string `json:"error,omitempty"`
	// Until is its next retry, or the earliest deadline of its waits.
	Until time.Time `json:"until,omitzero"`
	Waits []Wait    `json:"waits,omitempty"`
	// Paused is set while an operator's pause keeps it from running.
	Paused bool `json:"paused,omitempty"`
	// Unread has the messages of the key's mailboxes that no task has taken.
	Unread []Unread `json:"unread,omitempty"`
	// Result is as its handler's codec encoded it.
	Result []byte `json:"result,omitempty"`
	// Erased is set in place of Result once an operator has erased that.
	Erased bool `json:"erased,omitempty"`
	// Cancelled is the reason of a cancel that has reached it, or is stored for it.
	Cancelled string `json:"cancelled,omitempty"`
	// Unfinished is set while the task, or any work that descends from it, has yet to end:
	// a task that is parked or running, a message that is unsent, or a child or a handoff
	// that has not reached its worker.
	Unfinished bool `json:"unfinished"`
}

// Wait is one of the waits that a task is parked on.
type Wait struct {
	Name string `json:"name"`
	// Kind is "sleep", "signal", "next", "first" or "children".
	Kind string `json:"kind"`
	// Signals has the names of the signals, and Children the keys of the children,
	// that it still waits for.
	Signals  []string `json:"signals,omitempty"`
	Children []string `json:"children,omitempty"`
	// Mailbox is the one that a "next" wait reads.
	Mailbox string `json:"mailbox,omitempty"`
	// Until is its deadline, if it has one.
	Until time.Time `json:"until,omitzero"`
}

// State says how the task with this key stands, without submitting it.
func (c *Client) State(ctx context.Context, key string) (State, error) {
	scope, err := scopeFor(ctx, key)
	if err != nil {
		return State{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	state, err := readState(ctx, c.db, scope, key)
	if err == nil && state.Phase == Unknown {
		err = refuseForgottenScope(ctx, key, c.db.Do)
	}
	if err != nil {
		return State{}, fmt.Errorf("semel: read the state of key %q: %w", key, err)
	}
	state.Error = redact.Text(state.Error) // An earlier release stored it whole.
	return state, nil
}

// setUnparked sets the phase of a key that has no parked or running task. The ending and the
// result are those of its last task to finish, if any.
func (s *State) setUnparked(onItsWay bool, ending schema.Ending, result []byte) {
	switch {
	case onItsWay:
		s.Phase, s.Consumer = Queued, ""
	case ending == "":
		s.Phase = Unknown
	case ending == schema.Done && schema.IsErased(result):
		s.Phase, s.Erased = Done, true
	case ending == schema.Done:
		s.Phase, s.Result = Done, result
	case ending == schema.Abandoned && s.Cancelled != "":
		s.Phase, s.Reason = GivenUp, "cancelled"
	default:
		s.Phase, s.Reason = GivenUp, string(ending)
	}
}

func (s *State) addWait(w Wait) {
	s.Waits = append(s.Waits, w)
	if s.Until.IsZero() || !w.Until.IsZero() && w.Until.Before(s.Until) {
		s.Until = w.Until
	}
}
