package relay

import (
	"context"
	"fmt"
	"slices"
	"time"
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
	searching, stop := context.WithCancel(ctx)
	until := make(chan time.Time)
	go func() {
		until <- r.keepClaim(searching, stop, rowsOf(slices.Collect(b.messages())), b.chains[0][0].until)
	}()
	for stream, messages := range byStream {
		slow := time.AfterFunc(r.longestWait(), func() {
			r.Logger.Warn("semel: messages in doubt wait for a long search of their stream", "stream", stream, "messages", len(messages))
		})
		err := r.search(searching, b.js, stream, messages)
		slow.Stop()
		switch {
		case err == nil:
		case searching.Err() != nil: // Another relay has settled or taken part of the batch.
			giveUp(messages, lapsed)
		default:
			giveUp(messages, noAnswer(b.js, fmt.Errorf("search stream %s for an earlier copy: %w", stream, err)))
		}
	}
	awaitFences(b)
	r.confirmRoutes(ctx, b)
	stop()
	b.extend(<-until)
}
