package relay

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// resolveDoubts looks for the batch's messages that may be stored already. One
// that is found is sent. One that is not is published, and counted as unverified
// unless its absence is proved. If the search fails, it is not published.
func (r *Relay) resolveDoubts(ctx context.Context, b *batch) {
	byStream := map[string][]*outgoing{}
	for m := range b.messages() {
		if !m.inDoubt {
			continue
		}
		first, now := m.row.SearchFrom.Stream, m.to.Stream
		byStream[first] = append(byStream[first], m)
		if now != "" && now != first {
			byStream[now] = append(byStream[now], m)
		}
	}
	if len(byStream) == 0 {
		return
	}
	r.keepingClaim(ctx, b, func(searching context.Context) {
		r.searchEach(searching, b, byStream, r.search)
		awaitFences(b)
		r.confirmRoutes(ctx, b)
	})
}

// keepingClaim renews the batch's claim during work, whose context ends if the claim is lost.
func (r *Relay) keepingClaim(ctx context.Context, b *batch, work func(context.Context)) {
	searching, stop := context.WithCancel(ctx)
	until := make(chan time.Time)
	go func() {
		until <- r.keepClaim(searching, stop, rowsOf(slices.Collect(b.messages())), b.chains[0][0].until)
	}()
	work(searching)
	stop()
	b.extend(<-until)
}

// streamSearch marks as sent those of the messages that a stream has.
type streamSearch func(ctx context.Context, js jetstream.JetStream, stream string, messages []*outgoing) error

// searchEach gives up the messages of a stream whose search fails.
func (r *Relay) searchEach(ctx context.Context, b *batch, byStream map[string][]*outgoing, search streamSearch) {
	for stream, messages := range byStream {
		slow := time.AfterFunc(r.longestWait(), func() {
			r.Logger.Warn("semel: messages in doubt wait for a long search of their stream", "stream", stream, "messages", len(messages))
		})
		err := search(ctx, b.js, stream, messages)
		slow.Stop()
		switch {
		case err == nil:
		case ctx.Err() != nil: // Another relay has settled or taken part of the batch.
			giveUp(messages, lapsed)
		default:
			giveUp(messages, noAnswer(b.js, fmt.Errorf("search stream %s for an earlier copy: %w", stream, err)))
		}
	}
}
