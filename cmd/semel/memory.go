package main

import (
	"math"
	"os"
	"runtime/debug"
)

// limitMemory keeps the process near its budget of bytes in flight, since Go would
// otherwise let garbage grow as large as what is live. A lower GOMEMLIMIT stands.
func limitMemory(inFlight int) (restore func()) {
	before := debug.SetMemoryLimit(-1)
	debug.SetMemoryLimit(min(before, min(int64(inFlight), math.MaxInt64/2)/8*9))
	return func() { debug.SetMemoryLimit(before) }
}

// collectSooner is for a process whose memory is mostly the buffers of idle connections. By
// default Go would keep as much again for garbage. A GOGC that is set stands.
func collectSooner() (restore func()) {
	if os.Getenv("GOGC") != "" {
		return func() {}
	}
	before := debug.SetGCPercent(35)
	return func() { debug.SetGCPercent(before) }
}
