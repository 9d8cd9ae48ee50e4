package examples_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/testing/testenv"
)

const bookSubject = "tasks.trips.book"

// newBooking starts three copies. The settle time is far longer than the late
// charge needs, so that a busy machine does not make the lookup lie.
func newBooking(t *testing.T, args ...string) (*fleet, *provider.Server) {
	p := newProvider(t)
	f := newFleet(t, testenv.New(t), "booking", append([]string{"-lease", "1s", "-call-timeout", "2s", "-settle", "5s"}, args...)...)
	f.options.Env = append(f.options.Env, "PROVIDER_URL="+p.URL())
	f.start(3)
	f.awaitReady("booking")
	return f, p
}

func tripJSON(trip, customer string) string {
	return fmt.Sprintf(`{"trip_id":%q,"customer":%q,"cents":100}`, trip, customer)
}

// book sends n trips for each fault, each twice. A trip is named as its customer.
func (f *fleet) book(n int, faults ...provider.Mishap) (trips []string) {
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

	charged, _ := paidAt(p, "charges")
	requireSame(t, "charges", charged, customers)
	requireSame(t, "rows", f.column(`SELECT trip_id FROM trips`), customers)
	requireSame(t, "held", f.column(`SELECT split_part(key, '-', 1) FROM semel.task_pending WHERE state = 'held' AND reason = 'look_alike'`),
		slices.Concat(customers, customers))
}
