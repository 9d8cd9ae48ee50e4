package engine

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Pause is a wait that doubles, with jitter, and never gives up. It is for one
// goroutine.
type Pause struct {
	policy *backoff.ExponentialBackOff
	most   time.Duration
}

// NewPause returns a Pause that starts near least and stays under most.
func NewPause(least, most time.Duration) *Pause {
	return &Pause{most: most, policy: backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(least), backoff.WithMaxInterval(most), backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.25),
		backoff.WithMaxElapsedTime(0), // By default it would answer -1 after 15 minutes.
	)}
}

// Next is the length of the next wait. The policy adds jitter after its cap.
func (p *Pause) Next() time.Duration { return min(p.policy.NextBackOff(), p.most) }

// Reset starts again from the shortest wait.
func (p *Pause) Reset() { p.policy.Reset() }

// Wait sleeps for the next wait, and reports whether ctx is still live.
func (p *Pause) Wait(ctx context.Context) bool { return Sleep(ctx, p.Next()) }

// Backoff is the wait after the nth failure in a row.
func Backoff(least, most time.Duration, n int) (wait time.Duration) {
	p := NewPause(least, most)
	for range min(max(n, 1), 64) {
		wait = p.Next()
	}
	return wait
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
