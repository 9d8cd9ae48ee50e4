package probe

import (
	"context"
	"time"
)

type clockKey struct{}

// WithClock returns a context for a test that skips time. skipped says how much it has since a given moment.
func WithClock(ctx context.Context, skipped func(since time.Time) time.Duration) context.Context {
	return context.WithValue(ctx, clockKey{}, skipped)
}

// Skipped is the time that the test in ctx has skipped since a moment. Outside a test it is 0.
func Skipped(ctx context.Context, since time.Time) time.Duration {
	if skipped, ok := ctx.Value(clockKey{}).(func(time.Time) time.Duration); ok {
		return skipped(since)
	}
	return 0
}
