package await

import (
	"context"
	"errors"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/outbox"
)

// Emit sends a message now, and once however often the task is run. The task's own
// Emit sends only when the task commits, which is too late for a question whose answer
// it waits for. This message stands even if the task never commits. The payload is
// encoded with the handler's codec, unless it is a []byte.
func Emit(ctx context.Context, name, subject string, payload any, options ...outbox.Option) error {
	_, err := send(ctx, &journal.Wait{Kind: journal.WaitEmit, Name: name}, subject, payload, options)
	return err
}

// Child is a task that another has started, and whose result is a T. That is
// decoded with the handler's codec, unless T is []byte. For a child with no result,
// T is struct{}.
type Child[T any] struct {
	name, key string
	err       error
}

// Start sends a task, as [Emit] does, whose ending this one can wait for. Its
// worker must use the same schema. If it could not be sent, waiting for it returns
// the error. Cancelling or abandoning this task cancels the child.
func Start[T any](ctx context.Context, name, subject string, payload any, options ...outbox.Option) *Child[T] {
	needsResult := canon.NeedsResult[T](canon.EncodingFor(ctx, *new(T)))
	key, err := send(ctx, &journal.Wait{Kind: journal.WaitStart, Name: name, NeedsResult: needsResult}, subject, payload, options)
	return &Child[T]{name: name, key: key, err: err}
}

func send(ctx context.Context, w *journal.Wait, subject string, payload any, options []outbox.Option) (key string, err error) {
	run, err := runFrom(ctx)
	if err != nil {
		return "", err
	}
	var opts outbox.Options
	for _, option := range options {
		option(&opts)
	}
	data, encoding := canon.EncodingFor(ctx, payload).Marshal(payload)
	draft := message.Draft{Subject: subject, Payload: data, Header: opts.Header, Delay: opts.Delay, OrderingKey: opts.OrderingKey}
	err = run.Waits.Send(ctx, w, draft, encoding)
	return run.Waits.Recipient(w.Kind, w.Name).Key, err
}

// Key is the child's key, which is the same on every run.
func (c *Child[T]) Key() string { return c.key }

func (c *Child[T]) entry() entry { return entry{Runner: journal.Runner{Child: c.name}, err: c.err} }

// Result waits for the child to end. To wait for many, use [All]: with a Result
// for each, the task may be run again for each.
func (c *Child[T]) Result(ctx context.Context) (T, error) {
	results, err := All(ctx, c)
	return results[0], err
}

// All waits for all the children to end, and returns their results in order. Its
// error joins a [ChildError] for each that is not done, whose result is then zero.
func All[T any](ctx context.Context, children ...*Child[T]) ([]T, error) {
	results, names := make([]T, len(children)), make([]string, len(children))
	run, err := runFrom(ctx)
	if err != nil {
		return results, err
	}
	for i, c := range children {
		if c.err != nil {
			return results, c.err
		}
		names[i] = c.name
	}
	answers, err := run.Waits.Children(ctx, names)
	if err != nil {
		return results, err
	}
	var failures []error
	for i, a := range answers {
		switch c := children[i]; {
		case a.State != journal.AnswerGiven:
			failures = append(failures, &ChildError{Name: c.name, Key: c.key, Outcome: string(a.State), Cause: a.Error})
		default:
			if err := canon.ReadResult(canon.EncodingFor(ctx, results[i]), a.Value, &results[i]); err != nil {
				failures = append(failures, fmt.Errorf("semel: child %q is done, but its result does not decode: %w", c.name, err))
			}
		}
	}
	if len(failures) > 0 {
		return results, semel.Permanent(errors.Join(failures...))
	}
	return results, nil
}

// ChildError says that a child has ended without being done. That answer stands
// even if the child is redriven, so the error is [semel.Permanent].
type ChildError struct {
	// Name is the one that the child was started under, and Key is the child's.
	Name, Key string
	// Outcome is "dead", "abandoned", "discarded" or "expired". A cancelled child is abandoned.
	Outcome string
	// Cause is the text of the child's last error.
	Cause string
}

func (e *ChildError) Error() string {
	return fmt.Sprintf("semel: child %q (key %s) is %s: %s", e.Name, e.Key, e.Outcome, e.Cause)
}
