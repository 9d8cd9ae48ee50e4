package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/schema"
)

// eachStream calls fn for each stream that still exists, with its messages.
func (a *Admin) eachStream(ctx context.Context, sent []sentCopy, fn func(jetstream.Stream, []sentCopy) error) error {
	byStream := map[string][]sentCopy{}
	for _, m := range sent {
		byStream[m.Stream] = append(byStream[m.Stream], m)
	}
	for name, messages := range byStream {
		asking, cancel := context.WithTimeout(ctx, broker.APIWait)
		stream, err := a.js.Stream(asking, name)
		cancel()
		if err == nil {
			err = fn(stream, messages)
		}
		if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
			return fmt.Errorf("stream %s: %w", name, err)
		}
	}
	return nil
}

// unreadMessages names the messages that stand in an erasure's way because a consumer
// may have yet to ack them. To delete one would lose any consumer's task. One that
// stays matters only to this schema's workers, which would store its data again, or
// find the effects of a handoff erased.
func (a *Admin) unreadMessages(ctx context.Context, r EraseRequest, sent []sentCopy) ([]Target, error) {
	inboxes, err := schema.ReadConsumers(ctx, a.db)
	if err != nil {
		return nil, err
	}
	// awaitedBy reports whether a worker's consumer has yet to take a message's task.
	awaitedBy := func(in schema.Consumer, m sentCopy) bool {
		return in.Stream == m.Stream && !slices.Contains(m.ArrivedAt, in.Name)
	}
	if !r.DeleteMessages {
		sent = slices.DeleteFunc(slices.Clone(sent), func(m sentCopy) bool {
			return !slices.ContainsFunc(inboxes, func(in schema.Consumer) bool { return awaitedBy(in, m) })
		})
	}
	matters := func(durable string, m sentCopy) bool {
		return r.DeleteMessages || slices.ContainsFunc(inboxes, func(in schema.Consumer) bool { return in.Durable == durable && awaitedBy(in, m) })
	}
	unread := []Target{}
	add := func(durable string, m sentCopy, state string) {
		if matters(durable, m) && len(unread) < maxUnfinished {
			unread = append(unread, Target{Ref: m.ID, Consumer: durable, Scope: r.Scope, Key: m.Key, State: state,
				What: fmt.Sprintf("message %d of %s", m.Sequence, m.Stream)})
		}
	}
	err = a.eachStream(ctx, sent, func(stream jetstream.Stream, messages []sentCopy) error {
		info := stream.CachedInfo()
		if r.DeleteMessages && info.Config.DenyDelete {
			return errors.New("it denies deleting messages; erase without deleting them")
		}
		answered, silent, err := broker.Consumers(ctx, a.js, info.Config.Name)
		if err != nil {
			return err
		}
		for _, m := range messages {
			for _, durable := range silent {
				add(durable, m, "perhaps unread, since the consumer "+durable+" does not answer")
			}
			for _, c := range answered {
				needed, err := a.mayNeed(ctx, &info.Config, c, m)
				if err != nil {
					return err
				}
				if needed {
					add(c.Name, m, "unread")
				}
			}
		}
		return nil
	})
	return unread, err
}

func (a *Admin) mayNeed(ctx context.Context, stream *jetstream.StreamConfig, c *jetstream.ConsumerInfo, m sentCopy) (bool, error) {
	takesSubject := broker.Heard(stream, broker.Filter(&c.Config), m.Subject)
	hasWork := c.NumPending > 0 || c.NumAckPending > 0
	switch {
	case !takesSubject || c.AckFloor.Stream >= m.Sequence:
		return false, nil
	case hasWork:
		return true, nil
	case c.Cluster != nil && c.Delivered.Stream < m.Sequence:
		stored, err := a.findStored(ctx, m) // Its node's replica of the stream may lag.
		return stored != nil, err
	}
	return false, nil
}

// findStored returns nil for a message that is gone. A stream that was made anew, or lost its
// tail, has given its sequence to another.
func (a *Admin) findStored(ctx context.Context, m sentCopy) (*broker.Stored, error) {
	stored, err := broker.Next(ctx, a.js, m.Stream, m.Sequence, ">")
	if err != nil || !stored.IsSent(m.ID, m.Sequence, m.Scope, m.Key) {
		return nil, err
	}
	return stored, nil
}

// deleteMessages overwrites the messages in their streams, and returns those that are gone.
func (a *Admin) deleteMessages(ctx context.Context, sent []sentCopy) (map[string]bool, error) {
	err := a.eachStream(ctx, sent, func(stream jetstream.Stream, messages []sentCopy) error {
		for _, m := range messages {
			if err := a.deleteMessage(ctx, stream, m); err != nil {
				return fmt.Errorf("delete message %d: %w", m.Sequence, err)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	gone := make(map[string]bool, len(sent))
	for _, m := range sent {
		gone[m.ID] = true
	}
	return gone, nil
}

func (a *Admin) deleteMessage(ctx context.Context, stream jetstream.Stream, m sentCopy) error {
	stored, err := a.findStored(ctx, m)
	if stored == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, broker.APIWait)
	defer cancel()
	return stream.SecureDeleteMsg(ctx, stored.Sequence)
}
