// Package pace has the sleeps, backoffs and alarms of Semel's loops.
package pace

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Longest stands for any longer time. A few of them add up, and take jitter, without overflowing.
const Longest = 50 * 365 * 24 * time.Hour

// Backoff is a wait that doubles, with jitter, and never gives up. It is for one
// goroutine.
type Backoff struct {
	policy *backoff.ExponentialBackOff
	most   time.Duration
}

// NewBackoff returns a Backoff that starts near least and stays under most.
func NewBackoff(least, most time.Duration) *Backoff {
	least, most = min(least, Longest), min(most, Longest)
	return &Backoff{most: most, policy: backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(least), backoff.WithMaxInterval(most), backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.25),
		backoff.WithMaxElapsedTime(0), // By default it would answer -1 after 15 minutes.
	)}
}

// Next is the length of the next wait. The policy adds jitter after its cap.
func (p *Backoff) Next() time.Duration { return min(p.policy.NextBackOff(), p.most) }

// Reset starts again from the shortest wait.
func (p *Backoff) Reset() { p.policy.Reset() }

// Wait sleeps for the next wait, and reports whether ctx is still live.
func (p *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, p.Next()) }

// Nth is the wait after the nth failure in a row.
func Nth(least, most time.Duration, n int) (wait time.Duration) {
	p := NewBackoff(least, most)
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
