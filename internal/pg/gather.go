package pg

import (
	"errors"
	"runtime"
	"sync"
	"time"
)

const (
	mostWrites = 256
	// patience is how long a round waits for the one before it, which may be stuck
	// on a lock or a silent connection.
	patience = 10 * time.Millisecond
)

// Gatherer lets small writes that wait at the same moment share their
// statements and one commit. The zero value is ready.
//
// No write waits for company. The first is sent at once, those that come while it
// is under way are sent together when it ends, and so on.
type Gatherer[T any] struct {
	mu sync.Mutex
	// open is the round that takes writes, and latest the one that was closed last.
	open, latest *round[T]
}

// GatheredWrite is one caller's part in a round.
type GatheredWrite[T any] struct {
	Item T
	// Row is what it changes. One statement cannot change a row twice.
	Row   ID
	Bytes int
}

type round[T any] struct {
	items []T
	rows  map[ID]bool
	bytes int

	ended chan struct{}
	err   error
}

var errNotSent = errors.New("the goroutine that was sending the write has ended")

// Do returns once the write has been sent, by this caller's send or by another's.
// shared says that it had company, so that an error may be another write's fault.
func (l *Gatherer[T]) Do(w GatheredWrite[T], send func(items []T) error) (shared bool, err error) {
	return l.Join(w, send)()
}

// Join gives the write its place at once, after those that have joined before. Some
// goroutine must then call wait, which is the rest of [Gatherer.Do].
func (l *Gatherer[T]) Join(w GatheredWrite[T], send func(items []T) error) (wait func() (shared bool, err error)) {
	r, leads := l.join(w)
	return func() (bool, error) {
		if leads {
			l.lead(r, send)
		}
		<-r.ended
		return len(r.items) > 1, r.err
	}
}

func (l *Gatherer[T]) join(w GatheredWrite[T]) (r *round[T], leads bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r = l.open
	if r == nil || !r.hasRoomFor(w) {
		r, leads = &round[T]{rows: map[ID]bool{}, ended: make(chan struct{}), err: errNotSent}, true
		l.open = r
	}
	r.items, r.rows[w.Row], r.bytes = append(r.items, w.Item), true, r.bytes+w.Bytes
	return r, leads
}

func (r *round[T]) hasRoomFor(w GatheredWrite[T]) bool {
	return len(r.items) < mostWrites && r.bytes+w.Bytes <= MaxSharedCommit && !r.rows[w.Row]
}

// lead waits for the round that is under way, and then closes and sends its own.
func (l *Gatherer[T]) lead(r *round[T], send func([]T) error) {
	defer close(r.ended)
	l.mu.Lock()
	before := l.latest
	l.mu.Unlock()
	if before != nil {
		select {
		case <-before.ended:
		case <-time.After(patience):
		}
	}
	runtime.Gosched() // The callers whom that round has woken may be about to write again.
	l.setLatest(r)
	defer l.forget(r)
	r.err = send(r.items)
}

func (l *Gatherer[T]) setLatest(r *round[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.latest = r
	if l.open == r {
		l.open = nil
	}
}

func (l *Gatherer[T]) forget(r *round[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latest == r {
		l.latest = nil
	}
}

// MaxSharedCommit bounds the bytes of results and messages in a transaction that
// tasks share.
const MaxSharedCommit = 2 << 20
