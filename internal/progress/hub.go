package progress

import (
	"context"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

const (
	// A key is polled each busyPoll until busyFor after it has changed.
	busyPoll = 50 * time.Millisecond
	busyFor  = 3 * time.Second
	// The others take turns, idleKeys of them in each idlePoll.
	idlePoll = 100 * time.Millisecond
	idleKeys = 100
	// A write that follows this much silence announces itself, so that its key need not wait for its turn.
	silence = time.Second

	roundTrip = 10 * time.Second
	// Patience is how long readers outlast a failure of Postgres.
	Patience = 15 * time.Second
)

// Hub tells readers when their keys change. It polls for them all, while there are any.
// LISTEN would not work through a pooler, and NOTIFY would put all commits in one line.
type Hub struct {
	db    *pg.DB
	pages pg.Gatherer[*page]

	mu      sync.Mutex
	watches map[pg.ID]*watch
	alarm   *pace.Alarm
	stop    context.CancelFunc
}

// NewHub returns a hub with no readers.
func NewHub(db *pg.DB) *Hub { return &Hub{db: db, watches: map[pg.ID]*watch{}} }

// watch is a key that has readers. The hub's lock guards what changes.
type watch struct {
	scope, key     string
	log, low, high pg.ID

	readers             map[*Subscription]bool
	marks               marks
	polledAt, busyUntil time.Time
}

// Subscription is one reader's part in a watch.
type Subscription struct {
	hub   *Hub
	watch *watch
	woken chan struct{}
	// The hub's lock guards these.
	stateChanged bool
	err          error
}

// Subscribe starts to watch a key, until the subscription is closed.
func (h *Hub) Subscribe(scope, key string) *Subscription {
	log := logID(scope, key)
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.watches) == 0 {
		var ctx context.Context
		ctx, h.stop = context.WithCancel(context.Background())
		h.alarm = new(pace.Alarm)
		p := &poller{Hub: h, ctx: ctx}
		go h.alarm.Repeat(ctx, 0, p.round)
	}
	w := h.watches[log]
	if w == nil {
		w = &watch{scope: scope, key: key, log: log, readers: map[*Subscription]bool{}}
		w.low, w.high = idRange(key)
		h.watches[log] = w
		h.alarm.Ring(busyPoll / 5)
	}
	s := &Subscription{hub: h, watch: w, woken: make(chan struct{}, 1)}
	w.readers[s] = true
	if !w.polledAt.IsZero() {
		s.wake(true)
	}
	return s
}

// Close ends the subscription.
func (s *Subscription) Close() {
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if delete(s.watch.readers, s); len(s.watch.readers) == 0 {
		delete(h.watches, s.watch.log)
	}
	if len(h.watches) == 0 {
		h.stop()
	}
}

// Wait returns soon after it is first called, and from then on when the key has changed.
func (s *Subscription) Wait(ctx context.Context) (stateChanged bool, err error) {
	select {
	case <-s.woken:
	case <-ctx.Done():
		return false, ctx.Err()
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	stateChanged, s.stateChanged = s.stateChanged, false
	return stateChanged, s.err
}

func (s *Subscription) wake(stateChanged bool) {
	s.stateChanged = s.stateChanged || stateChanged
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

// Expect says that a key is about to change.
func (h *Hub) Expect(scope, key string) {
	log := logID(scope, key)
	h.mu.Lock()
	defer h.mu.Unlock()
	if w := h.watches[log]; w != nil {
		w.busyUntil = time.Now().Add(busyFor)
	}
}

// poller is the hub's loop, from its first reader to its last.
type poller struct {
	*Hub
	ctx          context.Context
	failingSince time.Time
}

func (p *poller) round() (rest time.Duration) {
	start := time.Now()
	due, takeTurns, rest := p.due(start)
	if len(due) == 0 && !takeTurns {
		return rest
	}
	ctx, cancel := context.WithTimeout(p.ctx, roundTrip)
	defer cancel()
	found, woken, err := poll(ctx, p.db, due, takeTurns)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ctx.Err() != nil: // The watches are the next poller's.
		return 0
	case err != nil:
		p.failed(start, err)
		return 5 * idlePoll
	}
	p.failingSince = time.Time{}
	busyUntil := time.Now().Add(busyFor)
	for i, w := range due {
		if found[i] != w.marks {
			for s := range w.readers {
				s.wake(found[i].state != w.marks.state)
			}
			w.marks, w.busyUntil, rest = found[i], busyUntil, min(rest, busyPoll)
		}
		w.polledAt = start
	}
	for log := range woken {
		if w := p.watches[log]; w != nil {
			if w.busyUntil.Before(start) {
				rest = 0
			}
			w.busyUntil = busyUntil
		}
	}
	took := time.Since(start)
	return max(rest-took, min(took, busyPoll))
}

// due returns the keys to poll now, whether idle ones must take turns, and the time until the next round.
func (p *poller) due(now time.Time) (due []*watch, takeTurns bool, rest time.Duration) {
	const early = busyPoll / 5 // Sooner than wait a whole round more.
	p.mu.Lock()
	defer p.mu.Unlock()
	turn, rest := idlePoll*time.Duration(1+len(p.watches)/idleKeys), idlePoll
	for _, w := range p.watches {
		every := turn
		if now.Before(w.busyUntil) {
			every, rest = busyPoll, busyPoll
		}
		if now.Sub(w.polledAt) > every-early {
			due = append(due, w)
		}
	}
	return due, turn > idlePoll, rest
}

func (p *poller) failed(at time.Time, err error) {
	if p.failingSince.IsZero() {
		p.failingSince = at
	}
	if time.Since(p.failingSince) < Patience && !pg.Misconfigured(err) {
		return
	}
	p.failingSince = time.Time{}
	for _, w := range p.watches {
		for s := range w.readers {
			s.err = err
			s.wake(false)
		}
	}
}
