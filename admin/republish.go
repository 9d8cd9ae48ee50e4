package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/pg"
)

func (a *Admin) republish(ctx context.Context, r Request) (*Result, error) {
	if a.js == nil {
		return nil, invalid("republish has to ask the broker what it still has, and no broker is configured")
	}
	if r.Filter.State = cmp.Or(r.Filter.State, stateSent); r.Filter.State != stateSent {
		return nil, invalid("only sent messages can be published again")
	}
	if !a.js.Conn().IsConnected() {
		return nil, a.failed(ctx, string(Republish), errNotConnected)
	}
	streams := &streamCheck{js: a.js, maxAges: map[string]time.Duration{}}
	w := &bulk[*Message]{
		Admin: a, Request: r, view: sentView, refuse: messageRefusal, screen: streams.skipStored,
		// A relay starts on the first batch while the next is being moved.
		order: func(a, b *Message) int { return cmp.Compare(a.order, b.order) },
		describe: func(m *Message) (string, string) {
			return m.Subject, fmt.Sprintf("missing from %s at %d; sent by %q", m.Stream, m.Sequence, m.Parent)
		},
		write: func(b *pg.Batch, _ []pg.ID, messages []*Message) { queueRepublish(b, messages) },
	}
	return w.run(ctx)
}

// streamCheck asks the broker which messages it still has. A busy broker answers
// slowly, so a batch costs one round trip: all of its questions go at once.
type streamCheck struct {
	js jetstream.JetStream
	// maxAges holds the streams that were found. Zero is no limit.
	maxAges map[string]time.Duration
}

// findStreams looks for those of the batch's streams that have not been found yet.
func (c *streamCheck) findStreams(ctx context.Context, batch []*target[*Message]) error {
	asked := map[string]bool{}
	for _, t := range batch {
		name := t.record.Stream
		if _, found := c.maxAges[name]; found || asked[name] {
			continue
		}
		asked[name] = true
		switch stream, err := c.js.Stream(ctx, name); {
		case err == nil:
			c.maxAges[name] = stream.CachedInfo().Config.MaxAge
		case !errors.Is(err, jetstream.ErrStreamNotFound):
			return fmt.Errorf("ask the broker about stream %s: %w", name, err)
		}
	}
	return nil
}

// skipStored skips the messages that their streams still have, or would have
// dropped by now for their age.
func (c *streamCheck) skipStored(ctx context.Context, batch []*target[*Message]) error {
	if err := c.findStreams(ctx, batch); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, t := range batch {
		m := t.record
		switch maxAge, found := c.maxAges[m.Stream]; {
		case !found:
		case maxAge > 0 && time.Since(m.SentAt) > maxAge:
			t.Skipped = "it is older than its stream's maximum age"
		default:
			group.Go(func() error {
				// A broker that lost its tail gives the sequence to another message.
				stored, err := backoff.RetryWithData(func() (*broker.Stored, error) {
					return broker.Next(ctx, c.js, m.Stream, m.Sequence, ">")
				}, askAgain(ctx))
				if err != nil {
					return fmt.Errorf("ask the leader of %s for message %d: %w", m.Stream, m.Sequence, err)
				}
				if stored.IsSent(m.Ref, m.Sequence, m.Scope, m.Key) {
					t.Skipped = SkippedInStream
				}
				return nil
			})
		}
	}
	return group.Wait()
}

// askAgain outlasts an election or a reconnection, which are common after a restore.
// Otherwise one lost answer would stop the action, and the next would ask about
// every message again.
func askAgain(ctx context.Context) backoff.BackOff {
	return backoff.WithContext(backoff.WithMaxRetries(backoff.NewConstantBackOff(time.Second), 3), ctx)
}

// SkippedInStream is [Target.Skipped] for a message that [Republish] found in its
// stream. Unlike the other causes, it leaves nothing to be done.
const SkippedInStream = "the broker still has it"
