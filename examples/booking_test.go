package examples_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

const bookSubject = "tasks.trips.book"

// newBooking starts three copies. The settle time is far longer than the late
// charge needs, so that a busy machine does not make the lookup lie.
func newBooking(t *testing.T, args ...string) (*fleet, *provider) {
	p := newProvider(t)
	f := newFleet(t, testenv.New(t), "booking", append([]string{"-lease", "1s", "-call-timeout", "2s", "-settle", "5s"}, args...)...)
	f.options.Env = append(f.options.Env, "PROVIDER_URL="+p.url)
	f.start(3)
	f.awaitReady("booking")
	return f, p
}

func tripJSON(trip, customer string) string {
	return fmt.Sprintf(`{"trip_id":%q,"customer":%q,"cents":100}`, trip, customer)
}

// book sends n trips for each fault, each twice. A trip is named as its customer.
func (f *fleet) book(n int, faults ...fault) (trips []string) {
	for i := range n {
		for _, fault := range faults {
			trip := fmt.Sprintf("%s/%d", fault, i)
			trips = append(trips, trip)
			f.send(bookSubject, trip, tripJSON(trip, trip))
			f.send(bookSubject, trip, tripJSON(trip, trip))
		}
	}
	return trips
}

func TestBookingWithoutLookupHoldsExactlyTheUnknown(t *testing.T) {
	t.Parallel()
	f, p := newBooking(t, "-no-lookup", "-lease", "30s", "-call-timeout", "5s", "-settle", "100ms")
	booked := f.book(2, healthy, refused, throttled)
	paid := f.book(2, dropAfter, failAfter, garbled, late)
	unpaid := f.book(2, dropBefore, failBefore)
	dead := f.book(2, declined)
	f.awaitIdle("booking")

	// Neither new copies nor more duplicates may repeat a held call.
	f.kill(3)
	f.start(2)
	f.book(2, dropAfter, dropBefore, declined)
	f.awaitIdle("booking")
	f.await("the late charges", func() bool { customers, _ := p.charged(); return len(customers) >= len(booked)+len(paid) })
	f.drain()

	customers, _ := p.charged()
	requireSame(t, "charges", customers, slices.Concat(booked, paid))
	requireSame(t, "rows", f.column(`SELECT trip_id FROM trips`), booked)
	requireSame(t, "held", f.column(`SELECT key FROM semel.pending WHERE state = 'held' AND reason = 'effect_unknown'`), slices.Concat(paid, unpaid))
	requireSame(t, "dead", f.column(`SELECT key FROM semel.pending WHERE state = 'dead'`), dead)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, trip := range slices.Concat(paid, unpaid, dead) {
		if p.calls[trip] != 1 {
			t.Errorf("%s was sent to the provider %d times", trip, p.calls[trip])
		}
	}
	if len(p.lookups) > 0 {
		t.Errorf("%d charges were looked up", len(p.lookups))
	}
}

func TestBookingChargesOneIntentUnderThreeKeysOnce(t *testing.T) {
	t.Parallel()
	f, p := newBooking(t)
	var customers []string
	for i := range 10 {
		customer := fmt.Sprintf("%s/%d", healthy, i)
		customers = append(customers, customer)
		for key := range 3 {
			f.send(bookSubject, fmt.Sprint(customer, "-", key), tripJSON(customer, customer))
		}
	}
	f.awaitIdle("booking")
	f.drain()

	charged, _ := p.charged()
	requireSame(t, "charges", charged, customers)
	requireSame(t, "rows", f.column(`SELECT trip_id FROM trips`), customers)
	requireSame(t, "held", f.column(`SELECT split_part(key, '-', 1) FROM semel.pending WHERE state = 'held' AND reason = 'look_alike'`),
		slices.Concat(customers, customers))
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
	if f.Count(`SELECT count(*) FROM semel.attempts`) == 0 {
		t.Error("the provider never failed")
	}
}
