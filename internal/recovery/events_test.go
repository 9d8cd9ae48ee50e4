package recovery_test

import (
	"context"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/testenv"
)

// emitting runs a shop whose orders each emit their payload as an event.
func (r *rig) emitting(changes ...func(*consumer.Config)) (stop func()) {
	cfg := consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "shop", Logger: testenv.Logger(r.t)}
	for _, change := range changes {
		change(&cfg)
	}
	w, err := consumer.New(cfg)
	check(r.t, err)
	consumer.Handle(w, "tasks.order", func(ctx context.Context, tx pgx.Tx, t *consumer.Task[int]) (int, error) {
		t.Emit("placed", "events.placed", t.Data)
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, t.Key)
		return 0, err
	})
	return r.Go(r.t.Context(), w.Run)
}

// order has no Nats-Msg-Id, so that the broker drops no resend.
func (r *rig) order(key, payload string) {
	_, err := r.JS.PublishMsg(r.t.Context(), &nats.Msg{Subject: "tasks.order", Header: nats.Header{semel.HeaderKey: {key}}, Data: []byte(payload)})
	check(r.t, err)
}

func (r *rig) awaitEvents(orders, events int) {
	r.t.Helper()
	r.awaitOrders(orders)
	r.Drained()
	placed := slices.DeleteFunc(r.Messages("EVENTS"), func(m *jetstream.RawStreamMsg) bool { return m.Subject != "events.placed" })
	if got := len(placed); got != events {
		r.t.Fatalf("%d events for %d orders, want %d", got, orders, events)
	}
}

func TestEventOfALostRunIsNotStoredAgain(t *testing.T) {
	r := newRig(t)
	stop := r.emitting(withoutRelay)
	r.order("unsent at the backup", "1")
	r.awaitOrders(1)
	stop()
	restore := r.backUp()
	stop = r.emitting()
	for _, key := range []string{"during the alarm", "after it", "changed"} {
		r.order(key, "1")
	}
	r.awaitEvents(4, 4)
	stop()
	restore()
	r.OutlastWindow()

	js := &absentMirror{JetStream: r.JS}
	js.away.Store(true)
	r.emitting(func(cfg *consumer.Config) { cfg.JetStream = js })
	r.order("during the alarm", "1")
	r.order("new", "1")
	r.await(3, `SELECT count(*) FROM orders`)
	js.away.Store(false)
	r.awaitEvents(3, 5)
	r.await(1, `SELECT count(*) FROM semel.recovery_losses WHERE roots_noted`)
	_, err := r.admin.Recover(t.Context(), admin.RecoverRequest{Actor: "ada", NoRewind: true})
	check(t, err)
	r.Pool.Reset() // The worker reads at once that the alarm is over.
	r.order("after it", "1")
	r.awaitEvents(4, 5)
	r.order("changed", "2")
	r.awaitEvents(5, 6)

	// The first copy stands for the second in all that operators do.
	result, err := r.admin.Do(t.Context(), admin.Request{Action: admin.Republish, Filter: admin.Filter{Stream: "EVENTS"}, Actor: "ada"})
	if err != nil || result.Applied != 0 {
		t.Errorf("republished %+v: %v", result, err)
	}
	_, err = r.admin.Erase(t.Context(), admin.EraseRequest{Root: "after it", DeleteMessages: true, Actor: "ada"})
	check(t, err)
	r.awaitEvents(5, 5)
}

func TestConsumerThatHasLostAnEventTooRunsItOnce(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE invoices (cents int)`)
	billing := func(invoices int) {
		w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "EVENTS", Name: "billing", Logger: testenv.Logger(t)})
		check(t, err)
		consumer.Handle(w, "events.placed", func(ctx context.Context, tx pgx.Tx, t *consumer.Task[int]) (int, error) {
			_, err := tx.Exec(ctx, `INSERT INTO invoices VALUES ($1)`, t.Data)
			return 0, err
		})
		defer r.Go(t.Context(), w.Run)()
		r.await(invoices, `SELECT count(DISTINCT cents) FROM invoices`)
		testenv.Eventually(t, "its acks", func() bool {
			drained, _ := broker.Drained(t.Context(), r.JS, "EVENTS", "billing")
			return drained
		})
		r.await(invoices, `SELECT count(*) FROM invoices`)
	}
	stop := r.emitting()
	r.order("kept", "1")
	r.awaitEvents(1, 1)
	billing(1)
	stop()
	restore := r.backUp()
	stop = r.emitting()
	r.order("billed", "2")
	billing(2)
	r.order("not billed yet", "3")
	r.awaitEvents(3, 3)
	stop()
	restore()

	r.emitting()
	r.order("billed", "2")
	r.order("not billed yet", "3")
	r.awaitEvents(3, 4)
	billing(3)
	_, err := r.admin.Recover(t.Context(), admin.RecoverRequest{Actor: "ada"})
	check(t, err)
	billing(3)
	r.awaitEvents(3, 4)
}
