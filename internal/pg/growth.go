package pg

import (
	"sync/atomic"
	"time"
)

// Growth measures how fast a process adds rows that a purge must one day delete.
type Growth struct {
	rows  atomic.Int64
	since atomic.Int64 // Unix nanoseconds
}

// Add counts rows that have been written.
func (g *Growth) Add(rows int) { g.rows.Add(int64(rows)) }

// PerSecond is the rate since the last call, or about 0 on the first.
func (g *Growth) PerSecond() float64 {
	now := time.Now().UnixNano()
	return float64(g.rows.Swap(0)) / time.Duration(max(now-g.since.Swap(now), 1)).Seconds()
}
