package consumer

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/tasks"
)

// signalMessage is the payload that docs/wire.md describes.
type signalMessage struct {
	Key     string          `json:"key"`
	Signal  *string         `json:"signal"`
	ID      string          `json:"id"`
	Payload json.RawMessage `json:"payload"`
	Cancel  *string         `json:"cancel"`
}

// HandleSignals lets programs in any language signal and cancel tasks, by messages
// on the subject. Each is a task with a key of its own, whose payload is
//
//	{"key": "r1", "signal": "approval", "payload": {"approved": true}}
//
// or {"key": "r1", "cancel": "the reason"}, and whose result is a [tasks.Receipt].
// It reaches the tasks of its own scope, in every consumer of the schema. A message
// that is refused is dead, with the cause.
func HandleSignals(w *Worker, subject string) {
	client, err := tasks.New(tasks.Config{Pool: w.cfg.Pool, Schema: w.cfg.Schema})
	Handle(w, subject, func(ctx context.Context, tx pgx.Tx, task *Task[signalMessage]) (tasks.Receipt, error) {
		switch m := task.Data; {
		case err != nil:
			return tasks.Receipt{}, err
		case (m.Signal == nil) == (m.Cancel == nil):
			return tasks.Receipt{}, semel.Permanent(errors.New(`the payload needs either "signal" or "cancel"`))
		case m.Key == task.Key:
			return tasks.Receipt{}, semel.Permanent(errors.New("the message needs an idempotency key of its own, not that of the task it is for"))
		case m.Cancel != nil:
			return client.Cancel(ctx, tx, m.Key, *m.Cancel)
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
	// Outcome is "done", "abandoned", "cancelled", "discarded" or "dead". Only a dead
	// task can end again, after an operator has acted on it.
	Outcome string
	// Reason says why a task is not done.
	Reason string
	// Result is that of a task that is done, as its handler's codec encoded it.
	Result []byte
}

func (c *Config) onEnd() func(context.Context, pgx.Tx, *task.Arrival, task.End) error {
	hook := c.OnEnd
	if hook == nil {
		return nil
	}
	return func(ctx context.Context, tx pgx.Tx, a *task.Arrival, end task.End) error {
		return hook(ctx, tx, EndedTask{Identity: a.Identity, Message: Message(a.Message), Outcome: end.Outcome, Reason: end.Reason, Result: end.Result})
	}
}
