package relay

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

const (
	// mostRemembered is the messages of one stream whose ids are kept, in about 20 MB.
	mostRemembered = 500_000
	rememberFor    = time.Minute
)

// stretch is the sequences from one up to, but not including, next. All have been
// read. The broker could list the gaps among them, but that reply grows with the
// stream, and can be too large for a leaf link.
type stretch struct {
	from, next uint64
	// lastGap is the highest sequence that was missing.
	lastGap uint64
}

func (s *stretch) skipTo(sequence uint64) {
	if sequence > s.next {
		s.next, s.lastGap = sequence, sequence-1
	}
}

// reading is what a relay has read of one stream. After an outage, messages in doubt
// fall due a few at a time. If each batch read the stream anew, the searches would
// fill every slot, and so put more messages in doubt than they settle.
type reading struct {
	stretch
	// ids has the sequences of the messages. It is nil if nobody will ask again.
	ids map[pg.ID]uint64
	// tip is the stream's last message as of the latest pass. While the stream has
	// that very message, it has not gone back in time.
	tip message.StreamPosition
	// stale is set if it may have.
	stale bool

	// turn is full while a search has the reading.
	turn chan struct{}
}

// follow moves the tip to where the stream stands in info.
func (r *reading) follow(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo) error {
	old, tip := r.tip, positionOf(info)
	switch {
	case r.stale || old == tip:
	case r.ids == nil || old.Created != tip.Created || old.Sequence > tip.Sequence:
		r.stale = true
	default:
		at, err := broker.Next(ctx, js, old.Stream, max(old.Sequence, 1), ">")
		if err != nil {
			return err
		}
		r.stale = at == nil || at.Sequence != old.Sequence || at.Time.UnixNano() != old.Time
	}
	r.tip = tip
	return nil
}

// prepare forgets all that has been read, unless it helps a search that starts at a sequence.
func (r *reading) prepare(from uint64) {
	tooFarBehind := from > r.next+(r.next-r.from)
	tooLong := r.tip.Sequence > r.from+mostRemembered
	if r.stale || tooFarBehind || tooLong {
		r.stretch, r.stale = stretch{from: from, next: from}, false
		clear(r.ids)
	}
}

// readings has one reading for each stream that was searched lately.
type readings struct {
	mu       sync.Mutex
	byStream map[string]*reading
}

// borrow waits for a stream's reading. A search of more messages than are remembered
// gets one to itself, so that short ones need not wait for it.
func (rs *readings) borrow(ctx context.Context, info *jetstream.StreamInfo, from uint64) (r *reading, giveBack func(), err error) {
	if info.State.LastSeq > from+mostRemembered {
		return new(reading), func() {}, nil
	}
	r = rs.of(info.Config.Name)
	select {
	case r.turn <- struct{}{}:
		return r, func() { <-r.turn }, nil
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
}

func (rs *readings) of(stream string) *reading {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byStream[stream] == nil {
		rs.byStream[stream] = &reading{ids: map[pg.ID]uint64{}, turn: make(chan struct{}, 1)}
		time.AfterFunc(rememberFor, func() {
			rs.mu.Lock()
			defer rs.mu.Unlock()
			delete(rs.byStream, stream)
		})
	}
	return rs.byStream[stream]
}
