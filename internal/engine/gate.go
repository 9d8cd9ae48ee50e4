package engine

import (
	"context"
	"slices"
	"sync"

	"github.com/semel/semel/internal/store"
)

// gate shares out a number of the pool's connections, first come, first served.
// It is a semaphore whose next in line can be seen, for the sake of chaining.
type gate struct {
	mu      sync.Mutex
	free    int
	waiting []*waiter
}

// waiter is a place in the gate's line.
type waiter struct {
	// opening, if set, may be sent for the waiter. See session.commit.
	opening  *store.Batch
	admitted chan *store.Tx
}

// enter waits for a share, which leave gives back. If it returns a transaction,
// opening has run in it.
func (g *gate) enter(ctx context.Context, opening *store.Batch) (*store.Tx, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	g.mu.Lock()
	if g.free > 0 {
		g.free--
		g.mu.Unlock()
		return nil, nil
	}
	w := &waiter{opening: opening, admitted: make(chan *store.Tx, 1)}
	g.waiting = append(g.waiting, w)
	g.mu.Unlock()

	select {
	case tx := <-w.admitted:
		return tx, nil
	case <-ctx.Done():
		if g.withdraw(w) {
			return nil, ctx.Err()
		}
		return <-w.admitted, nil // It has been promised a share, which someone must give back.
	}
}

func (g *gate) withdraw(w *waiter) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.Index(g.waiting, w)
	if i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
	}
	return i >= 0
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) == 0 {
		g.free++
		return
	}
	g.pop().admitted <- nil
}

// heir takes the next in line, if it has an opening. The caller must admit it in
// place of calling leave.
func (g *gate) heir() *waiter {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) == 0 || g.waiting[0].opening == nil {
		return nil
	}
	return g.pop()
}

func (g *gate) pop() (w *waiter) {
	w, g.waiting[0], g.waiting = g.waiting[0], nil, g.waiting[1:]
	return w
}
