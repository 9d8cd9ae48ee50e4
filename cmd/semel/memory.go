package main

import (
	"math"
	"runtime/debug"
)

// limitMemory keeps the process near its budget of bytes in flight, since Go would
// otherwise let garbage grow as large as what is live. A lower GOMEMLIMIT stands.
func limitMemory(inFlight int) (restore func()) {
	before := debug.SetMemoryLimit(-1)
	debug.SetMemoryLimit(min(before, min(int64(inFlight), math.MaxInt64/2)/8*9))
	return func() { debug.SetMemoryLimit(before) }
}
