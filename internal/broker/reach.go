package broker

import (
	"context"
	"time"
)

// Reach is what a durable reads, and how far it has got.
type Reach struct {
	StreamSubjects, Filter []string
	// Lag is no less than the age of the oldest message that it has not acked, or 0 if there is
	// none. Both ends are by the broker's clock.
	Lag time.Duration
}

// Reach asks the broker.
func (f *Feed) Reach(ctx context.Context) (p Reach, err error) {
	oldest, err := f.OldestUnacked(ctx)
	if err != nil {
		return p, err
	}
	stream, err := f.cfg.JetStream.Stream(ctx, f.cfg.Stream)
	if err != nil {
		return p, err
	}
	durable, err := stream.Consumer(ctx, f.cfg.Durable)
	if err != nil {
		return p, err
	}
	info := durable.CachedInfo()
	p.StreamSubjects, p.Filter = stream.CachedInfo().Config.Subjects, Filter(&info.Config)
	if !oldest.IsZero() {
		p.Lag = info.TimeStamp.Sub(oldest).Abs() + time.Millisecond
	}
	return p, nil
}
