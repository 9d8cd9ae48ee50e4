//go:build slow || deployment

package examples_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestBookingChargesEveryTripOnceThroughFaultsAndKills(t *testing.T) {
	t.Parallel()
	f, p := newBooking(t)
	const each = 4
	faults := []provider.Mishap{provider.Refused, provider.Throttled, provider.DropBefore, provider.FailBefore, provider.DropAfter, provider.FailAfter, provider.Garbled, provider.Late}
	trips := f.book(each, append(faults, healthy)...)
	for range 3 {
		f.kill(1)
		f.start(1)
	}
	f.awaitIdle("booking")

	// Every copy dies between a charge and its answer. A slow machine may let the
	// call time out first, so this goes on until the ledger shows that it did not.
	for i := 0; f.Count(`SELECT count(*) FROM semel.journal_effects WHERE state = 'calling'`) == 0; i++ {
		if i > 0 {
			f.start(3)
		}
		trip := fmt.Sprintf("%s/%d", provider.Hanging, i)
		trips = append(trips, trip)
		f.send(bookSubject, trip, tripJSON(trip, trip))
		f.await("a call in flight", func() bool { return p.Stats().Calls[provider.Hanging] > i })
		f.kill(3)
	}
	f.start(3)
	f.awaitIdle("booking")
	f.drain()

	customers, withIDs := paidAt(p, "charges")
	requireSame(t, "charges", customers, trips)
	requireSame(t, "rows", f.column(`SELECT trip_id || ' ' || charge_id FROM trips`), withIDs)
	requireSame(t, "events", f.events("events.trips.booked", "trip_id"), trips)
	requireSame(t, "parked tasks", f.column(`SELECT key || ': ' || error FROM semel.task_pending`), nil)
	for _, fault := range faults {
		if n := p.Stats().Calls[fault]; n != each {
			t.Errorf("the fault %s fired %d times, want %d", fault, n, each)
		}
	}
}

func TestBookingWithoutLookupHoldsExactlyTheUnknown(t *testing.T) {
	t.Parallel()
	f, p := newBooking(t, "-no-lookup", "-lease", "30s", "-call-timeout", "5s", "-settle", "100ms")
	booked := f.book(2, healthy, provider.Refused, provider.Throttled)
	paid := f.book(2, provider.DropAfter, provider.FailAfter, provider.Garbled, provider.Late)
	unpaid := f.book(2, provider.DropBefore, provider.FailBefore)
	dead := f.book(2, provider.Declined)
	f.awaitIdle("booking")

	// Neither new copies nor more duplicates may repeat a held call.
	f.kill(3)
	f.start(2)
	f.book(2, provider.DropAfter, provider.DropBefore, provider.Declined)
	f.awaitIdle("booking")
	f.await("the late charges", func() bool { customers, _ := paidAt(p, "charges"); return len(customers) >= len(booked)+len(paid) })
	f.drain()

	customers, _ := paidAt(p, "charges")
	requireSame(t, "charges", customers, slices.Concat(booked, paid))
	requireSame(t, "rows", f.column(`SELECT trip_id FROM trips`), booked)
	requireSame(t, "held", f.column(`SELECT key FROM semel.task_pending WHERE state = 'held' AND reason = 'effect_unknown'`), slices.Concat(paid, unpaid))
	requireSame(t, "dead", f.column(`SELECT key FROM semel.task_pending WHERE state = 'dead'`), dead)
	for _, trip := range slices.Concat(paid, unpaid, dead) {
		if calls := p.Calls("charges", trip); calls != 1 {
			t.Errorf("%s was sent to the provider %d times", trip, calls)
		}
	}
	if lookups := p.Stats().Lookups; lookups > 0 {
		t.Errorf("there were %d lookups", lookups)
	}
}

func TestBookingCopiesShareTheBuiltInProvider(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.New(t), "booking", "-lease", "1s", "-call-timeout", "2s", "-settle", "2s")
	f.options.Env = append(f.options.Env, "PROVIDER_URL=")
	f.start(2)
	f.awaitReady("booking")
	trips := f.book(40, healthy)
	f.awaitIdle("booking")
	f.drain()

	requireSame(t, "charges", f.column(`SELECT customer FROM provider_charges`), trips)
	requireSame(t, "rows", f.column(`SELECT trip_id FROM trips JOIN provider_charges ON id = charge_id AND customer = trip_id`), trips)
	if f.Count(`SELECT count(*) FROM semel.task_attempts`) == 0 {
		t.Error("the provider never failed")
	}
}
