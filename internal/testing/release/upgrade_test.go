//go:build deployment

package release_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/testenv"
)

// provider does not deduplicate. Until it is mended it refuses the customers
// whose names start with "refused", and charges those with "unanswered" but fails.
type provider struct {
	mu      sync.Mutex
	mended  bool
	charges map[string]int // by customer
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var charge struct{ Customer string }
	if json.NewDecoder(r.Body).Decode(&charge) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.mended && strings.HasPrefix(charge.Customer, "refused") {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	p.charges[charge.Customer]++
	if !p.mended && strings.HasPrefix(charge.Customer, "unanswered") {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	w.WriteHeader(http.StatusCreated)
	_, _ = fmt.Fprintf(w, `{"id":"ch_%s"}`, charge.Customer)
}

// site is a deployment of the orders and booking examples.
type site struct {
	*testenv.Env
	t           *testing.T
	provider    *provider
	providerURL string
	started     []*process.Process

	orders, trips []string // each has been submitted
}

// The column "by" tells which release wrote a row.
const tables = `CREATE TABLE orders (order_id text, sku text, quantity bigint, cents bigint, by text DEFAULT current_setting('application_name'));
	CREATE TABLE trips (trip_id text, charge_id text, by text DEFAULT current_setting('application_name'))`

func (s *site) start(p programs, name string) []*process.Process {
	env := append(s.Environ(), "PGAPPNAME="+name, "PROVIDER_URL="+s.providerURL)
	copies := []*process.Process{
		testenv.Start(s.t, process.Options{Path: p.path("orders"), Args: []string{"-lease", "5s"}, Env: env}),
		testenv.Start(s.t, process.Options{Path: p.path("booking"), Args: []string{"-lease", "5s", "-no-lookup", "-call-timeout", "30s"}, Env: env}),
	}
	s.started = append(s.started, copies...)
	return copies
}

func (s *site) semel(p programs, args string) string {
	s.t.Helper()
	return run(s.t, "", s.Environ(), p.path("semel"), strings.Fields(args)...)
}

func (s *site) await(condition string, args ...any) {
	s.t.Helper()
	testenv.Eventually(s.t, condition, func() bool { return testenv.Value[bool](s.Env, "SELECT ("+condition+") IS TRUE", args...) })
}

func (s *site) submit(subject, key, payload string) {
	if err := consumer.Submit(s.t.Context(), s.JS, subject, key, json.RawMessage(payload)); err != nil {
		s.t.Error(err)
	}
}

func (s *site) sendOrder(id string) {
	s.submit("tasks.orders.place", id, fmt.Sprintf(`{"order_id":%q,"sku":"a","quantity":1,"cents":100}`, id))
}

func (s *site) sendTrip(id string) {
	s.submit("tasks.trips.book", id, fmt.Sprintf(`{"trip_id":%q,"customer":%[1]q,"cents":100}`, id))
}

func (s *site) addTrips(ids ...string) {
	for _, id := range ids {
		s.trips = append(s.trips, id)
		s.sendTrip(id)
	}
}

// load submits orders, each twice, and trips, until stop.
func (s *site) load() (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for n := 0; pace.Sleep(ctx, 10*time.Millisecond); n++ {
			id := fmt.Sprint("order-", n)
			s.orders = append(s.orders, id)
			s.sendOrder(id)
			s.sendOrder(id)
			if n%4 == 0 {
				s.addTrips(fmt.Sprint("trip-", n))
			}
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.t.Cleanup(stop)
	return stop
}

// awaitWorkBy waits until a release has finished more tasks of both kinds.
func (s *site) awaitWorkBy(name string) {
	s.t.Helper()
	for _, table := range []string{"orders", "trips"} {
		count := `(SELECT count(*) FROM ` + table + ` WHERE by = '` + name + `')`
		s.await(count+` >= $1`, s.Count(`SELECT `+count)+20)
	}
}

func (s *site) drain(copies []*process.Process) {
	ctx, cancel := context.WithTimeout(s.t.Context(), testenv.Timeout)
	defer cancel()
	for _, p := range copies {
		if code, err := p.Stop(ctx); code != 0 || err != nil {
			s.t.Errorf("a copy stopped with %d, %v", code, err)
		}
	}
}

func upgrade(t *testing.T, old, current programs) {
	s := &site{Env: testenv.New(t), t: t, provider: &provider{charges: map[string]int{}}}
	server := httptest.NewServer(s.provider)
	t.Cleanup(server.Close)
	s.providerURL = server.URL
	s.Exec(tables)
	s.Stream("TASKS", "tasks.>")
	s.Stream("EVENTS", "events.orders.>") // The trips' events stay unsent.

	// The release stores work in every state.
	s.semel(old, "migrate")
	oldCopies := s.start(old, "old")
	s.addTrips("finished", "refused-1", "refused-2", "unanswered-1", "unanswered-2")
	s.submit("tasks.orders.place", "dead", `{"order_id":"dead","sku":"a","quantity":0,"cents":100}`)
	s.await(`(SELECT string_agg(state, ' ' ORDER BY state) FROM semel.pending WHERE key NOT LIKE 'refused%') = 'dead held held'`)
	s.await(`(SELECT count(*) FROM semel.pending WHERE key LIKE 'refused%' AND attempts > 0) = 2`)
	s.await(`EXISTS (SELECT FROM semel.outbox WHERE reason = 'no_stream')`)

	stopLoad := s.load()
	s.awaitWorkBy("old")
	if said := s.semel(current, "migrate"); !strings.Contains(said, "from version 1 to") {
		t.Fatalf("migrate said %q", said)
	}
	s.awaitWorkBy("old")
	s.start(current, "new")
	s.awaitWorkBy("new")
	// A released copy also starts on the migrated schema.
	s.drain(oldCopies)
	oldCopies = s.start(old, "old")
	s.awaitWorkBy("old")
	s.awaitWorkBy("new")

	// Either CLI reads and settles what the release left.
	for i, cli := range []programs{old, current} {
		s.semel(cli, "status")
		s.semel(cli, "inspect finished")
		s.semel(cli, fmt.Sprintf(`resolve --done --yes --key unanswered-%d --output {"id":"found"}`, i+1))
	}
	s.await(`EXISTS (SELECT FROM trips WHERE trip_id = 'unanswered-1')`)
	s.drain(oldCopies)
	stopLoad()
	s.provider.mu.Lock()
	s.provider.mended = true
	s.provider.mu.Unlock()
	s.Stream("EVENTS", "events.>")
	s.semel(current, "discard --yes --key dead")
	s.await(`(SELECT count(*) FROM orders) >= $1 AND (SELECT count(*) FROM trips) >= $2`, len(s.orders), len(s.trips))

	// Now only new copies run, and must know every key that an old one finished.
	for _, id := range s.orders {
		s.sendOrder(id)
	}
	for _, id := range s.trips {
		s.sendTrip(id)
	}
	s.awaitQuiet()
	s.requireEverythingOnce()
}

func (s *site) awaitQuiet() {
	for _, name := range []string{"orders", "booking"} {
		testenv.Eventually(s.t, name+" to take all its messages", func() bool {
			durable, err := s.JS.Consumer(s.t.Context(), "TASKS", name)
			must(s.t, err)
			return durable.CachedInfo().NumPending == 0 && durable.CachedInfo().NumAckPending == 0
		})
	}
	s.await(`NOT EXISTS (SELECT FROM semel.pending) AND NOT EXISTS (SELECT FROM semel.outbox)`)
}

func (s *site) requireEverythingOnce() {
	found := map[string]int{}
	for _, row := range testenv.Value[[]string](s.Env, `SELECT ARRAY(SELECT order_id FROM orders UNION ALL SELECT trip_id FROM trips)`) {
		found["row "+row]++
	}
	for _, message := range s.Messages("EVENTS") {
		var event struct {
			Order string `json:"order_id"`
			Trip  string `json:"trip_id"`
		}
		must(s.t, json.Unmarshal(message.Data, &event))
		found["event "+event.Order+event.Trip]++
	}
	s.provider.mu.Lock()
	defer s.provider.mu.Unlock()
	for customer, n := range s.provider.charges {
		found["charge "+customer] = n
	}
	var wanted []string
	for _, id := range s.orders {
		wanted = append(wanted, "row "+id, "event "+id)
	}
	for _, id := range s.trips {
		wanted = append(wanted, "row "+id, "event "+id, "charge "+id)
	}
	for _, what := range wanted {
		if found[what] != 1 {
			s.t.Errorf("%s was found %d times", what, found[what])
		}
	}
	if len(found) != len(wanted) {
		s.t.Errorf("%d things were found, want %d", len(found), len(wanted))
	}
	// A statement that fails is retried, so the work could finish in spite of it.
	for _, p := range s.started {
		for line := range strings.Lines(p.Output()) {
			if strings.Contains(line, "SQLSTATE") && !strings.Contains(line, "55P03") {
				s.t.Errorf("a copy logged: %s", line)
			}
		}
	}
	if n := s.Count(`SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()`); n > 0 {
		s.t.Errorf("there were %d deadlocks", n)
	}
}
