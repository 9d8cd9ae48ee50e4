package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/store"
)

// brokerQuestions is how many are asked at once.
const brokerQuestions = 16

func (a *Admin) republish(ctx context.Context, r Request) (*Result, error) {
	if a.js == nil {
		return nil, invalid("republish has to ask the broker what it still has, and no broker is configured")
	}
	if r.Filter.State = cmp.Or(r.Filter.State, stateSent); r.Filter.State != stateSent {
		return nil, invalid("only sent messages can be published again")
	}
	w := &bulk[*store.MessageRecord]{
		Admin: a, Request: r, view: store.SentMessages, refuse: messageRefusal, screen: a.skipStored,
		// A relay starts on the first batch while the next is being moved.
		order: func(a, b *store.MessageRecord) int { return cmp.Compare(a.Order, b.Order) },
		describe: func(m *store.MessageRecord) (string, string) {
			return m.Subject, fmt.Sprintf("missing from %s at %d; sent by %q", m.Stream, m.Sequence, m.Parent)
		},
		write: func(b *store.Batch, _ []store.ID, messages []*store.MessageRecord) { b.Republish(messages) },
	}
	return w.run(ctx)
}

// skipStored skips the messages that their streams still have, or would have
// dropped by now for their age.
func (a *Admin) skipStored(ctx context.Context, batch []*target[*store.MessageRecord]) error {
	streams := map[string]*jetstream.StreamInfo{}
	for _, t := range batch {
		name := t.record.Stream
		if _, asked := streams[name]; asked {
			continue
		}
		stream, err := a.js.Stream(ctx, name)
		switch {
		case errors.Is(err, jetstream.ErrStreamNotFound):
			streams[name] = nil
		case err != nil:
			return fmt.Errorf("ask the broker about stream %s: %w", name, err)
		default:
			streams[name] = stream.CachedInfo()
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(brokerQuestions)
	for _, t := range batch {
		m := t.record
		switch info := streams[m.Stream]; {
		case info == nil:
		case info.Config.MaxAge > 0 && time.Since(m.SentAt) > info.Config.MaxAge:
			t.Skipped = "it is older than its stream's maximum age"
		default:
			group.Go(func() error {
				// A broker that lost its tail gives the sequence to another message.
				stored, err := broker.Next(ctx, a.js, m.Stream, m.Sequence, ">")
				if err != nil {
					return fmt.Errorf("ask the leader of %s for message %d: %w", m.Stream, m.Sequence, err)
				}
				if stored != nil && stored.ID == m.ID.String() {
					t.Skipped = SkippedInStream
				}
				return nil
			})
		}
	}
	return group.Wait()
}

// SkippedInStream is [Target.Skipped] for a message that [Republish] found in its
// stream. Unlike the other causes, it leaves nothing to be done.
const SkippedInStream = "the broker still has it"
