package httptasks

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

const (
	// workerPatience is how long a worker has to say whether a task is a repeat.
	workerPatience = 2 * time.Second
	// codeMessageTooLarge is the server's error for a message over its stream's MaxMsgSize.
	codeMessageTooLarge jetstream.ErrorCode = 10054
)

// publish returns once the task's stream has stored it.
func (c *call) publish(draft message.Draft) *request.Problem {
	ctx, cancel := c.bounded()
	defer cancel()
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = telemetry.Extract(ctx, c.r.Header)
	}
	js := c.cfg.JetStream
	task, err := message.Compose(ctx, "", semel.Identity{Scope: c.scope, Key: c.key}, draft, relay.MaxPayload(js.Conn().MaxPayload()))
	if err != nil { // All but its size has been checked.
		return &request.Problem{Code: request.CodeRequestTooLarge, Detail: fmt.Sprintf("The broker would refuse the task: %s.", err)}
	}
	if !js.Conn().IsConnected() { // The client would keep the task, and send it long after the refusal.
		return c.failed(errors.New("NATS is not connected"))
	}
	err = broker.Submit(ctx, js, task)
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case err == nil:
		return nil
	case refused && refusal.ErrorCode == codeMessageTooLarge:
		return &request.Problem{Code: request.CodeRequestTooLarge, Detail: "The task is larger than its stream allows."}
	case !refused && c.hasNoStream():
		return &request.Problem{Code: request.CodeNoStream, Detail: fmt.Sprintf("No stream takes the subject %s, so the task was not stored.", c.subject)}
	}
	return c.failed(err)
}

// hasNoStream tells a stream that does not exist from one that does not answer.
func (c *call) hasNoStream() bool {
	ctx, cancel := context.WithTimeout(c.ctx, 2*time.Second)
	defer cancel()
	_, err := c.cfg.JetStream.StreamNameBySubject(ctx, c.subject)
	return errors.Is(err, jetstream.ErrStreamNotFound)
}

// askWorker publishes a task that is undecided, and has its worker say whether it is a
// repeat. None does while the first task is running or waiting.
func (c *call) askWorker(draft message.Draft) (likeness, *request.Problem) {
	replies, err := broker.AwaitReplies(c.cfg.JetStream.Conn())
	if err != nil {
		return undecided, c.failed(err)
	}
	defer replies.Close()
	header := http.Header{message.HeaderReplyTo: {replies.Subject()}}
	maps.Copy(header, draft.Header)
	draft.Header = header
	if problem := c.publish(draft); problem != nil {
		return undecided, problem
	}
	ctx, cancel := context.WithTimeout(c.ctx, workerPatience)
	defer cancel()
	reply, err := replies.Next(ctx)
	switch {
	case err != nil:
		return undecided, nil
	case reply.Header.Get(message.HeaderOutcome) == string(schema.Conflict):
		return otherContent, request.Conflict()
	}
	return same, nil
}
