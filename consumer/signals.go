package consumer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/meant"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/tasks"
)

// signalMessage is the payload that docs/wire.md describes.
type signalMessage struct {
	Key     string          `json:"key"`
	Signal  *string         `json:"signal"`
	Mailbox *string         `json:"mailbox"`
	ID      string          `json:"id"`
	Payload json.RawMessage `json:"payload"`
	Cancel  *string         `json:"cancel"`
	// EmptyScope says that the message has no scope on purpose.
	EmptyScope bool `json:"empty_scope"`
}

func (m signalMessage) requests() (n int) {
	for _, request := range []*string{m.Signal, m.Mailbox, m.Cancel} {
		if request != nil {
			n++
		}
	}
	return n
}

// HandleSignals lets programs in any language signal and cancel tasks, by messages
// on the subject. Each is a task with a key of its own, whose payload is
//
//	{"key": "r1", "signal": "approval", "payload": {"approved": true}}
//
// or {"key": "r1", "mailbox": "chat", "payload": "hello"} or {"key": "r1", "cancel":
// "the reason"}, and whose result is a [tasks.Receipt].
// It reaches the tasks of its own scope, in every consumer of the schema. A message
// that is refused is dead, with the cause.
func HandleSignals(w *Worker, subject string) {
	client, err := tasks.New(tasks.Config{Pool: w.cfg.Pool, Schema: w.cfg.Schema})
	Handle(w, subject, func(ctx context.Context, tx pgx.Tx, task *Task[signalMessage]) (tasks.Receipt, error) {
		if task.Data.EmptyScope {
			ctx = meant.EmptyScope(ctx)
		}
		switch m := task.Data; {
		case err != nil:
			return tasks.Receipt{}, err
		case m.requests() != 1:
			return tasks.Receipt{}, semel.Permanent(errors.New(`the payload needs one of "signal", "mailbox" and "cancel"`))
		case m.Key == task.Key:
			return tasks.Receipt{}, semel.Permanent(errors.New("the message needs an idempotency key of its own, not that of the task it is for"))
		case m.Cancel != nil:
			return client.Cancel(ctx, tx, m.Key, *m.Cancel)
		case m.Mailbox != nil:
			return client.Send(ctx, tx, m.Key, *m.Mailbox, cmp.Or(m.ID, task.Key), m.Payload)
		default:
			return client.SignalWithID(ctx, tx, m.Key, *m.Signal, m.ID, m.Payload)
		}
	})
}

// EndedTask is what [Config.OnEnd] is told.
type EndedTask struct {
	// Identity has no key if that is why the task is dead.
	Identity semel.Identity
	Message  Message
	// Outcome is "done", "abandoned", "cancelled", "discarded", "expired" or "dead". Only a
	// dead task can end again, after an operator has acted on it.
	Outcome string
	// Reason says why a task is not done.
	Reason string
	// Result is that of a task that is done, as its handler's codec encoded it.
	Result []byte
	// Unread has the messages of the key's mailboxes that no task has taken. It is empty if
	// the task hands its key on, since they go with it.
	Unread []tasks.Unread
}

func (c *Config) onEnd() func(context.Context, pgx.Tx, *task.Arrival, task.End) error {
	hook := c.OnEnd
	if hook == nil {
		return nil
	}
	return func(ctx context.Context, tx pgx.Tx, a *task.Arrival, end task.End) error {
		ended := EndedTask{Identity: a.Identity, Message: Message(a.Message), Outcome: end.Outcome, Reason: end.Reason, Result: end.Result}
		for _, m := range end.Unread {
			ended.Unread = append(ended.Unread, tasks.Unread{Mailbox: m.Mailbox, ID: m.ID, Payload: m.Payload})
		}
		return hook(ctx, tx, ended)
	}
}
