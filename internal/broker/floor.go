package broker

import (
	"context"
	"time"
)

// Progress is how far a durable has come, in sequences of its stream.
type Progress struct {
	// Acked is the durable's ack floor: every message up to it has been acked.
	Acked     uint64
	Delivered uint64
	created   time.Time
}

// Progress asks the durable's leader.
func (f *Feed) Progress(ctx context.Context) (Progress, error) {
	ctx, cancel := context.WithTimeout(ctx, APIWait)
	defer cancel()
	c, err := f.cfg.JetStream.Consumer(ctx, f.cfg.Stream, f.cfg.Durable)
	if err != nil {
		return Progress{}, err
	}
	info := c.CachedInfo()
	return Progress{Acked: info.AckFloor.Stream, Delivered: info.Delivered.Stream, created: info.Created}, nil
}

// Follows reports whether p is the same durable as earlier, and has not gone back.
func (p Progress) Follows(earlier Progress) bool {
	return p.created.Equal(earlier.created) && p.Acked >= earlier.Acked
}

// Lost reports whether the stream has been made anew, or has lost its tail, since it
// stored a message at this sequence and time. A message that was merely deleted is
// not lost: its sequence is not used again.
func (f *Feed) Lost(ctx context.Context, sequence uint64, storedAt time.Time) (bool, error) {
	js, stream := f.cfg.JetStream, f.cfg.Stream
	next, err := Next(ctx, js, stream, sequence, ">")
	if err != nil {
		return false, err
	}
	if next != nil {
		return next.Sequence == sequence && !next.Time.Truncate(time.Microsecond).Equal(storedAt), nil
	}
	ctx, cancel := context.WithTimeout(ctx, APIWait)
	defer cancel()
	s, err := js.Stream(ctx, stream)
	if err != nil {
		return false, err
	}
	return s.CachedInfo().State.LastSeq < sequence, nil
}
