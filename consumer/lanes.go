package consumer

import (
	"context"
	"sync"
	"time"
)

const (
	// batchesAtOnce is how many batches of one handler run side by side. More
	// would only make them smaller.
	batchesAtOnce = 3
	// maxBytes bounds one batch, one pull, and the messages that wait.
	maxBytes = 16 << 20

	// A worker fetches ahead what it finished in the last window, and only if
	// that was quick. Slow tasks are thus left in the stream for other copies.
	window    = 100 * time.Millisecond
	quick     = 250 * time.Millisecond
	mostAhead = 256
)

// lanes runs batches, at most limit at once, and works out how many more
// messages the worker can use.
type lanes struct {
	process func(*route, []*delivery)
	running sync.WaitGroup
	// roomy and free are signalled when a pull, or a due row, may have room.
	roomy, free chan struct{}

	mu           sync.Mutex
	routes       []*route
	turn         int
	limit, busy  int
	count, bytes int // of what waits
	latest       *route
	batched      map[string]*delivery // by key, in the batches that are running
	dueWaits     bool                 // the next free lane is for a due row
	paused       bool
	closed       bool

	windowStart      time.Time
	finished, before int
}

func (l *lanes) open(limit int, routes []*route, process func(*route, []*delivery)) {
	l.limit, l.routes, l.process = limit, routes, process
	l.batched = map[string]*delivery{}
	l.roomy, l.free = make(chan struct{}, 1), make(chan struct{}, 1)
	l.latest = routes[len(routes)-1]
	if len(routes) == 2 { // One handler, and the route for no handler.
		l.latest = routes[0]
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// add queues a message, and reports whether the lanes still take any.
func (l *lanes) add(r *route, d *delivery) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false
	}
	r.waiting, l.latest = append(r.waiting, d), r
	l.count, l.bytes = l.count+1, l.bytes+len(d.Message.Payload)
	l.fill()
	return true
}

// fill starts a lane for each batch that can run.
func (l *lanes) fill() {
	for r, batch := l.next(); r != nil; r, batch = l.next() {
		l.running.Go(func() { l.run(r, batch) })
	}
}

// next takes a lane and a batch for it, from each route in turn.
func (l *lanes) next() (*route, []*delivery) {
	if l.count == 0 || l.busy >= l.limit || l.dueWaits && l.busy == l.limit-1 {
		return nil, nil
	}
	for range l.routes {
		l.turn = (l.turn + 1) % len(l.routes)
		if r := l.routes[l.turn]; len(r.waiting) > 0 && (r.size == 1 || r.active < batchesAtOnce) {
			batch, bytes := l.take(r)
			if len(batch) == 0 {
				continue
			}
			l.count, l.bytes = l.count-len(batch), l.bytes-bytes
			l.busy, r.active = l.busy+1, r.active+1
			return r, batch
		}
	}
	return nil, nil
}

// take removes the oldest task, and those that can share its transaction. It
// leaves a duplicate whose key is in a batch that is running: a whole batch would
// wait for that one lock.
func (l *lanes) take(r *route) (batch []*delivery, bytes int) {
	if first := r.waiting[0]; r.size == 1 || first.Alone() {
		r.waiting[0], r.waiting = nil, r.waiting[1:]
		return []*delivery{first}, len(first.Message.Payload)
	}
	rest := r.waiting[:0]
	for _, d := range r.waiting {
		fits := len(batch) == 0 || len(batch) < r.size && bytes < maxBytes && d.Identity.Scope == batch[0].Identity.Scope
		if fits && !d.Alone() && l.batched[d.Identity.Key] == nil {
			batch, bytes = append(batch, d), bytes+len(d.Message.Payload)
		} else {
			rest = append(rest, d)
		}
	}
	clear(r.waiting[len(rest):])
	r.waiting = rest
	for _, d := range batch {
		l.batched[d.Identity.Key] = d
	}
	return batch, bytes
}

// run is one lane. It goes on for as long as there are batches.
func (l *lanes) run(r *route, batch []*delivery) {
	defer func() {
		if r != nil { // A handler has ended the goroutine.
			if r, batch := l.done(r, batch, quick); r != nil {
				l.running.Go(func() { l.run(r, batch) })
			}
		}
	}()
	for r != nil {
		start := time.Now()
		l.process(r, batch)
		r, batch = l.done(r, batch, time.Since(start))
	}
}

func (l *lanes) done(r *route, batch []*delivery, took time.Duration) (*route, []*delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.busy--; batch[0].msg != nil {
		r.active--
	}
	for _, d := range batch {
		if l.batched[d.Identity.Key] == d {
			delete(l.batched, d.Identity.Key)
		}
	}
	if l.roll(); took < quick {
		l.finished += len(batch)
	}
	if l.dueWaits {
		signal(l.free)
	}
	r, batch = l.next()
	if l.fill(); l.room() > 0 {
		signal(l.roomy)
	}
	return r, batch
}

func (l *lanes) roll() {
	if age := time.Since(l.windowStart); age >= window {
		if l.before = l.finished; age >= 2*window {
			l.before = 0
		}
		l.windowStart, l.finished = time.Now(), 0
	}
}

// room is how many messages are worth a pull now.
func (l *lanes) room() int {
	if l.paused || l.bytes >= maxBytes {
		return 0
	}
	ahead := min(max(l.before, l.finished), mostAhead)
	if r := l.latest; r.size > 1 { // Enough for its idle lanes, and one batch more.
		ahead = max(ahead, (min(batchesAtOnce-r.active, l.limit-l.busy)+1)*r.size)
	}
	if room := l.limit - l.busy + ahead - l.count; room > ahead/2 {
		return room
	}
	return 0
}

// waitForRoom returns how many messages to pull, or 0 if most passes first.
func (l *lanes) waitForRoom(ctx context.Context, most time.Duration) int {
	for timeout := time.After(most); ; {
		l.mu.Lock()
		l.roll()
		room := l.room()
		l.mu.Unlock()
		if room > 0 {
			return room
		}
		select {
		case <-l.roomy:
		case <-timeout:
			return 0
		case <-ctx.Done():
			return 0
		}
	}
}

// pause stops or resumes pulling.
func (l *lanes) pause(paused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.paused = paused
	signal(l.roomy)
}

// reserve takes up to n lanes for due rows, which are leased and must not wait.
// It gets the next lane that is free, ahead of the feed. It returns 0 if ctx ends.
func (l *lanes) reserve(ctx context.Context, n int) int {
	for {
		l.mu.Lock()
		got := min(n, l.limit-l.busy)
		if ctx.Err() != nil {
			got = 0
		}
		l.busy, l.dueWaits = l.busy+got, got == 0 && ctx.Err() == nil
		waits := l.dueWaits
		l.mu.Unlock()
		if !waits {
			return got
		}
		select {
		case <-l.free:
		case <-ctx.Done():
		}
	}
}

// startReserved runs a due row in a lane from reserve.
func (l *lanes) startReserved(r *route, d *delivery) {
	l.running.Go(func() { l.run(r, []*delivery{d}) })
}

// unreserve gives back lanes from reserve.
func (l *lanes) unreserve(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy -= n
	l.fill()
	signal(l.roomy)
}

// close returns the messages that have not started, and takes no more.
func (l *lanes) close() (unstarted []*delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.routes {
		unstarted, r.waiting = append(unstarted, r.waiting...), nil
	}
	l.closed, l.count, l.bytes = true, 0, 0
	return unstarted
}

// wait reports whether all lanes have ended within most.
func (l *lanes) wait(most time.Duration) bool {
	ended := make(chan struct{})
	go func() { l.running.Wait(); close(ended) }()
	select {
	case <-ended:
		return true
	case <-time.After(most):
		return false
	}
}
