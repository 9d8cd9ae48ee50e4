package consumer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/outbox"
)

// Submit publishes a task with the given key, in the scope of ctx, and returns
// once its stream has stored it. The payload is encoded as JSON, unless it is a
// []byte, and is refused if JSON would lose a part of it. After any error it is
// safe to submit again with the same key; an error about the task itself is
// [semel.Permanent].
//
// Submit is for the entry point. A handler uses [Task.Emit] or [Task.Handoff],
// which send only if it commits.
//
// It takes the options [outbox.Expires] and [outbox.Header]. The others need an outbox.
func Submit(ctx context.Context, js jetstream.JetStream, subject, key string, payload any, options ...outbox.Option) error {
	data, err := encodeTask(payload)
	if err != nil {
		return err
	}
	return submit(ctx, js, subject, key, data, options)
}

func encodeTask(payload any) ([]byte, error) {
	data, err := canon.Codec{}.Marshal(payload)
	if err != nil {
		return nil, semel.Permanent(fmt.Errorf("semel: encode a task: %w", err))
	}
	return data, nil
}

func submit(ctx context.Context, js jetstream.JetStream, subject, key string, data []byte, options []outbox.Option) error {
	var opts outbox.Options
	for _, option := range options {
		option(&opts)
	}
	if opts.Delay > 0 || opts.OrderingKey != "" {
		return semel.Permanent(errors.New("semel: submit a task: Delay and OrderingKey need an outbox; use outbox.Outbox.Enqueue"))
	}
	id := semel.FromContext(ctx).Child("", "")
	if id.Key = key; id.Parent == key { // The context's key is this very task's.
		id = semel.Identity{Key: key, Scope: id.Scope}
	}
	row, err := message.Compose(ctx, "", id, message.Draft{Subject: subject, Payload: data, Header: opts.Header}, relay.MaxPayload(js.Conn().MaxPayload()))
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: submit a task: %w", err))
	}
	if err := journal.BeforeSending(ctx); err != nil {
		return err
	}
	if err := broker.Submit(ctx, js, row); err != nil {
		return fmt.Errorf("semel: submit the task with key %q: %w", key, err)
	}
	return nil
}

// SubmitAndWait is [Submit], and then waits for the task's result, which it
// decodes from JSON unless Out is []byte. A duplicate gets the first result. Give
// ctx a deadline: the task goes on if the wait ends.
//
// The error wraps [semel.ErrConflict], [semel.ErrGivenUp], [semel.ErrExpired] or, for a
// task that is held or dead, [semel.ErrParked]. A reply can be lost, so the task is
// submitted again after a few seconds, at growing intervals.
//
// If several consumers take the subject, the first answer counts. One that has no
// result counts only if Out is struct{}, []byte or any. Otherwise the wait goes on for
// another consumer's, until the deadline or, if ctx has none, for a minute.
func SubmitAndWait[Out any](ctx context.Context, js jetstream.JetStream, subject, key string, payload any, options ...outbox.Option) (Out, error) {
	var out Out
	data, err := encodeTask(payload) // Once: a second encoding may differ, and be a conflict.
	if err != nil {
		return out, err
	}
	sub, err := broker.AwaitReplies(js.Conn())
	if err != nil {
		return out, fmt.Errorf("semel: subscribe for a reply: %w", err)
	}
	defer sub.Close()
	w := &replies{sub: sub, pause: pace.NewBackoff(3*time.Second, time.Minute), send: func(ctx context.Context) error {
		return submit(ctx, js, subject, key, data, append([]outbox.Option{outbox.Header(message.HeaderReplyTo, sub.Subject())}, options...))
	}}
	if err := w.send(ctx); err != nil {
		return out, err
	}
	if err := awaitResult(ctx, w, &out); err != nil {
		return out, fmt.Errorf("semel: the task with key %q: %w", key, err)
	}
	return out, nil
}

// replies is the answers to a task that has been sent.
type replies struct {
	sub   *broker.Replies
	pause *pace.Backoff
	send  func(context.Context) error
}

func (r *replies) next(ctx context.Context) (*nats.Msg, error) {
	for {
		waiting, cancel := context.WithTimeout(ctx, r.pause.Next())
		reply, err := r.sub.Next(waiting)
		cancel()
		if ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
			return reply, err
		}
		again, cancel := context.WithTimeout(ctx, 5*time.Second) // The reply may come while an ack does not.
		_ = r.send(again)                                        // The task is stored already.
		cancel()
	}
}

func awaitResult[Out any](ctx context.Context, r *replies, out *Out) error {
	reply, err := r.next(ctx)
	if err != nil {
		return err
	}
	answer := readReply(reply, out)
	if _, bounded := ctx.Deadline(); !bounded { // There may be no other consumer.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Minute)
		defer cancel()
	}
	for errors.Is(answer, canon.ErrNoResult) {
		reply, err = r.next(ctx)
		if err != nil {
			return fmt.Errorf("%w; no other consumer has answered: %w", answer, err)
		}
		answer = readReply(reply, out)
	}
	return answer
}

func readReply[Out any](reply *nats.Msg, out *Out) error {
	outcome, cause := reply.Header.Get(headerOutcome), reply.Header.Get(headerError)
	switch outcome {
	case string(schema.Conflict):
		return semel.ErrConflict
	case string(schema.Abandoned), string(schema.Discarded):
		return fmt.Errorf("%w: it was %s", semel.ErrGivenUp, outcome)
	case string(schema.Expired):
		return semel.ErrExpired
	case string(schema.Done):
		if cause == causeErased {
			return semel.ErrErased
		}
		if cause != "" {
			return fmt.Errorf("it is done, but %s", cause)
		}
		if err := canon.ReadResult(canon.Codec{}, reply.Data, out); err != nil {
			return fmt.Errorf("it is done, but its result does not decode: %w", err)
		}
		return nil
	}
	if cause != "" {
		cause = ": " + cause
	}
	return fmt.Errorf("%w: it is %s (%s)%s", semel.ErrParked, outcome, reply.Header.Get(headerReason), cause)
}
