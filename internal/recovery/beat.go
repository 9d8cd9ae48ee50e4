package recovery

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
)

// Reading is what Compare found.
type Reading struct {
	Timeline
	// Mirrored is false if NATS has no beat of the consumer, so that a loss would not show.
	Mirrored bool
	// Behind is set if Postgres has lost commits, and that has not been recorded yet.
	Behind bool
}

// Compare reads the mirror and then Postgres, and changes nothing. The other order
// would take a beat that came between the two for a loss.
func (s Site) Compare(ctx context.Context) (Reading, error) {
	m, err := s.readMirror(ctx)
	if err != nil {
		return Reading{}, err
	}
	timeline, err := LoadTimeline(ctx, s.DB, s.Name)
	reading := Reading{Timeline: timeline, Mirrored: m.Beat > 0}
	if err != nil || timeline.Beat >= m.Beat {
		return reading, err
	}
	stream, _, err := s.tasks(ctx)
	reading.Behind = err == nil && m.isFor(stream)
	return reading, err
}

// isFor is false once the stream of tasks has been made anew, as when both servers are started afresh.
// A stream that has dropped all that it had then may be either, and a missed loss costs more than a false alarm.
func (m mirror) isFor(stream *jetstream.StreamInfo) bool {
	hasMovedOn := m.StreamLast > 0 && stream.State.FirstSeq > m.StreamLast
	return m.StreamCreated.Equal(stream.Created) || !broker.Began(stream).After(m.storedAt) || hasMovedOn
}

// Beat commits a beat and mirrors it. Nothing is committed unless the mirror was
// read, so the beat cannot catch up with it unnoticed. The ack floor is read before
// the mirror, so that it vouches for no commit which is later than that.
func (s Site) Beat(ctx context.Context) (Timeline, error) {
	asked := time.Now()
	stream, durable, err := s.tasks(ctx)
	if err != nil {
		return Timeline{}, err
	}
	m, err := s.readMirror(ctx)
	if err != nil {
		return Timeline{}, err
	}
	beat := Beat{
		Consumer: s.Name, Mirrored: m.Beat, MirrorCounts: m.isFor(stream), AckedThrough: broker.AckedThrough(durable),
		StreamBegan: broker.Began(stream), StreamSeen: broker.Seen(stream), BrokerTime: cmp.Or(durable.TimeStamp, asked),
	}
	timeline, err := commitBeat(ctx, s.DB, beat)
	if err == nil && timeline.Beat < m.Beat {
		timeline, err = s.recordLoss(ctx, beat, asked)
	}
	if err != nil {
		return Timeline{}, err
	}
	m.Beat, m.StreamCreated, m.StreamLast = timeline.Beat, stream.Created, stream.State.LastSeq
	return timeline, s.writeMirror(ctx, m, stream.Config.Replicas)
}

// recordLoss dates the loss from after a look at the outbox. So each message that came
// back with Postgres was either stored before the loss, or has its root noted.
func (s Site) recordLoss(ctx context.Context, beat Beat, asked time.Time) (Timeline, error) {
	if err := noteUnsentRoots(ctx, s.DB, beat.BrokerTime); err != nil {
		return Timeline{}, err
	}
	beat.UnsentNoted, beat.BrokerTime = true, beat.BrokerTime.Add(time.Since(asked))
	return commitBeat(ctx, s.DB, beat)
}

func (s Site) tasks(ctx context.Context) (*jetstream.StreamInfo, *jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, brokerWait)
	defer cancel()
	stream, err := s.JetStream.Stream(ctx, s.Stream)
	var durable jetstream.Consumer
	if err == nil {
		durable, err = stream.Consumer(ctx, s.Durable)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%w: ask about durable %s on stream %s: %w", ErrMirror, s.Durable, s.Stream, err)
	}
	return stream.CachedInfo(), durable.CachedInfo(), nil
}
