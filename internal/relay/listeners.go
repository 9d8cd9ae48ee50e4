package relay

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/schema"
)

const (
	listenersFresh = 250 * time.Millisecond
	// unlistedFor is how long a stream whose consumers could not be listed is judged by their number.
	unlistedFor = time.Minute
)

// listeners remembers the filters of the consumers of interest streams.
type listeners struct {
	mu       sync.Mutex
	byStream map[string]filters
}

type filters struct {
	subjects []string
	// unlisted is set if the broker did not tell, as when the account may not ask.
	unlisted bool
	expires  time.Time
}

// holdUnheard keeps back the handoffs that an interest stream would ack and drop.
func (r *Relay) holdUnheard(ctx context.Context, b *batch) {
	asked := map[string]filters{}
	for m := range b.messages() {
		if !m.open() || !m.to.dropsUnheard() || !m.row.MustBeHeard() {
			continue
		}
		f, ok := asked[m.to.Stream]
		if !ok {
			f = r.filtersOf(ctx, m.to.handle)
			asked[m.to.Stream] = f
		}
		info := m.to.handle.CachedInfo()
		heard := info.State.Consumers > 0
		if !f.unlisted {
			heard = broker.Heard(&info.Config, f.subjects, m.subject())
		}
		if !heard {
			m.problem = &problem{reason: schema.ReasonNoListener,
				err: fmt.Errorf("stream %s keeps only what a consumer wants, and none takes %s", m.to.Stream, m.subject())}
		}
	}
}

func (r *Relay) filtersOf(ctx context.Context, stream jetstream.Stream) filters {
	l, name := &r.listeners, stream.CachedInfo().Config.Name
	l.mu.Lock()
	f := l.byStream[name]
	l.mu.Unlock()
	if time.Now().Before(f.expires) {
		return f
	}
	ctx, cancel := context.WithTimeout(ctx, r.lookupWait())
	defer cancel()
	subjects, err := broker.Listeners(ctx, stream)
	f = filters{subjects: subjects, expires: time.Now().Add(listenersFresh)}
	if err != nil {
		f = filters{unlisted: true, expires: time.Now().Add(unlistedFor)}
		r.Logger.Warn("semel: the consumers of an interest stream could not be listed, so a handoff that none of them takes would be lost; "+
			"allow $JS.API.CONSUMER.LIST for it", "stream", name, "error", err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byStream[name] = f
	return f
}
