//go:build slow || deployment

package examples_test

import (
	"fmt"
	"testing"
)

func TestBookingChargesEveryTripOnceThroughFaultsAndKills(t *testing.T) {
	t.Parallel()
	f, p := newBooking(t)
	const each = 4
	faults := []fault{refused, throttled, dropBefore, failBefore, dropAfter, failAfter, garbled, late}
	trips := f.book(each, append(faults, healthy)...)
	for range 3 {
		f.kill(1)
		f.start(1)
	}
	f.awaitIdle("booking")

	// Every copy dies between a charge and its answer. A slow machine may let the
	// call time out first, so this goes on until the ledger shows that it did not.
	for i := 0; f.Count(`SELECT count(*) FROM semel.effects WHERE state = 'calling'`) == 0; i++ {
		if i > 0 {
			f.start(3)
		}
		trip := fmt.Sprintf("%s/%d", hanging, i)
		trips = append(trips, trip)
		f.send(bookSubject, trip, tripJSON(trip, trip))
		f.await("a call in flight", func() bool { return p.count(hanging) > i })
		f.kill(3)
	}
	f.start(3)
	f.awaitIdle("booking")
	f.drain()

	customers, withIDs := p.charged()
	requireSame(t, "charges", customers, trips)
	requireSame(t, "rows", f.column(`SELECT trip_id || ' ' || charge_id FROM trips`), withIDs)
	requireSame(t, "events", f.events("events.trips.booked", "trip_id"), trips)
	requireSame(t, "parked tasks", f.column(`SELECT key || ': ' || error FROM semel.pending`), nil)
	for _, fault := range faults {
		if n := p.count(fault); n != each {
			t.Errorf("the fault %s fired %d times, want %d", fault, n, each)
		}
	}
}
