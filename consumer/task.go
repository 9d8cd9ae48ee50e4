package consumer

import (
	"context"
	"fmt"
	"reflect"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/outbox"
)

// Message is a task as its stream stored it. Do not change it.
type Message struct {
	Subject string
	Header  map[string][]string
	Payload []byte
	// Stream, Sequence and StoredAt say where and when it was stored.
	Stream   string
	Sequence uint64
	StoredAt time.Time
}

// Get returns the first value of a header, whatever the letter case of its name.
func (m Message) Get(name string) string { return telemetry.Header(m.Header, name) }

// PositionKey is a [Config.Key] for streams whose producers send no key. It
// absorbs redeliveries, but not a message that is published twice.
func PositionKey(m Message) (string, error) {
	// The time is there because a stream that is made anew uses its sequences again.
	return semel.DeriveKey("position", m.Stream, strconv.FormatUint(m.Sequence, 10), strconv.FormatInt(m.StoredAt.UnixMicro(), 10)), nil
}

// Task is one run of a task, for its handler. A retry gets a new Task.
type Task[T any] struct {
	// Data is the decoded payload.
	Data T
	// Key, Scope, Hop, Root and Parent are the task's [semel.Identity].
	Key, Scope, Hop, Root, Parent string
	// Attempt is 1 on the first run, and grows with each failure.
	Attempt int
	Message

	run   *task.Run
	codec Codec
}

// Emit sends a message that starts a child operation, if and when the task
// commits. It returns the child's key, which is derived from name and is the
// same on every run. The payload is encoded with the handler's codec.
//
// A message that could not be published, or a name that the task has used
// before, makes the task dead. Emit is safe for concurrent use. After the
// handler has returned it sends nothing, logs an error and returns "".
func (t *Task[T]) Emit(name, subject string, payload any, options ...outbox.Option) (key string) {
	child := t.run.Identity.Child(t.run.Engine.Name, name)
	if t.send(name, child, subject, payload, options) != nil {
		return ""
	}
	return child.Key
}

// Handoff is [Task.Emit] for passing this same operation to another agent. The
// message keeps the key, so the receiver shares this task's effects.
func (t *Task[T]) Handoff(name, subject string, payload any, options ...outbox.Option) {
	_ = t.send(name, t.run.Identity.Handoff(t.run.Engine.Name, name), subject, payload, options) // It fails the commit.
}

func (t *Task[T]) send(name string, id semel.Identity, subject string, payload any, options []outbox.Option) error {
	var opts outbox.Options
	for _, option := range options {
		option(&opts)
	}
	data, err := t.codec.Marshal(payload)
	if err != nil {
		err = fmt.Errorf("encode the payload: %w", err)
	}
	return t.run.Send(name, id, message.Draft{
		Subject: subject, Payload: data, Header: opts.Header, Delay: opts.Delay, OrderingKey: opts.OrderingKey,
	}, err)
}

// LongTask is the [Task] of a long handler.
type LongTask[T any] struct{ Task[T] }

// Tx opens the task's transaction, or returns the one that is open. It commits
// with the key when the handler returns nil. Open it last: it holds a
// connection, and effects and memos are refused from then on.
func (t *LongTask[T]) Tx(ctx context.Context) (pgx.Tx, error) {
	if err := t.run.ReadJournal(ctx); err != nil {
		return nil, err
	}
	return t.run.Tx(ctx)
}

// DeadTask is what [Config.OnDead] is told.
type DeadTask struct {
	// Identity has no key if that is why the task is dead.
	Identity semel.Identity
	Message  Message
	// Reason is the parking reason, such as "permanent" or "no_key".
	Reason string
	// Err is the last error.
	Err error
}

// newTask decodes the payload for each run, since a handler may change Data.
func newTask[T any](run *task.Run, s *settings) (Task[T], error) {
	t, id := run.Arrival, run.Identity
	typed := Task[T]{
		Key: id.Key, Scope: id.Scope, Hop: id.Hop, Root: id.Root, Parent: id.Parent,
		Attempt: run.Attempt, Message: Message(t.Message), run: run, codec: s.codec,
	}
	err := t.Malformed // That check is stricter than encoding/json, and names the cause better.
	if _, raw := any(&typed.Data).(*[]byte); err == nil || raw || !s.json || len(t.Message.Payload) == 0 {
		err = s.codec.Unmarshal(t.Message.Payload, &typed.Data)
	}
	if err != nil {
		return typed, task.Fatal(schema.ReasonUndecodable, fmt.Errorf("decode the payload: %w", err))
	}
	return typed, checkFields(run, s, reflect.TypeFor[T]())
}
