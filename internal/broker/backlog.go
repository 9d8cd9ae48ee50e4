package broker

import (
	"cmp"
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// OldestUnacked is when the oldest message that the durable has not acked was
// stored, or zero if there is none.
func (f *Feed) OldestUnacked(ctx context.Context) (time.Time, error) {
	return oldestUnacked(ctx, f.cfg.JetStream, f.cfg.Stream, f.cfg.Durable)
}

// oldestUnacked asks the stream, because a durable's own counts can be zero while it has
// work: the broker counts a message some time after storing it, and counts none
// for a durable that is being created or has no leader.
func oldestUnacked(ctx context.Context, js jetstream.JetStream, stream, durable string) (oldest time.Time, err error) {
	c, err := js.Consumer(ctx, stream, durable)
	if err != nil {
		return oldest, err
	}
	info := c.CachedInfo()
	next, err := NewWalk(js, stream, Filter(&info.Config), AckedThrough(info)+1).Next(ctx)
	if next != nil {
		oldest = next.StoredAt
	}
	return oldest, err
}

// Drained reports whether the durable has acked every message. It is false with an error.
func Drained(ctx context.Context, js jetstream.JetStream, stream, durable string) (bool, error) {
	oldest, err := oldestUnacked(ctx, js, stream, durable)
	return err == nil && oldest.IsZero(), err
}

// Filter lists the subjects that a durable takes.
func Filter(c *jetstream.ConsumerConfig) []string {
	if len(c.FilterSubjects) > 0 {
		return c.FilterSubjects
	}
	return []string{cmp.Or(c.FilterSubject, ">")}
}
