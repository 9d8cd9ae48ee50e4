//go:build slow || deployment

package examples_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestAScheduleOfOneSecondComesThroughKillsAndOutagesOnce(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t)
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Duplicates: duplicateWindow})
	env.Stream("EVENTS", "events.>")
	s := &shop{fleet: newFleet(t, env, "orders", "-lease", "1s")}
	command := testenv.Build(t, "../cmd/semel")
	semel := func(args ...string) { testenv.Run(t, process.Options{Path: command, Args: args, Env: env.Environ()}) }
	awaitTick := func() {
		now := time.Now()
		s.await("a tick that is not yet due", func() bool {
			return s.Count(`SELECT count(*) FROM semel.schedules WHERE last_tick > $1`, now) == 1
		})
	}
	s.start(3)
	s.awaitReady("orders")
	semel("schedule", "set", "restock", "--cron", "@every 1s", "--subject", "tasks.orders.place", `{"order_id":"o","sku":"a","quantity":1,"cents":100}`)

	t.Log("SIGKILL just as a tick has been added to the outbox")
	for n := range 3 {
		awaitTick()
		s.kill(n + 1)
		s.start(n + 1)
	}
	t.Log("an outage of Postgres, and one of NATS")
	awaitTick()
	s.crashPostgres()
	awaitTick()
	s.NATS.Stop()
	time.Sleep(2 * time.Second)
	must(t, s.NATS.Start())
	awaitTick()
	t.Log("no worker at all")
	s.kill(3)
	time.Sleep(3 * time.Second)
	s.start(3)
	awaitTick()
	semel("schedule", "delete", "restock", "--yes")
	s.awaitIdle("orders")
	s.drain()

	ticks := s.Messages("TASKS")
	first, err := time.Parse(time.RFC3339, ticks[0].Header.Get("Semel-Tick"))
	must(t, err)
	for i, m := range ticks {
		if got, want := m.Header.Get("Semel-Tick"), first.Add(time.Duration(i)*time.Second).Format(time.RFC3339); got != want {
			t.Fatalf("message %d is the tick of %s, want %s", i+1, got, want)
		}
	}
	if rows := s.Count(`SELECT count(*) FROM orders`); rows != len(ticks) || rows < 10 {
		t.Errorf("%d rows from %d ticks", rows, len(ticks))
	}
}
