package broker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Survey is a durable as it is before Bind, or as Bind would create it.
type Survey struct {
	// Ours is set if Semel has created it for this consumer, and Foreign if somebody else has.
	Exists, Ours, Foreign bool
	Filter                []string
	// From is the first sequence that it may yet deliver.
	From uint64
	// These are the stream's [Began] and [Seen].
	StreamBegan, StreamSeen time.Time
}

// Survey changes nothing. Its errors are those of Bind.
func (f *Feed) Survey(ctx context.Context) (Survey, error) {
	survey, err := f.survey(ctx)
	return survey, f.starting(ctx, err)
}

func (f *Feed) survey(ctx context.Context) (Survey, error) {
	ctx, cancel := context.WithTimeout(ctx, bindWait)
	defer cancel()
	stream, err := f.stream(ctx)
	if err != nil {
		return Survey{}, err
	}
	survey := Survey{Filter: f.filter(), From: 1, StreamBegan: Began(stream.CachedInfo()), StreamSeen: Seen(stream.CachedInfo())}
	durable, err := stream.Consumer(ctx, f.cfg.Durable)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound):
		return survey, nil
	case errors.Is(err, jetstream.ErrNotPullConsumer):
		err = refuseFlaw(Push)
	case err == nil:
		err = f.checkOwner(&durable.CachedInfo().Config)
	}
	if err != nil {
		return survey, fmt.Errorf("durable %s on stream %s: %w", f.cfg.Durable, f.cfg.Stream, err)
	}
	info := durable.CachedInfo()
	owner := info.Config.Metadata[OwnerKey]
	survey.Exists, survey.Ours, survey.Foreign = true, owner == f.cfg.Owner, owner == ""
	survey.Filter, survey.From = Filter(&info.Config), AckedThrough(info)+1
	return survey, nil
}

// StartAt sets the first sequence of a durable that Bind creates.
func (f *Feed) StartAt(sequence uint64) { f.start = sequence }

// AckedThrough is a sequence up to which a durable has nothing more to deliver.
func AckedThrough(durable *jetstream.ConsumerInfo) uint64 {
	if durable.Delivered.Consumer == 0 { // NATS 2.10 does not count what lies before a durable's start as acked.
		return max(durable.AckFloor.Stream, durable.Delivered.Stream)
	}
	return durable.AckFloor.Stream
}
