package relay

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/broker"
)

const (
	// bulkScan is the number of messages from which a consumer is worth making.
	// It reads some fifty times faster than the leader answers single requests.
	bulkScan      = 200
	scanFetch     = 5000
	leastBulkRest = 250 * time.Millisecond
	// Single requests go side by side, as many as keep the largest answers within singlyBytes.
	mostSingly  = 32
	singlyBytes = 16 << 20
)

// visitor is shown a message, and reports whether it wants more.
type visitor func(header nats.Header, sequence uint64) bool

// scan shows visit each message from one sequence to the last. No subject is left
// out, since a stream may rewrite them.
func scan(ctx context.Context, js jetstream.JetStream, stream *jetstream.StreamConfig, from, last uint64, visit visitor) error {
	// On other streams a consumer is refused, or changes what is kept.
	bulk := stream.Retention == jetstream.LimitsPolicy
	// In a cluster a new consumer now and then fails at once. Another is tried, but so
	// rarely that consumers which are never allowed take at most half of the time.
	var bulkAt time.Time
	widest := sideBySide(js)
	for width := 1; from <= last; {
		if bulk && last >= from+bulkScan && time.Now().After(bulkAt) {
			began := time.Now()
			from = scanByConsumer(ctx, js, stream.Name, from, last, visit)
			bulkAt = time.Now().Add(max(time.Since(began), leastBulkRest))
			continue
		}
		messages, err := nextFew(ctx, js, stream.Name, from, min(uint64(width), last-from+1))
		if err != nil || len(messages) == 0 {
			return err
		}
		for _, m := range messages {
			if m.Sequence > last || !visit(m.Message.Header, m.Sequence) {
				return nil
			}
			from = m.Sequence + 1
		}
		width = min(2*len(messages), widest) // Among many gaps, most answers would be the same.
	}
	return nil
}

func sideBySide(js jetstream.JetStream) int {
	return max(min(singlyBytes/MaxPayload(js.Conn().MaxPayload()), mostSingly), 1)
}

// nextFew asks the leader about count sequences at once. It returns the first messages
// at or after from, with none left out between them.
func nextFew(ctx context.Context, js jetstream.JetStream, stream string, from, count uint64) (messages []*broker.Stored, err error) {
	answers := make([]*broker.Stored, count)
	asking, ctx := errgroup.WithContext(ctx)
	for i := range count {
		asking.Go(func() (err error) {
			answers[i], err = broker.Next(ctx, js, stream, from+i, ">")
			return err
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	for i := uint64(0); i < count && answers[i] != nil; i = answers[i].Sequence + 1 - from {
		messages = append(messages, answers[i])
	}
	return messages, nil
}

// scanByConsumer reads as far as it can without a gap, and returns the sequence
// from which the leader must go on. It may be served by a replica that lags.
func scanByConsumer(ctx context.Context, js jetstream.JetStream, stream string, from, last uint64, visit visitor) uint64 {
	consumer, err := js.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Description: "Semel looks for messages in doubt", DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: from,
		AckPolicy: jetstream.AckNonePolicy, HeadersOnly: true, MemoryStorage: true, Replicas: 1, InactiveThreshold: time.Minute,
	})
	if err != nil {
		return from
	}
	defer func() { _ = js.DeleteConsumer(ctx, stream, consumer.CachedInfo().Name) }() // It expires otherwise.
	for delivered, pending := uint64(0), consumer.CachedInfo().NumPending; pending > 0 && from <= last && ctx.Err() == nil; {
		before := delivered
		// FetchNoWait gives a busy server one second, and the rest would be read singly.
		batch, err := consumer.Fetch(int(min(pending, last-from+1, scanFetch)), jetstream.FetchMaxWait(broker.APIWait))
		if err != nil {
			break
		}
		for msg := range batch.Messages() {
			meta, err := msg.Metadata()
			delivered++
			if err != nil || meta.Sequence.Consumer != delivered {
				return from
			}
			from, pending = meta.Sequence.Stream+1, meta.NumPending
			if meta.Sequence.Stream > last || !visit(msg.Headers(), meta.Sequence.Stream) {
				return last + 1
			}
		}
		if delivered == before {
			break
		}
	}
	return from
}
