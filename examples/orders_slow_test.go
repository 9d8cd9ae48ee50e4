//go:build slow || deployment

package examples_test

import (
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestOrdersComeThroughKillsAndOutagesOnce(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode string) {
		env := testenv.NewPrivate(t)
		env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Duplicates: duplicateWindow})
		env.StreamWith(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}, Duplicates: duplicateWindow})
		s := &shop{fleet: newFleet(t, env, "orders", "-mode", mode, "-lease", "1s")}
		s.start(3)
		s.awaitReady("orders")

		t.Log("SIGKILL wherever the workers happen to be")
		for range 6 {
			release, rows := s.jam("orders"), s.Count(`SELECT count(*) FROM orders`)
			release()
			s.await("a commit", func() bool { return s.Count(`SELECT count(*) FROM orders`) > rows })
			s.kill(1)
			s.start(1)
		}

		t.Log("SIGKILL of all, inside their transactions")
		release := s.jam("orders")
		s.kill(3)
		release()
		s.start(3)

		t.Log("a Postgres crash under running workers")
		s.jam("orders")
		s.crashPostgres()

		t.Log("commits whose acks and events find NATS gone")
		release, rows := s.jam("orders"), s.Count(`SELECT count(*) FROM orders`)
		s.NATS.Stop()
		release()
		s.await("a commit without NATS", func() bool { return s.Count(`SELECT count(*) FROM orders`) > rows })
		must(t, s.NATS.Start())
		s.await("NATS to be back", func() bool { return s.Conn.Stats().Reconnects > 0 && s.Conn.IsConnected() })
		s.awaitIdle("orders")

		t.Log("events that are stored but not marked as sent, for longer than the duplicate window")
		s.jam("semel.relay_marks", "semel.relay_outbox_sent")
		const marked = `SELECT count(*) FROM semel.relay_sent`
		s.await("an event in doubt", func() bool { return s.stored() > s.Count(marked) })
		s.kill(3)
		s.crashPostgres()
		if s.stored() <= s.Count(marked) {
			t.Fatal("no event was left in doubt")
		}
		time.Sleep(2 * duplicateWindow)
		s.start(3)
		s.awaitIdle("orders")
		s.drain()

		requireSame(t, "rows", s.column(`SELECT order_id FROM orders`), s.sent)
		requireSame(t, "events", s.events("events.orders.placed", "order_id"), s.sent)
		requireSame(t, "parked tasks", s.column(`SELECT key || ': ' || error FROM semel.task_pending`), nil)
		if delivered := s.durable("orders").Delivered; delivered.Consumer <= delivered.Stream {
			t.Errorf("no message was delivered twice: %+v", delivered)
		}
		if n := s.Count(`SELECT sum(duplicates) FROM semel.task_keys`); n < len(s.sent)/10 {
			t.Errorf("%d duplicates were seen, and %d were sent", n, len(s.sent)/10)
		}
	})
}

func TestCopiesWaitForServersAndSetUpTogether(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.NewPrivate(t), "orders")
	must(t, f.Postgres.Crash())
	f.NATS.Stop()
	f.start(5)
	awaitWaiting := func(server string) {
		for _, p := range f.copies {
			f.await("a copy to wait for "+server, func() bool { return strings.Contains(p.Output(), "waiting for "+server) })
		}
	}
	awaitWaiting("Postgres")
	impatient := &fleet{t: t, copies: f.copies[4:]}
	f.copies = f.copies[:4]
	impatient.drain()

	must(t, f.Postgres.Start(t.Context()))
	f.Pool.Reset()
	awaitWaiting("NATS")
	must(t, f.NATS.Start())
	f.awaitReady("orders")
	f.send(placeSubject, "a", orderJSON("a", 1))
	f.awaitIdle("orders")
	f.drain()
	requireSame(t, "events", f.events("events.orders.placed", "order_id"), []string{"a"})
}
