package relay

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

const (
	// A stream grows while it is searched, so it is read in passes, for as long as they
	// get much shorter. What arrives after the last is within the broker's duplicate
	// window of the publish that follows.
	shortPass = 20 * time.Millisecond
	// clockSlack allows for the clocks of two streams' servers.
	clockSlack = time.Minute
)

// search reads one stream from the earliest position of the messages. It marks those
// that it finds as sent, and those whose absence it cannot prove as unproven.
func (r *Relay) search(ctx context.Context, js jetstream.JetStream, name string, messages []*outgoing) error {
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
	if err := r.awaitAccepted(ctx, js, stream, messages); err != nil {
		return err
	}
	info := stream.CachedInfo()
	from, err := searchStart(ctx, js, info, earliest(name, messages))
	if err != nil {
		return err
	}
	s := &searcher{js: js, stream: stream, wanted: make(map[pg.ID]*outgoing, len(messages))}
	for _, m := range messages {
		s.wanted[m.row.ID] = m
	}
	created := info.Created
	read, giveBack, err := r.readings.borrow(ctx, info, from)
	if err != nil {
		return err
	}
	err = s.readToEnd(ctx, read, from)
	lastGap := read.lastGap
	giveBack()
	if err != nil {
		return err
	}
	proved := map[message.StreamPosition]bool{}
	for _, m := range s.wanted {
		position := m.row.SearchFrom
		_, asked := proved[position]
		if !asked && created.Equal(s.info.Created) && lastGap <= position.Sequence && spans(s.info, position) {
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

// searcher looks for messages in one stream.
type searcher struct {
	js     jetstream.JetStream
	stream jetstream.Stream
	// info is newer than all that has been read, unless every message is found.
	info   *jetstream.StreamInfo
	wanted map[pg.ID]*outgoing
}

// readToEnd makes a reading reach from a sequence to the stream's end, or stops
// once nothing is wanted.
func (s *searcher) readToEnd(ctx context.Context, read *reading, from uint64) error {
	if err := s.refresh(ctx, read); err != nil {
		return err
	}
	from = min(from, s.info.State.LastSeq+1) // The stream may have lost its end while the search waited its turn.
	read.prepare(from)
	for id := range s.wanted {
		if sequence, seen := read.ids[id]; seen {
			s.found(id, sequence)
		}
	}
	if from < read.from {
		earlier := stretch{from: from, next: from}
		if err := s.extend(ctx, &earlier, read.from-1, read.ids); err != nil || len(s.wanted) == 0 {
			return err
		}
		read.from, read.lastGap = from, max(read.lastGap, earlier.lastGap)
	}
	for before := time.Duration(math.MaxInt64); ; {
		start := time.Now()
		if err := s.extend(ctx, &read.stretch, s.info.State.LastSeq, read.ids); err != nil || len(s.wanted) == 0 {
			return err
		}
		if err := s.refresh(ctx, read); err != nil {
			return err
		}
		took := time.Since(start)
		if s.info.State.LastSeq < read.next || took < shortPass || took > before/4*3 {
			return nil
		}
		before = took
	}
}

func (s *searcher) refresh(ctx context.Context, read *reading) (err error) {
	if s.info, err = s.stream.Info(ctx); err != nil {
		return err
	}
	if err := checkQuorum(s.info); err != nil {
		return err
	}
	return read.follow(ctx, s.js, s.info)
}

// extend reads on to the last sequence, or until nothing is wanted. ids may be nil.
func (s *searcher) extend(ctx context.Context, part *stretch, last uint64, ids map[pg.ID]uint64) error {
	if len(s.wanted) == 0 {
		return nil
	}
	err := scan(ctx, s.js, &s.info.Config, part.next, last, func(header nats.Header, sequence uint64) bool {
		part.skipTo(sequence)
		part.next = sequence + 1
		if id, err := uuid.Parse(header.Get(jetstream.MsgIDHeader)); err == nil { // Any other message is not from an outbox.
			s.found(pg.ID(id), sequence)
			if ids != nil {
				ids[pg.ID(id)] = sequence
			}
		}
		return len(s.wanted) > 0
	})
	if err == nil && len(s.wanted) > 0 {
		part.skipTo(last + 1)
	}
	return err
}

func (s *searcher) found(id pg.ID, sequence uint64) {
	if m := s.wanted[id]; m != nil {
		m.sent = &Sent{Row: m.row, Stream: s.info.Config.Name, Sequence: sequence}
		delete(s.wanted, id)
	}
}

// spans reports whether a stream is that of a position, and still reaches over it.
func spans(info *jetstream.StreamInfo, position message.StreamPosition) bool {
	hasOlder := info.State.Msgs > 0 && info.State.FirstTime.UnixNano() <= position.Time // See broker.Began.
	sameStream := info.Config.Name == position.Stream && (info.Created.UnixNano() == position.Created || hasOlder)
	return sameStream && info.State.FirstSeq <= position.Sequence+1 && info.State.LastSeq >= position.Sequence
}

// earliest is a position in a stream before all copies of the messages. Of a position
// in another stream, only the time says anything.
func earliest(stream string, messages []*outgoing) message.StreamPosition {
	lowest := message.StreamPosition{Sequence: math.MaxUint64, Time: math.MaxInt64}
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
func lostTail(ctx context.Context, js jetstream.JetStream, position message.StreamPosition) (bool, error) {
	if position.Sequence == 0 {
		return false, nil
	}
	at, err := broker.Next(ctx, js, position.Stream, position.Sequence, ">")
	return at != nil && at.Sequence == position.Sequence && at.Time.UnixNano() > position.Time, err
}

// searchStart is the sequence after a position, or an earlier one if messages
// newer than the position are stored there. That is so when the stream was made
// anew, or lost its tail and used the sequences again.
func searchStart(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, position message.StreamPosition) (uint64, error) {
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
