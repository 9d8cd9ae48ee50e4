package examples_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

const (
	placeSubject    = "tasks.orders.place"
	duplicateWindow = 500 * time.Millisecond
)

func orderJSON(id string, quantity int) string {
	return fmt.Sprintf(`{"order_id":%q,"sku":"a","quantity":%d,"cents":100}`, id, quantity)
}

func eachMode(t *testing.T, test func(t *testing.T, mode string)) {
	for _, mode := range []string{"each", "group", "batch", "pipeline", "sql"} {
		t.Run(mode, func(t *testing.T) { t.Parallel(); test(t, mode) })
	}
}

// shop is a fleet of orders, and the orders that it was sent.
type shop struct {
	*fleet
	sent []string
}

// wave sends new orders, and every tenth with an earlier one again.
func (s *shop) wave() {
	for i := range 100 {
		id := fmt.Sprint("o", len(s.sent))
		s.sent = append(s.sent, id)
		s.send(placeSubject, id, orderJSON(id, 1))
		if old := s.sent[len(s.sent)/2]; i%10 == 0 {
			s.send(placeSubject, old, orderJSON(old, 1))
		}
	}
}

// jam locks tables, sends a wave, and waits until a worker is stuck on a
// lock. A fault that follows is then sure to hit work in flight.
func (s *shop) jam(tables ...string) (release func()) {
	s.t.Helper()
	conn, err := pgx.Connect(s.t.Context(), s.DatabaseURL)
	must(s.t, err)
	release = func() { _ = conn.Close(context.Background()) }
	s.t.Cleanup(release)
	_, err = conn.Exec(s.t.Context(), "BEGIN; LOCK TABLE "+strings.Join(tables, ", ")+" IN SHARE MODE")
	must(s.t, err)
	s.wave()
	s.await("a worker to wait for "+strings.Join(tables, " or "), func() bool {
		return s.Count(`SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = ANY ($1::text[]::regclass[])`, tables) > 0
	})
	return release
}

func (s *shop) crashPostgres() {
	s.t.Helper()
	const started = `SELECT pg_postmaster_start_time()`
	before := testenv.Value[time.Time](s.Env, started)
	must(s.t, s.Postgres.Crash())
	must(s.t, s.Postgres.Start(s.t.Context()))
	s.Pool.Reset()
	if !testenv.Value[time.Time](s.Env, started).After(before) {
		s.t.Fatal("Postgres did not restart")
	}
}

func (s *shop) stored() int {
	stream, err := s.JS.Stream(s.t.Context(), "EVENTS")
	must(s.t, err)
	return int(stream.CachedInfo().State.Msgs)
}

func TestOrdersGiveReceiptsAndRefuseABadQuantity(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode string) {
		f := newFleet(t, testenv.New(t), "orders", "-mode", mode)
		// All are waiting before the worker starts, so that the bad one shares a batch.
		f.Stream("TASKS", "tasks.>")
		for id, quantity := range map[string]int{"a": 1, "bad": 0, "b": 2, "c": 3} {
			f.send(placeSubject, id, orderJSON(id, quantity))
		}
		f.start(1)
		f.awaitIdle("orders")

		ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
		defer cancel()
		receipt, err := consumer.SubmitAndWait[[]byte](ctx, f.JS, placeSubject, "b", []byte(orderJSON("b", 2)))
		if want := `{"order_id":"b","cents":100}`; err != nil || string(receipt) != want {
			t.Errorf("a duplicate got %s, %v; want %s", receipt, err, want)
		}
		f.drain()
		requireSame(t, "rows", f.column(`SELECT concat_ws(' ', order_id, sku, quantity, cents) FROM orders`), []string{"a a 1 100", "b a 2 100", "c a 3 100"})
		requireSame(t, "events", f.events("events.orders.placed", "order_id"), []string{"a", "b", "c"})
		requireSame(t, "parked tasks", f.column(`SELECT concat_ws(' ', key, state, reason) FROM semel.task_pending`), []string{"bad dead permanent"})
	})
}
