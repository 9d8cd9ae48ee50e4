package admin

import (
	"context"
	"errors"
	"time"
)

// Filter selects tasks, effects or messages. All fields that are set must
// match, and a field that does not apply to the kind is an error.
type Filter struct {
	// Refs are values of the records' Ref fields. A ref is an id, then "@" and
	// a version: an action skips a record that has changed since the ref was
	// read. A bare id stands for the record as it is now.
	Refs     []string
	Consumer string
	// Scope is nil for every scope, since the empty scope is one.
	Scope *string
	// Key also matches a message that the key's task sent.
	Key    string
	State  string
	Reason string
	// Subject may have NATS wildcards. Tasks and messages only.
	Subject string
	// Name is an effect's name.
	Name string
	// Stream is where a message was sent.
	Stream string
	// Error is text that the error contains, in any letter case.
	Error string
	// Since leaves out what was created, or for sent messages sent, earlier.
	Since time.Time
	// Before leaves out what has come, or has changed, later. Give it the At of
	// a dry run to act on no more than that dry run showed.
	Before time.Time
}

// Page is a place in a list.
type Page struct {
	// After is the Next of the page before, or empty for the first.
	After string
	// Limit is the most items, up to 1000. Default: 50.
	Limit int
}

// List is one page.
type List[T any] struct {
	Items []T `json:"items"`
	// Next is empty on the last page.
	Next string `json:"next,omitempty"`
}

// Status is the state of a schema at one time.
type Status struct {
	// At is Postgres's time. Ages are measured from it.
	At        time.Time  `json:"at"`
	Consumers []Consumer `json:"consumers"`
	Outbox    Outbox     `json:"outbox"`
	Paused    []Pause    `json:"paused"`
	// Attention is what waits, by reason, the most urgent first.
	Attention []Group `json:"attention"`
}

// Level is how many wait, and since when the oldest has.
type Level struct {
	Count  int64     `json:"count"`
	Oldest time.Time `json:"oldest,omitzero"`
}

// Consumer is one inbox and its unfinished tasks.
type Consumer struct {
	Name    string `json:"name"`
	Stream  string `json:"stream"` // empty for an inbox with no broker
	Durable string `json:"durable"`
	// SeenAt is when a process last said that it uses this inbox.
	SeenAt time.Time `json:"seen_at,omitzero"`
	// Backlog is the messages that the broker has not had acked. It is nil if
	// there is no broker to ask, or if BrokerError says why it did not answer.
	Backlog     *int64 `json:"backlog"`
	BrokerError string `json:"broker_error,omitempty"`
	Running     Level  `json:"running"`
	Retrying    Level  `json:"retrying"`
	Held        Level  `json:"held"`
	Dead        Level  `json:"dead"`
	Conflicts   Level  `json:"conflicts"`
}

// Outbox is the state of the outgoing messages.
type Outbox struct {
	// Unsent is the lag. It includes Stuck and leaves out Delayed.
	Unsent  Level `json:"unsent"`
	Stuck   Level `json:"stuck"`
	Delayed int64 `json:"delayed"`
	// Unverified counts the kept messages that a stream may hold twice.
	Unverified int64 `json:"unverified"`
}

// Pause is an effect that is not being called, after a run of unknown outcomes.
type Pause struct {
	Name     string `json:"name"`
	Unknowns int    `json:"unknowns"`
	// Until is when the next trial call may be made.
	Until time.Time `json:"until"`
}

// Kind is what a group holds and an action works on.
type Kind string

// The kinds.
const (
	KindTask    Kind = "task"
	KindEffect  Kind = "effect"
	KindMessage Kind = "message"
)

// Group is the records of one kind that wait for one reason. A [Filter] with
// its Consumer, State and Reason lists them.
type Group struct {
	Kind     Kind   `json:"kind"`
	Consumer string `json:"consumer"`
	State    string `json:"state"`
	Reason   string `json:"reason"`
	Level
	// NeedsPerson is false for tasks that are retrying by themselves.
	NeedsPerson bool   `json:"needs_person"`
	Remedy      string `json:"remedy"`
}

// Minute is what was counted in one minute. A crash loses some counts.
type Minute struct {
	At         time.Time `json:"at"`
	Done       int64     `json:"done"`
	Duplicates int64     `json:"duplicates"`
	Parked     int64     `json:"parked"`
}

// Timeline is all that is known of a key in one scope.
type Timeline struct {
	Scope string `json:"scope"`
	Key   string `json:"key"`
	// OtherScopes are where else an inbox knows this key.
	OtherScopes []string `json:"other_scopes,omitempty"`
	// Root and Parent are the keys that led here, or empty at an entry point.
	Root     string  `json:"root,omitempty"`
	Parent   string  `json:"parent,omitempty"`
	Children []Child `json:"children"`
	// Events tell the story, oldest first. There are none for an unknown key.
	Events   []Event   `json:"events"`
	Receipts []Receipt `json:"receipts"`
	Tasks    []Task    `json:"tasks"`
	Effects  []Effect  `json:"effects"`
	Messages []Message `json:"messages"`
	// Truncated is set if a part had over 200 entries, and was cut there.
	Truncated bool `json:"truncated"`
}

// Receipt is what one consumer's inbox holds for a key at one hop.
type Receipt struct {
	Consumer string `json:"consumer"`
	Hop      string `json:"hop"`
	Root     string `json:"root,omitempty"`
	Parent   string `json:"parent,omitempty"`
	// State is done, abandoned or discarded, or else that of its [Task].
	State      string    `json:"state"`
	Attempts   int       `json:"attempts"`
	Duplicates int       `json:"duplicates"`
	LastSeen   time.Time `json:"last_seen"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
	Result     Data      `json:"result,omitempty"`
}

// Child is an operation that a key started.
type Child struct {
	Key string `json:"key"`
	// Consumer is empty, and State is that of the [Message], if no inbox of
	// this schema has the child. Otherwise State is that of its [Receipt].
	Consumer string `json:"consumer"`
	State    string `json:"state"`
	Subject  string `json:"subject,omitempty"`
}

// Event is one line of a timeline.
type Event struct {
	At time.Time `json:"at"`
	// Kind is attempt, task, finished, duplicate, memo, effect, message or
	// operator.
	Kind     string `json:"kind"`
	Consumer string `json:"consumer"`
	Hop      string `json:"hop"`
	// State is the state or outcome that the event reports, if any.
	State   string `json:"state,omitempty"`
	Summary string `json:"summary"`
	// Detail is an error, a value or a note, cut to 4 KiB.
	Detail string `json:"detail,omitempty"`
}

// Action is something that an operator can do.
type Action string

// The actions.
const (
	Redrive       Action = "redrive"        // run a parked task again, with fresh attempts
	Discard       Action = "discard"        // give a task up, and undo nothing
	Abandon       Action = "abandon"        // give a task up, and have the worker undo its effects
	ResolveDone   Action = "resolve-done"   // an unknown effect, or an undo, happened
	ResolveAbsent Action = "resolve-absent" // it did not happen, so it may be called again
	Approve       Action = "approve"        // a look-alike is meant, so call it
	Reject        Action = "reject"         // a look-alike is a repeat, so never call it
	Retry         Action = "retry"          // try a stuck message now
	Drop          Action = "drop"           // never send a stuck message
	Republish     Action = "republish"      // send again a message that the broker has lost
)

// Kind is what the action works on. It is empty for an unknown action.
func (a Action) Kind() Kind {
	switch a {
	case Redrive, Discard, Abandon:
		return KindTask
	case ResolveDone, ResolveAbsent, Approve, Reject:
		return KindEffect
	case Retry, Drop, Republish:
		return KindMessage
	}
	return ""
}

// Request is an action on all that a filter selects.
type Request struct {
	Action Action
	// Filter must select something, unless All is set.
	Filter Filter
	All    bool
	// DryRun reports what would be done, and changes nothing.
	DryRun bool
	// Actor is who acts, for the audit. It is required, except in a dry run.
	Actor string
	// Note is why, for the audit. A rejected look-alike's handler sees it too.
	Note string
	// Output is what the handler gets for [ResolveDone], as JSON. Default: null.
	Output []byte
	// Spread makes the tasks of a [Redrive] due evenly over this time.
	Spread time.Duration
	// Progress, if set, is called after each batch.
	Progress func(done, total int)
}

// Result is what an action did, or in a dry run would do.
type Result struct {
	Action Action `json:"action"`
	DryRun bool   `json:"dry_run"`
	// At is when the targets were selected, by Postgres's clock.
	At      time.Time `json:"at"`
	Applied int       `json:"applied"`
	Skipped int       `json:"skipped"`
	Targets []Target  `json:"targets"`
}

// Target is one record that an action selected.
type Target struct {
	Ref      string `json:"ref"`
	Consumer string `json:"consumer"`
	Scope    string `json:"scope"`
	Key      string `json:"key"`
	// What is its subject, or an effect's name and label.
	What   string `json:"what"`
	State  string `json:"state"`
	Reason string `json:"reason"`
	// Skipped says why it was left alone. It is empty if the action applied.
	Skipped string `json:"skipped,omitempty"`
}

var errSoon = errors.New("not written yet")

// Status measures what is unfinished. It reads no finished key.
func (a *Admin) Status(ctx context.Context) (*Status, error) { return nil, errSoon }

// Activity returns every minute of the last span, oldest first, for one
// consumer or, if that is empty, for all. Counts are kept for 8 days.
func (a *Admin) Activity(ctx context.Context, consumer string, span time.Duration) ([]Minute, error) {
	return nil, errSoon
}

// Remedy says in one line what to do about a reason.
func Remedy(reason string) string { return "" }

// Tasks lists unfinished tasks, oldest first.
func (a *Admin) Tasks(ctx context.Context, filter Filter, page Page) (List[Task], error) {
	return List[Task]{}, errSoon
}

// Effects lists effects, oldest first: those that need a decision, unless the
// filter names Refs, a Key or a State.
func (a *Admin) Effects(ctx context.Context, filter Filter, page Page) (List[Effect], error) {
	return List[Effect]{}, errSoon
}

// Messages lists outgoing messages, oldest first: the unsent ones, unless the
// filter's State is "sent".
func (a *Admin) Messages(ctx context.Context, filter Filter, page Page) (List[Message], error) {
	return List[Message]{}, errSoon
}

// Audit lists what operators did, newest first.
func (a *Admin) Audit(ctx context.Context, filter Filter, page Page) (List[AuditEntry], error) {
	return List[AuditEntry]{}, errSoon
}

// Inspect returns a key's timeline, over all consumers and hops.
func (a *Admin) Inspect(ctx context.Context, scope, key string) (*Timeline, error) {
	return nil, errSoon
}

// Do carries out a request. A target that it cannot act on is skipped, and is
// no error. After an error the result, if not nil, tells how far it got.
func (a *Admin) Do(ctx context.Context, request Request) (*Result, error) { return nil, errSoon }
