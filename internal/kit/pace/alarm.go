package pace

import (
	"context"
	"sync"
	"time"
)

// Alarm wakes one goroutine, now or at the earliest time that was asked for.
type Alarm struct {
	once sync.Once
	ring chan struct{}

	mu sync.Mutex
	at time.Time
}

func (a *Alarm) channel() chan struct{} {
	a.once.Do(func() { a.ring = make(chan struct{}, 1) })
	return a.ring
}

// Ring ends the current or the next Wait, no later than after d.
func (a *Alarm) Ring(d time.Duration) {
	at := time.Now().Add(d)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.at.IsZero() || at.Before(a.at) {
		a.at = at
		select {
		case a.channel() <- struct{}{}:
		default:
		}
	}
}

// Wait sleeps until the alarm rings or most has passed, and reports whether ctx
// is still live.
func (a *Alarm) Wait(ctx context.Context, most time.Duration) bool {
	a.Ring(most)
	for ctx.Err() == nil {
		a.mu.Lock()
		left := time.Until(a.at)
		if left <= 0 {
			a.at = time.Time{}
		}
		a.mu.Unlock()
		if left <= 0 {
			return true
		}
		select {
		case <-a.channel():
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
	return false
}
