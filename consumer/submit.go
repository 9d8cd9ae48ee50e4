package consumer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
)

// Submit publishes a task with the given key, in the scope of ctx, and returns
// once its stream has stored it. The payload is encoded as JSON, unless it is a
// []byte. After any error it is safe to submit again with the same key; an
// error about the task itself is [semel.Permanent].
//
// Submit is for the entry point. A handler uses [Task.Emit] or [Task.Handoff],
// which send only if it commits.
func Submit(ctx context.Context, js jetstream.JetStream, subject, key string, payload any) error {
	return submit(ctx, js, subject, key, payload, nil)
}

func submit(ctx context.Context, js jetstream.JetStream, subject, key string, payload any, header nats.Header) error {
	data, err := canon.MarshalAndWarn(payload)
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: encode a task: %w", err))
	}
	id := semel.FromContext(ctx).Child("", "")
	if id.Key = key; id.Parent == key { // The context's key is this very task's.
		id = semel.Identity{Key: key, Scope: id.Scope}
	}
	row, err := message.Compose(ctx, "", id, message.Draft{Subject: subject, Payload: data, Header: header}, relay.MaxPayload(js.Conn().MaxPayload()))
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: submit a task: %w", err))
	}
	// The id is not the key: the broker would swallow a conflict without a word.
	_, err = js.PublishMsg(ctx, &nats.Msg{Subject: subject, Header: row.Message.Header, Data: data}, jetstream.WithMsgID(row.ID.String()))
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		err = fmt.Errorf("no stream takes the subject %s, or it has no leader: %w", subject, err)
	}
	if err != nil {
		return fmt.Errorf("semel: submit the task with key %q: %w", key, err)
	}
	return nil
}

// SubmitAndWait is [Submit], and then waits for the task's result, which it
// decodes from JSON unless Out is []byte. A duplicate gets the first result. Give
// ctx a deadline: the task goes on if the wait ends.
//
// The error wraps [semel.ErrConflict], [semel.ErrGivenUp] or, for a task that is
// held or dead, [semel.ErrParked]. If several consumers take the subject, the
// first answer counts. A reply can be lost, so the task is submitted again after
// a few seconds, at growing intervals.
func SubmitAndWait[Out any](ctx context.Context, js jetstream.JetStream, subject, key string, payload any) (Out, error) {
	var out Out
	sub, err := js.Conn().SubscribeSync(js.Conn().NewInbox())
	if err != nil {
		return out, fmt.Errorf("semel: subscribe for a reply: %w", err)
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only if it is gone already.
	send := func(ctx context.Context) error {
		return submit(ctx, js, subject, key, payload, nats.Header{message.HeaderReplyTo: {sub.Subject}})
	}
	if err := send(ctx); err != nil {
		return out, err
	}
	for pause := pace.NewBackoff(3*time.Second, time.Minute); ; {
		waiting, cancel := context.WithTimeout(ctx, pause.Next())
		reply, err := sub.NextMsgWithContext(waiting)
		cancel()
		if err == nil {
			err = readReply(reply, &out)
		} else if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
			again, cancel := context.WithTimeout(ctx, 5*time.Second) // The reply may come while an ack does not.
			_ = send(again)                                          // The task is stored already.
			cancel()
			continue
		}
		if err != nil {
			err = fmt.Errorf("semel: the task with key %q: %w", key, err)
		}
		return out, err
	}
}

func readReply[Out any](reply *nats.Msg, out *Out) error {
	outcome, cause := reply.Header.Get(headerOutcome), reply.Header.Get(headerError)
	switch outcome {
	case string(schema.Conflict):
		return semel.ErrConflict
	case string(schema.Abandoned), string(schema.Discarded):
		return fmt.Errorf("%w: it was %s", semel.ErrGivenUp, outcome)
	case string(schema.Done):
		if cause == causeErased {
			return semel.ErrErased
		}
		if cause != "" {
			return fmt.Errorf("it is done, but %s", cause)
		}
		if len(reply.Data) == 0 {
			return nil
		}
		if err := (canon.Codec{}).Unmarshal(reply.Data, out); err != nil {
			return fmt.Errorf("it is done, but its result does not decode: %w", err)
		}
		return nil
	}
	if cause != "" {
		cause = ": " + cause
	}
	return fmt.Errorf("%w: it is %s (%s)%s", semel.ErrParked, outcome, reply.Header.Get(headerReason), cause)
}
