package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message/subject"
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
	awaitedBy := func(in schema.ConsumerRecord, m sentCopy) bool {
		return in.Stream == m.Stream && !slices.Contains(m.ArrivedAt, in.Name)
	}
	if !r.DeleteMessages {
		sent = slices.DeleteFunc(slices.Clone(sent), func(m sentCopy) bool {
			return !slices.ContainsFunc(inboxes, func(in schema.ConsumerRecord) bool { return awaitedBy(in, m) })
		})
	}
	matters := func(c *jetstream.ConsumerInfo, m sentCopy) bool {
		return r.DeleteMessages || slices.ContainsFunc(inboxes, func(in schema.ConsumerRecord) bool { return in.Durable == c.Name && awaitedBy(in, m) })
	}
	unread := []Target{}
	err = a.eachStream(ctx, sent, func(stream jetstream.Stream, messages []sentCopy) error {
		if r.DeleteMessages && stream.CachedInfo().Config.DenyDelete {
			return errors.New("it denies deleting messages; erase without deleting them")
		}
		listing, cancel := a.bounded(ctx, 1)
		defer cancel()
		consumers := stream.ListConsumers(listing)
		for c := range consumers.Info() {
			for _, m := range messages {
				if matters(c, m) && mayNeed(c, m) && len(unread) < maxUnfinished {
					unread = append(unread, Target{Ref: m.ID, Consumer: c.Name, Scope: r.Scope, Key: m.Key, State: "unread",
						What: fmt.Sprintf("message %d of %s", m.Sequence, m.Stream)})
				}
			}
		}
		return consumers.Err()
	})
	return unread, err
}

func mayNeed(c *jetstream.ConsumerInfo, m sentCopy) bool {
	filters := c.Config.FilterSubjects
	if c.Config.FilterSubject != "" {
		filters = []string{c.Config.FilterSubject}
	}
	takesSubject := len(filters) == 0 || subject.AnyCovers(filters, m.Subject)
	hasWork := c.NumPending > 0 || c.NumAckPending > 0
	return takesSubject && hasWork && c.AckFloor.Stream < m.Sequence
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
	// A stream that was made anew, or lost its tail, has given the sequence to another message.
	stored, err := broker.Next(ctx, a.js, m.Stream, m.Sequence, ">")
	if err != nil || stored == nil || stored.ID != m.ID {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, broker.APIWait)
	defer cancel()
	return stream.SecureDeleteMsg(ctx, stored.Sequence)
}
