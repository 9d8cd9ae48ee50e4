package pace

import (
	"context"
	"time"
)

// Repeat is the one periodic loop. It calls round until ctx ends: once first has passed,
// and then after as long as each round asks for, or sooner if the alarm rings.
func (a *Alarm) Repeat(ctx context.Context, first time.Duration, round func() (rest time.Duration)) {
	for rest := first; a.Wait(ctx, rest); {
		rest = round()
	}
}

// Repeat is [Alarm.Repeat] for a loop that nobody wakes.
func Repeat(ctx context.Context, first time.Duration, round func() (rest time.Duration)) {
	new(Alarm).Repeat(ctx, first, round)
}

// Every is [Repeat] at a fixed interval. That counts from the start of a round, so a renewal
// which met a silent connection is followed by another before its lease lapses.
func Every(ctx context.Context, interval time.Duration, round func()) {
	Repeat(ctx, interval, func() time.Duration {
		start := time.Now()
		round()
		return interval - time.Since(start)
	})
}
