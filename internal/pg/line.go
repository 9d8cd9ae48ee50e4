package pg

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// Line shares out a number of connections, first come, first served. It is a
// semaphore whose size can change, and whose next in line can be seen.
type Line struct {
	mu         sync.Mutex
	size, used int
	waiting    []*Waiter
	// moved is when somebody last got a connection.
	moved time.Time
}

// Waiter is a place in a Line.
type Waiter struct {
	// Opening, if set, may be sent for the waiter. See [Tx.CommitAndBegin].
	Opening  *Batch
	admitted chan *Tx
}

// Admit gives the waiter the caller's place in the line, and the transaction in
// which its Opening has run. With nil, the waiter begins for itself.
func (w *Waiter) Admit(tx *Tx) { w.admitted <- tx }

// Enter waits for a place, which Leave gives back. A line that moves is waited
// out, and one that has stood still for patience is not. If Enter returns a
// transaction, opening has run in it.
func (l *Line) Enter(ctx context.Context, opening *Batch, patience time.Duration) (*Tx, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	w := l.join(opening)
	if w == nil {
		return nil, nil
	}
	var err error
	for err == nil {
		select {
		case tx := <-w.admitted:
			return tx, nil
		case <-ctx.Done():
			err = ctx.Err()
		case <-time.After(patience):
			err = l.Stalled(patience)
		}
	}
	if l.withdraw(w) {
		return nil, err
	}
	return <-w.admitted, nil // It has been promised a place, which someone must give back.
}

// Stalled is an error if nobody in the line has got a connection for that long.
func (l *Line) Stalled(patience time.Duration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	still := time.Since(l.moved)
	if len(l.waiting) == 0 || still < patience {
		return nil
	}
	return fmt.Errorf("none of %d connections has come back for %s, and %d tasks wait for one; give the handlers a Timeout, or the pool more connections",
		l.used, still.Round(time.Second), len(l.waiting))
}

// join returns nil if it has taken a free place.
func (l *Line) join(opening *Batch) *Waiter {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.used < l.size {
		l.used, l.moved = l.used+1, time.Now()
		return nil
	}
	w := &Waiter{Opening: opening, admitted: make(chan *Tx, 1)}
	l.waiting = append(l.waiting, w)
	return w
}

func (l *Line) withdraw(w *Waiter) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.waiting, w)
	if i >= 0 {
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
	return i >= 0
}

// Leave gives back a place.
func (l *Line) Leave() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.used--
	l.admit()
}

// TakeNext takes the next in line, if it has an opening. The caller must admit it,
// and then does not call Leave.
func (l *Line) TakeNext() *Waiter {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting) == 0 || l.waiting[0].Opening == nil || l.used > l.size {
		return nil
	}
	return l.pop()
}

func (l *Line) resize(size int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.size = size
	l.admit()
}

func (l *Line) admit() {
	for l.used < l.size && len(l.waiting) > 0 {
		l.used++
		l.pop().Admit(nil)
	}
}

func (l *Line) pop() *Waiter {
	w := l.waiting[0]
	l.waiting[0], l.waiting = nil, l.waiting[1:]
	l.moved = time.Now()
	return w
}
