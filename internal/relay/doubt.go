package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

// resolveDoubts looks for the batch's messages that may be stored already. One
// that is found is sent. One that is not is published, and counted as unverified
// unless its absence is proved. If the search fails, it is not published.
func (r *Relay) resolveDoubts(ctx context.Context, b *batch) {
	var rows []*store.Outgoing
	byStream := map[string][]*outgoing{}
	for _, chain := range b.chains {
		for _, m := range chain {
			if rows = append(rows, m.row); !m.inDoubt {
				continue
			}
			byStream[m.row.Floor.Stream] = append(byStream[m.row.Floor.Stream], m)
			if m.stream != "" && m.stream != m.row.Floor.Stream { // Its subject has moved to another stream.
				byStream[m.stream] = append(byStream[m.stream], m)
			}
		}
	}
	if len(byStream) == 0 {
		return
	}
	searching, stop := context.WithCancel(ctx)
	until := make(chan time.Time)
	go func() { until <- r.keepClaim(searching, stop, rows, b.chains[0][0].until) }()
	for stream, messages := range byStream {
		if err := search(searching, b.js, stream, messages); err != nil {
			failure := noAnswer(b.js, fmt.Errorf("search stream %s for an earlier copy: %w", stream, err))
			if searching.Err() != nil { // Another relay has settled or taken part of the batch.
				failure = &problem{err: errLapsed}
			}
			for _, m := range messages {
				m.problem = failure
			}
		}
	}
	stop()
	b.extend(<-until)
}

// keepClaim renews a claim until ctx ends, and returns how long it is usable.
func (r *Relay) keepClaim(ctx context.Context, lost func(), rows []*store.Outgoing, until time.Time) time.Time {
	for pace.Sleep(ctx, r.Lease/4) {
		next := r.usableUntil()
		bounded, cancel := r.bounded(context.WithoutCancel(ctx))
		held, err := r.Store.RenewOutgoing(bounded, rows, r.Lease)
		cancel()
		if err == nil && !held {
			lost()
			return time.Time{}
		}
		if err == nil {
			until = next
		}
	}
	return until
}

// search reads one stream from the lowest floor of the messages.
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
	wanted := make(map[string]*outgoing, len(messages))
	lowest := messages[0].row.Floor
	for _, m := range messages {
		wanted[m.row.ID.String()] = m
		lowest.Sequence, lowest.Time = min(lowest.Sequence, m.row.Floor.Sequence), min(lowest.Time, m.row.Floor.Time)
	}
	from, err := searchStart(ctx, js, info, lowest)
	if err != nil {
		return err
	}
	found := func(id string, sequence uint64) (more bool) {
		if m := wanted[id]; m != nil {
			m.sent = &store.Sent{Row: m.row, Stream: name, Sequence: sequence}
			delete(wanted, id)
		}
		return len(wanted) > 0
	}

	// The stream grows meanwhile. What arrives after the last, short pass is
	// within the broker's duplicate window of the publish that follows.
	created := info.Created
	for pass := 0; pass < 8 && len(wanted) > 0; pass++ {
		start := time.Now()
		if err := scan(ctx, js, info, from, found); err != nil {
			return err
		}
		from = max(from, info.State.LastSeq+1)
		if info, err = stream.Info(ctx); err != nil {
			return err
		}
		if info.State.LastSeq < from || time.Since(start) < 20*time.Millisecond {
			break
		}
	}
	if s := info.State; len(wanted) > 0 && s.Msgs > 0 && s.Msgs != s.LastSeq-s.FirstSeq+1 {
		if info, err = stream.Info(ctx, jetstream.WithDeletedDetails(true)); err != nil {
			return err
		}
	}
	proved := map[store.Floor]bool{}
	for _, m := range wanted {
		floor := m.row.Floor
		if _, asked := proved[floor]; !asked && created.Equal(info.Created) && intactAbove(info, floor) {
			lost, err := lostTail(ctx, js, floor)
			if err != nil {
				return err
			}
			proved[floor] = !lost
		}
		m.unproven = m.unproven || !proved[floor]
	}
	return nil
}

// lostTail reports whether the floor's sequence now belongs to a later message.
// Such a stream looks intact once it has grown past the floor again.
func lostTail(ctx context.Context, js jetstream.JetStream, floor store.Floor) (bool, error) {
	if floor.Sequence == 0 {
		return false, nil
	}
	at, err := broker.Next(ctx, js, floor.Stream, floor.Sequence, ">")
	return at != nil && at.Sequence == floor.Sequence && at.Time.UnixNano() > floor.Time, err
}

// intactAbove reports whether a stream still holds all that it stored after the
// floor. The info must have been read after the search.
func intactAbove(info *jetstream.StreamInfo, floor store.Floor) bool {
	s := info.State
	return info.Config.Name == floor.Stream && info.Created.UnixNano() == floor.Created &&
		s.LastSeq >= floor.Sequence && s.FirstSeq <= floor.Sequence+1 &&
		!slices.ContainsFunc(s.Deleted, func(sequence uint64) bool { return sequence > floor.Sequence })
}

// searchStart is the sequence after the floor, or an earlier one if messages
// newer than the floor are stored there. That is so when the stream was made
// anew, or lost its tail and used the sequences again.
func searchStart(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, floor store.Floor) (uint64, error) {
	low, high := max(info.State.FirstSeq, 1), min(floor.Sequence, info.State.LastSeq)+1
	for probe := high - 1; low < high; probe = low + (high-low)/2 { // Most often the first probe settles it.
		next, err := broker.Next(ctx, js, info.Config.Name, probe, ">")
		if err != nil {
			return 0, err
		}
		if next != nil && next.Time.UnixNano() <= floor.Time {
			low = probe + 1
		} else {
			high = probe
		}
	}
	return high, nil
}
