package relay

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/store"
)

const (
	// A stream grows while it is searched. What arrives after the last, short pass
	// is within the broker's duplicate window of the publish that follows.
	mostPasses = 8
	shortPass  = 20 * time.Millisecond
	// clockSlack allows for the clocks of two streams' servers.
	clockSlack = time.Minute
)

// search reads one stream from the earliest position of the messages. It marks those
// that it finds as sent, and those whose absence it cannot prove as unproven.
func search(ctx context.Context, js jetstream.JetStream, name string, messages []*outgoing) error {
	stream, err := js.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		for _, m := range messages {
			m.unproven = true
		}
		return nil
	}
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	from, err := searchStart(ctx, js, info, earliest(name, messages))
	if err != nil {
		return err
	}
	s := &searcher{stream: name, next: from, wanted: make(map[string]*outgoing, len(messages))}
	for _, m := range messages {
		s.wanted[m.row.ID.String()] = m
	}
	created := info.Created
	for range mostPasses {
		start := time.Now()
		if err := scan(ctx, js, info, s.next, s.visit); err != nil || len(s.wanted) == 0 {
			return err
		}
		s.skipTo(info.State.LastSeq + 1)
		info, err = stream.Info(ctx)
		if err != nil {
			return err
		}
		if info.State.LastSeq < s.next || time.Since(start) < shortPass {
			break
		}
	}
	proved := map[store.StreamPosition]bool{}
	for _, m := range s.wanted {
		position := m.row.SearchFrom
		_, asked := proved[position]
		if !asked && created.Equal(info.Created) && s.sawAllAfter(position, info) {
			lost, err := lostTail(ctx, js, position)
			if err != nil {
				return err
			}
			proved[position] = !lost
		}
		m.unproven = m.unproven || !proved[position]
	}
	return nil
}

// searcher notes the gaps among the messages that it is shown. The broker could list
// them, but that reply grows with the stream, and can be too large for a leaf link.
type searcher struct {
	stream string
	wanted map[string]*outgoing
	// next is the sequence expected next, and lastGap the highest that was missing.
	next, lastGap uint64
}

func (s *searcher) visit(id string, sequence uint64) (more bool) {
	s.skipTo(sequence)
	s.next = sequence + 1
	if m := s.wanted[id]; m != nil {
		m.sent = &store.Sent{Row: m.row, Stream: s.stream, Sequence: sequence}
		delete(s.wanted, id)
	}
	return len(s.wanted) > 0
}

func (s *searcher) skipTo(sequence uint64) {
	if sequence > s.next {
		s.next, s.lastGap = sequence, sequence-1
	}
}

// sawAllAfter reports whether the search has read all that the stream stored after
// a position. The info must have been read after the search.
func (s *searcher) sawAllAfter(position store.StreamPosition, info *jetstream.StreamInfo) bool {
	sameStream := info.Config.Name == position.Stream && info.Created.UnixNano() == position.Created
	spansIt := info.State.FirstSeq <= position.Sequence+1 && info.State.LastSeq >= position.Sequence
	return sameStream && spansIt && s.lastGap <= position.Sequence
}

// earliest is a position in a stream before all copies of the messages. Of a position
// in another stream, only the time says anything.
func earliest(stream string, messages []*outgoing) store.StreamPosition {
	lowest := store.StreamPosition{Sequence: math.MaxUint64, Time: math.MaxInt64}
	for _, m := range messages {
		position := m.row.SearchFrom
		if position.Stream != stream {
			position.Sequence, position.Time = math.MaxUint64, position.Time-clockSlack.Nanoseconds()
		}
		lowest.Sequence, lowest.Time = min(lowest.Sequence, position.Sequence), min(lowest.Time, position.Time)
	}
	return lowest
}

// lostTail reports whether a position's sequence now belongs to a later message.
// Such a stream looks intact once it has grown past the position again.
func lostTail(ctx context.Context, js jetstream.JetStream, position store.StreamPosition) (bool, error) {
	if position.Sequence == 0 {
		return false, nil
	}
	at, err := broker.Next(ctx, js, position.Stream, position.Sequence, ">")
	return at != nil && at.Sequence == position.Sequence && at.Time.UnixNano() > position.Time, err
}

// searchStart is the sequence after a position, or an earlier one if messages
// newer than the position are stored there. That is so when the stream was made
// anew, or lost its tail and used the sequences again.
func searchStart(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, position store.StreamPosition) (uint64, error) {
	low, high := max(info.State.FirstSeq, 1), min(position.Sequence, info.State.LastSeq)+1
	for guess := high - 1; low < high; guess = low + (high-low)/2 { // Most often the first guess settles it.
		next, err := broker.Next(ctx, js, info.Config.Name, guess, ">")
		if err != nil {
			return 0, err
		}
		if next != nil && next.Time.UnixNano() <= position.Time {
			low = guess + 1
		} else {
			high = guess
		}
	}
	return high, nil
}
