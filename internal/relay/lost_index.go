package relay

import (
	"context"
	"hash/maphash"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message"
)

// mostIndexed is the messages of one stream whose keys are kept, at 16 bytes each and the map's own.
const mostIndexed = 2_000_000

// timeSpan is by Postgres's clock.
type timeSpan struct{ from, until time.Time }

// lostIndex has the sequences of what a stream stored in a lost time, by a hash of each key.
type lostIndex struct {
	seed      maphash.Seed
	sequences map[uint64]uint64
	// ready is closed once the stream has been read, or err is set.
	ready  chan struct{}
	err    error
	expiry *time.Timer
}

func (x *lostIndex) hash(id semel.Identity) uint64 {
	return maphash.Comparable(x.seed, [...]string{id.Scope, id.Key, id.Hop})
}

// find returns 0, or the sequence of a message that may have the identity.
func (x *lostIndex) find(id semel.Identity) uint64 { return x.sequences[x.hash(id)] }

func (x *lostIndex) read(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, lost timeSpan) error {
	after := func(t time.Time) (uint64, error) {
		return searchStart(ctx, js, info, message.StreamPosition{Sequence: math.MaxUint64, Time: t.UnixNano()})
	}
	first, err := after(lost.from.Add(-clockSlack))
	if err != nil {
		return err
	}
	end, err := after(lost.until.Add(clockSlack))
	if err != nil {
		return err
	}
	return scan(ctx, js, &info.Config, first, end-1, func(header nats.Header, sequence uint64) bool {
		if id, err := semel.FromHeader(header); err == nil {
			x.sequences[x.hash(id)] = sequence
		}
		return len(x.sequences) < mostIndexed
	})
}

// lostIndexes keeps an index while it is in use, so that the stream is read once for all the tasks that run again.
type lostIndexes struct {
	mu  sync.Mutex
	all map[lostIndexKey]*lostIndex
}

type lostIndexKey struct {
	stream      string
	from, until int64
}

func (l *lostIndexes) of(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, lost timeSpan, logger *slog.Logger) (*lostIndex, error) {
	key := lostIndexKey{info.Config.Name, lost.from.UnixNano(), lost.until.UnixNano()}
	x, isNew := l.find(key)
	if isNew {
		x.err = x.read(ctx, js, info, lost)
		if len(x.sequences) >= mostIndexed {
			logger.Warn("semel: a stream has too many messages from the time that Postgres has lost, so later ones may be stored twice", "stream", key.stream)
		}
		close(x.ready)
	}
	select {
	case <-x.ready:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if x.err != nil {
		l.forget(key, x)
	}
	x.expiry.Reset(rememberFor)
	return x, x.err
}

func (l *lostIndexes) find(key lostIndexKey) (x *lostIndex, isNew bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if x := l.all[key]; x != nil {
		return x, false
	}
	x = &lostIndex{seed: maphash.MakeSeed(), sequences: map[uint64]uint64{}, ready: make(chan struct{})}
	x.expiry = time.AfterFunc(time.Hour, func() { l.forget(key, x) })
	if l.all == nil {
		l.all = map[lostIndexKey]*lostIndex{}
	}
	l.all[key] = x
	return x, true
}

func (l *lostIndexes) forget(key lostIndexKey, x *lostIndex) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.all[key] == x {
		delete(l.all, key)
	}
}
