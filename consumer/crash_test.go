package consumer_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestKillAtAnyStepLeavesOneRowAndOneEvent(t *testing.T) {
	t.Parallel()
	for _, step := range []probe.Step{probe.AfterClaim, probe.BeforeCommit, probe.AfterCommit, probe.BeforeAck, probe.BeforePublish, probe.AfterPublish} {
		t.Run(string(step), func(t *testing.T) {
			inModes(t, func(t *testing.T, r *rig, m mode) {
				r.redeliverSoon()
				r.order(orderIDs(8)...)
				r.order("o2", "o5")
				child := r.startChild(childSpec{Mode: m, Together: 10, Step: step, Key: "o5"})
				wantEqual(t, "exit code", testenv.Wait(t, child), -1)
				wantEqual(t, "last words", child.Stdout(), "reached "+string(step)+"\n")

				r.run(m.handle(r.worker(), place))
				r.wantOnce(8)
				r.wantNoAttemptSpent()
			}, everyShortMode...)
		})
	}
}

// A few restarts in a row redeliver whole batches. One at a time, those would take minutes.
func TestTasksThatWereOnlyDeliveredOftenRunSideBySide(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		const tasks, deliveries = 3, 5
		r.createDurable(jetstream.ConsumerConfig{Durable: "orders"})
		r.order(orderIDs(tasks)...)
		durable, err := r.JS.Consumer(t.Context(), "TASKS", "orders")
		must(t, err)
		for range deliveries {
			pull, err := durable.Fetch(tasks)
			must(t, err)
			var got []jetstream.Msg
			for msg := range pull.Messages() {
				got = append(got, msg)
			}
			for _, msg := range got {
				must(t, msg.Nak())
			}
		}
		r.waitDelivered(tasks * deliveries)

		g := newGate()
		defer g.open()
		r.run(m.handle(r.worker(concurrencyOf(tasks)), placeThen(g.pass)))
		g.waitEntered(t, tasks)
		r.wantCount(tasks, `SELECT count(*) FROM semel.task_pending WHERE state = 'running' AND crashes = 2 AND attempts = 0`)
		g.open()
		r.wantOnce(tasks)
	})
}

func (r *rig) postgresProxy() (*wirefault.Postgres, func(*consumer.Config)) {
	proxy, err := wirefault.StartPostgres(r.DatabaseURL)
	must(r.t, err)
	r.t.Cleanup(proxy.Close)
	pool := testenv.Pool(r.t, proxy.URL())
	return proxy, func(cfg *consumer.Config) { cfg.Pool = pool }
}

func (r *rig) natsProxy() (*wirefault.NATS, func(*consumer.Config)) {
	proxy, err := wirefault.StartNATS(r.NATS.URL())
	must(r.t, err)
	r.t.Cleanup(proxy.Close)
	_, js := testenv.Connect(r.t, proxy.URL())
	return proxy, func(cfg *consumer.Config) { cfg.JetStream = js }
}

func TestCommitWhoseReplyIsLostIsNotRepeated(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.postgresProxy()
		fault := proxy.DropCommitReply(wirefault.Match{Marker: "unanswered", Times: 1})
		r.order("o0", "o1", "unanswered", "o3")
		var calls atomic.Int32
		r.run(m.handle(r.worker(proxied, m.together(4), leaseOf(2*time.Second)), placeCounting(&calls)))
		r.wantOnce(4)
		wantEqual(t, "commits with no reply", fault.Committed(), 1)
		wantEqual(t, "handler calls", calls.Load(), 4)
		r.wantNoAttemptSpent()
	})
}

func TestCommitThatLandsAfterTheRetryBeganIsNotRepeated(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.postgresProxy()
		fault := proxy.HoldCommit(wirefault.Match{Marker: "belated", Times: 1})
		r.order("o0", "o1", "belated", "o3")
		r.run(m.handle(r.worker(proxied, m.together(4), leaseOf(time.Second)), place))
		testenv.Receive(t, "the commit is held", fault.Hit())
		r.waitForLockWait()
		fault.Release()
		r.wantOnce(4)
		wantEqual(t, "late commits", fault.Committed(), 1)
		r.wantNoAttemptSpent()
	}, everyShortMode...)
}

func (r *rig) waitForLockWait() {
	r.t.Helper()
	r.waitCount(1, `SELECT least(count(*), 1) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
}

func TestLostAcksBringOnlyDuplicates(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.natsProxy()
		fault := proxy.DropAllAcks(wirefault.Match{})
		r.redeliverSoon()
		r.order(orderIDs(5)...)
		var calls atomic.Int32
		r.run(m.handle(r.worker(proxied), placeCounting(&calls)))
		// By then the broker's duplicate window has passed, and the tasks ask for leases.
		r.waitCount(5, `SELECT count(*) FROM semel.task_keys WHERE duplicates >= 4`)
		fault.Stop()
		r.wantOnce(5)
		wantEqual(t, "handler calls", calls.Load(), 5)
	})
}

func TestNothingIsAckedBeforeItsCommit(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.order("o0")
		reached, proceed := make(chan struct{}, 1), make(chan struct{})
		r.runIn(probe.With(context.Background(), func(e probe.Event) {
			if e.Step == probe.BeforeCommit {
				reached <- struct{}{}
				<-proceed
			}
		}), m.handle(r.worker(), place))
		testenv.Receive(t, "the commit is next", reached)
		wantEqual(t, "messages not acked", r.durable("orders").NumAckPending, 1)
		wantEqual(t, "events", len(r.Messages("EVENTS")), 0)
		close(proceed)
		r.wantOnce(1)
	}, everyShortMode...)
}
