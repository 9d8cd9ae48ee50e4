package relay

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
)

const (
	// bulkScan is the number of messages from which a consumer is worth making.
	// It reads some fifty times faster than the leader answers single requests.
	bulkScan  = 200
	scanFetch = 5000
)

// scan shows visit each message from a sequence to the last one in info, until
// it returns false. No subject is left out, since a stream may rewrite them.
func scan(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, from uint64, visit func(id string, sequence uint64) bool) error {
	last := info.State.LastSeq
	// On other streams a consumer is refused, or changes what is kept.
	bulk := info.Config.Retention == jetstream.LimitsPolicy
	// A consumer may fail only for a moment, as in an election. It is tried again, but so
	// rarely that one which is never allowed takes at most half of the time.
	var bulkAt time.Time
	for from <= last {
		if bulk && last >= from+bulkScan && time.Now().After(bulkAt) {
			from = scanByConsumer(ctx, js, info.Config.Name, from, last, visit)
			bulkAt = time.Now().Add(broker.APIWait)
			continue
		}
		next, err := broker.Next(ctx, js, info.Config.Name, from, ">")
		if err != nil || next == nil || !visit(next.ID, next.Sequence) {
			return err
		}
		from = next.Sequence + 1
	}
	return nil
}

// scanByConsumer reads as far as it can without a gap, and returns the sequence
// from which the leader must go on. It may be served by a replica that lags.
func scanByConsumer(ctx context.Context, js jetstream.JetStream, stream string, from, last uint64, visit func(string, uint64) bool) uint64 {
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
		batch, err := consumer.Fetch(int(min(pending, scanFetch)), jetstream.FetchMaxWait(broker.APIWait))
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
			if !visit(msg.Headers().Get(jetstream.MsgIDHeader), meta.Sequence.Stream) {
				return last + 1
			}
		}
		if delivered == before {
			break
		}
	}
	return from
}
