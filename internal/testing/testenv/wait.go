package testenv

import (
	"context"
	"testing"
	"time"
)

// Timeout bounds every wait. Only a failing test uses it up, so it is generous.
const Timeout = time.Minute

// Lease is for a worker whose test is not about its lease. It is renewed at each quarter,
// so it outlasts a stall of seven seconds, and a test can still wait for it to lapse.
const Lease = 10 * time.Second

// Eventually waits until cond is true, and fails the test if that takes too long.
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for: %s", patience, what)
		}
		time.Sleep(pause)
	}
}

// Receive waits for a value from a channel, or for its close, and fails the
// test if that takes too long.
func Receive[T any](t testing.TB, what string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatalf("waited %v for: %s", patience, what)
	}
	return value
}

// Go calls run in the background, until ctx ends, stop is called or the test ends. Its error fails the test.
func (e *Env) Go(ctx context.Context, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := run(ctx); err != nil {
			e.t.Errorf("Run: %v", err)
		}
	}()
	stop = func() { cancel(); Receive(e.t, "Run to return", ended) }
	e.t.Cleanup(stop)
	return stop
}
