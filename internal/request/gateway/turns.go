package gateway

import (
	"sync"
	"time"
)

// order keeps messages in the order in which they came, though some must wait for Postgres.
type order struct {
	mu   sync.Mutex
	last chan struct{}
}

// turn is a message's place in an order. A nil turn neither waits nor is waited for.
type turn struct {
	ahead, done chan struct{}
	leaving     sync.Once
}

func (o *order) join() *turn {
	o.mu.Lock()
	defer o.mu.Unlock()
	t := &turn{ahead: o.last, done: make(chan struct{})}
	o.last = t.done
	return t
}

// await returns when all that came before have left, or patience has run out.
func (t *turn) await(patience <-chan time.Time) {
	if t != nil && t.ahead != nil {
		select {
		case <-t.ahead:
		case <-patience:
		}
	}
}

// leave lets the next go, once those before this one have gone.
func (t *turn) leave() {
	if t != nil {
		t.leaving.Do(func() {
			go func() {
				t.await(nil)
				close(t.done)
			}()
		})
	}
}
