package pace

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"
)

func TestBackoffStaysBoundedThroughAnOutageOfHours(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const least, most, outage = 100 * time.Millisecond, 5 * time.Second, 3 * time.Hour
		pause := NewBackoff(least, most)
		for try, start := 0, time.Now(); time.Since(start) < outage; try++ {
			before := time.Now()
			pause.Wait(t.Context())
			if waited := time.Since(before); waited > most || waited < min(least<<min(try, 10), most)*3/4 {
				t.Fatalf("wait %d, after %s, took %s", try, time.Since(start), waited)
			}
		}
		if pause.Reset(); pause.Next() > least*5/4 {
			t.Error("Reset did not bring back the shortest wait")
		}
	})
}

func TestNthDoublesWithJitterUpToItsCap(t *testing.T) {
	for failures, want := range map[int]time.Duration{0: time.Second, 1: time.Second, 2: 2 * time.Second, 5: 16 * time.Second, 1 << 30: time.Minute} {
		seen := map[time.Duration]bool{}
		for range 100 {
			got := Nth(time.Second, time.Minute, failures)
			if seen[got] = true; got < want*3/4 || got > min(want*5/4, time.Minute) {
				t.Fatalf("after %d failures: got %s, want about %s", failures, got, want)
			}
		}
		if len(seen) == 1 {
			t.Errorf("after %d failures there is no jitter", failures)
		}
	}
}

func TestAlarmRingsAtTheEarliestTimeAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var alarm Alarm
		wantWait := func(ctx context.Context, want time.Duration, live bool) {
			t.Helper()
			start := time.Now()
			if got := alarm.Wait(ctx, time.Hour); got != live || time.Since(start) != want {
				t.Errorf("got %t after %s, want %t after %s", got, time.Since(start), live, want)
			}
		}
		alarm.Ring(time.Second)
		alarm.Ring(time.Minute)
		wantWait(t.Context(), time.Second, true)
		wantWait(t.Context(), time.Hour, true)
		time.AfterFunc(time.Minute, func() { alarm.Ring(0) })
		wantWait(t.Context(), time.Minute, true)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantWait(ctx, time.Second, false)
	})
}

func TestLongestWaitDoesNotWrap(t *testing.T) {
	for range 100 {
		if wait := Nth(time.Second, math.MaxInt64, 400); wait < Longest/2 {
			t.Fatalf("the wait is %s", wait)
		}
	}
}
