package admin

import (
	"strings"
	"time"

	"github.com/semel/semel/internal/pg"
)

// Task is a task that is not finished: queued, parked, or running under a lease.
type Task struct {
	// Ref names the task as it was seen. See [Filter.Refs].
	Ref      string `json:"ref"`
	Consumer string `json:"consumer"`
	Scope    string `json:"scope"`
	Key      string `json:"key"` // empty if the message had no usable key
	Hop      string `json:"hop"`
	Subject  string `json:"subject"`
	// State is queued, running, retrying, waiting, held, dead or conflict. A task whose
	// lease has lapsed is retrying.
	State      string    `json:"state"`
	Reason     string    `json:"reason"`
	Error      string    `json:"error"`
	Attempts   int       `json:"attempts"`
	Priority   int       `json:"priority,omitempty"`
	Abandoning bool      `json:"abandoning"`
	CreatedAt  time.Time `json:"created_at"`
	UpdatedAt  time.Time `json:"updated_at"`
	DueAt      time.Time `json:"due_at,omitzero"` // zero while it is in a wait, or needs a person
	// Behind is the first task of its ordering key, if that is another.
	Behind *Head `json:"behind,omitempty"`
	// Waits are its open waits. A list gives 10 signals and children for each task, and a timeline 200.
	Waits []Wait `json:"waits,omitempty"`
	// Header and Payload are read only if the filter names Refs or a Key.
	Header  map[string][]string `json:"header,omitempty"`
	Payload Data                `json:"payload,omitempty"`
	// Actions are those that apply to it now.
	Actions []Action `json:"actions"`

	id pg.ID
	// aside is set for a message that has claimed no key, and request for a task with no message.
	aside, request bool
	// inDoubt is set if one of its effects is, or may turn out to be, unknown.
	inDoubt bool
	// keyTaken is set for a conflict whose key still belongs to the other message.
	keyTaken bool
	// outlived is set by a redrive, for a child whose parent has its death for an answer.
	outlived bool
	// standing names its calls that are done and have no Undo.
	standing string
	// discarding is set if a worker has yet to run its OnEnd hook.
	discarding bool
	// rewind, or else noRewind, is set by a redrive from a step.
	rewind   *Rewind
	noRewind string
	// These describe its message.
	size     int
	stream   string
	sequence uint64
}

// Head is the task that the others of an ordering key wait for. It has their scope.
type Head struct {
	Key    string `json:"key"`
	State  string `json:"state"`
	Reason string `json:"reason"`
}

// String is for a task that is behind the head.
func (h Head) String() string {
	if h.Reason == "" || h.Reason == h.State {
		return h.Key + ", which is " + h.State
	}
	return h.Key + ", which is " + h.State + " (" + h.Reason + ")"
}

// Effect is a record of the ledger of outside calls.
type Effect struct {
	// Ref names the effect as it was seen. See [Filter.Refs].
	Ref string `json:"ref"`
	// Reference is what the provider was given: search for it there.
	Reference string `json:"reference"`
	Name      string `json:"name"`
	Label     string `json:"label"`
	Consumer  string `json:"consumer"`
	Scope     string `json:"scope"`
	Key       string `json:"key"`
	Hop       string `json:"hop"`
	// State is calling, unknown, done, failed, rejected, held, undoing or
	// undone. A call that is past its deadline is unknown.
	State string `json:"state"`
	// Reason is effect_unknown, look_alike, undo_failed or no_undo, or empty if the
	// effect needs no decision.
	Reason  string `json:"reason"`
	Error   string `json:"error"`
	Attempt int    `json:"attempt"`
	// Undoes is the Reference of the effect that this one undoes.
	Undoes string `json:"undoes,omitempty"`
	// Resembles and ResemblesKey name the earlier call, for a look-alike.
	Resembles    string    `json:"resembles,omitempty"`
	ResemblesKey string    `json:"resembles_key,omitempty"`
	Approved     bool      `json:"approved"`
	Input        Data      `json:"input"`
	Output       Data      `json:"output,omitempty"`
	CreatedAt    time.Time `json:"created_at"`
	UpdatedAt    time.Time `json:"updated_at"`
	// AbsentAt is set if it has been resolved as absent, and says when that takes effect.
	AbsentAt time.Time `json:"absent_at,omitzero"`
	// Actions are those that apply to it now.
	Actions []Action `json:"actions"`

	id pg.ID
	// saidAbsent is set if it has been resolved as absent, and no caller has written that yet.
	saidAbsent bool
	// settlesAt is set while an unknown call may still land.
	settlesAt time.Time
	// shape is that of its output. undeclared is set if a worker has it, and has yet to note that and its Settle.
	shape      []byte
	undeclared bool
	// unreadable is set if it is done, and a worker could not decode its output.
	unreadable bool
	// firstSentAt is zero if it was never called.
	firstSentAt time.Time
}

// Message is an outgoing message.
type Message struct {
	// Ref names the message, and is its Nats-Msg-Id.
	Ref         string `json:"ref"`
	Consumer    string `json:"consumer"` // the sender
	Scope       string `json:"scope"`
	Key         string `json:"key"`
	Hop         string `json:"hop"`
	Parent      string `json:"parent"` // the sender's key
	Subject     string `json:"subject"`
	OrderingKey string `json:"ordering_key,omitempty"`
	// State is delayed, waiting, sending, stuck or sent.
	State     string    `json:"state"`
	Reason    string    `json:"reason"`
	Error     string    `json:"error"`
	Failures  int       `json:"failures"`
	CreatedAt time.Time `json:"created_at"`
	// The next four are set once it is sent. Unverified means that it was
	// published with no proof that the stream had no earlier copy.
	SentAt     time.Time `json:"sent_at,omitzero"`
	Stream     string    `json:"stream,omitempty"`
	Sequence   uint64    `json:"sequence,omitempty"`
	Unverified bool      `json:"unverified,omitempty"`
	// Payload is read only if the filter names Refs or a Key.
	Payload Data `json:"payload,omitempty"`
	// Actions are those that apply to it now.
	Actions []Action `json:"actions"`

	id    pg.ID
	order int64
	// version is not part of Ref, which is also the id that the broker knows.
	version string
	// claimed is set while a relay has it, and inDoubt if a copy may have reached the stream.
	claimed, inDoubt bool
	// forgotten is set if a consumer of its stream has purged keys as new as
	// this message, and so might not know a second copy.
	forgotten bool
}

// AuditEntry is one action on one task, effect, message, schedule or pause, or what
// was sent to a key.
type AuditEntry struct {
	At       time.Time `json:"at"`
	Actor    string    `json:"actor"`
	Action   Action    `json:"action"`
	Target   string    `json:"target"`
	Consumer string    `json:"consumer"`
	Scope    string    `json:"scope"`
	Key      string    `json:"key"`
	// Detail says what the target was, with the operator's note.
	Detail string `json:"detail"`
}

// record is a *Task, an *Effect or a *Message.
type record interface {
	summary() summary
	errorText() *string
}

func (t *Task) errorText() *string    { return &t.Error }
func (e *Effect) errorText() *string  { return &e.Error }
func (m *Message) errorText() *string { return &m.Error }

// summary is what paging, actions and the console's lists need of any record.
type summary struct {
	Target
	ID        pg.ID
	Error     string
	Tries     int
	CreatedAt time.Time
	Actions   []Action
	// Parent is the key that sent a message.
	Parent string
}

// version changes when a decision about the record would be out of date.
func (s summary) version() string {
	_, version, _ := strings.Cut(s.Ref, "@")
	return version
}

func (t *Task) summary() summary {
	target := Target{Ref: t.Ref, Consumer: t.Consumer, Scope: t.Scope, Key: t.Key, What: t.Subject, State: t.State, Reason: t.Reason, Rewind: t.rewind}
	return summary{target, t.id, t.Error, t.Attempts, t.CreatedAt, t.Actions, ""}
}

func (e *Effect) summary() summary {
	target := Target{Ref: e.Ref, Consumer: e.Consumer, Scope: e.Scope, Key: e.Key, What: e.Name + " " + e.Label, State: e.State, Reason: e.Reason}
	return summary{target, e.id, e.Error, e.Attempt, e.CreatedAt, e.Actions, ""}
}

func (m *Message) summary() summary {
	target := Target{Ref: m.Ref, Consumer: m.Consumer, Scope: m.Scope, Key: m.Key, What: m.Subject, State: m.State, Reason: m.Reason}
	if m.version != "" {
		target.Ref += "@" + m.version
	}
	return summary{target, m.id, m.Error, m.Failures, m.CreatedAt, m.Actions, m.Parent}
}
