package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/message"
)

// Submit publishes a task that has no outbox, and returns once its stream has stored it.
func Submit(ctx context.Context, js jetstream.JetStream, task *message.Outgoing) error {
	m := task.Message
	// The id is not the key: the broker would swallow a conflict without a word.
	_, err := js.PublishMsg(ctx, &nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Payload}, jetstream.WithMsgID(task.ID.String()))
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		return fmt.Errorf("no stream takes the subject %s, or it has no leader: %w", m.Subject, err)
	}
	return err
}
