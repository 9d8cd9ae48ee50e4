package consumer_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func (r *rig) createDurable(config jetstream.ConsumerConfig) {
	r.t.Helper()
	_, err := r.JS.CreateOrUpdateConsumer(r.ctx(), "TASKS", config)
	must(r.t, err)
}

// redeliverSoon gives the durable a short ack wait. A lease as short would lapse
// on a slow machine.
func (r *rig) redeliverSoon() {
	r.createDurable(jetstream.ConsumerConfig{Durable: "orders", AckWait: 400 * time.Millisecond})
}

func (r *rig) waitUnhealthy(w *consumer.Worker, cause string) {
	r.t.Helper()
	testenv.Eventually(r.t, "Health names "+cause, func() bool {
		err := w.Health()
		return err != nil && strings.Contains(err.Error(), cause)
	})
}

func TestForeignDurableIsLeftAsItIsAndItsAckWaitIsKept(t *testing.T) {
	r := newRig(t)
	r.redeliverSoon()
	g, beats := newGate(), r.listen("$JS.ACK.>")
	r.order("o")
	r.run(each.handle(r.worker(leaseOf(time.Hour)), placeThen(g.pass)))
	for string(testenv.Receive(t, "a heartbeat", beats).Data) != "+WPI" {
		continue
	}
	g.open()
	r.wantOnce(1)
	wantEqual(t, "AckWait", r.durable("orders").Config.AckWait, 400*time.Millisecond)
}

func TestOwnDurablesFilterIsOnlyEverWidened(t *testing.T) {
	r := newRig(t)
	old := r.worker()
	consumer.Handle(old, "tasks.old", doNothing[order])
	r.run(old)
	r.waitHealthy(old)
	newer := each.handle(r.worker(leaseOf(time.Second)), place)
	r.run(newer)
	r.waitHealthy(newer)
	r.order(orderIDs(6)...)
	r.wantOnce(6)
	config := r.durable("orders").Config
	wantEqual(t, "filter", strings.Join(slices.Sorted(slices.Values(config.FilterSubjects)), " "), "tasks.old "+placeOrder)
	wantEqual(t, "AckWait", config.AckWait, time.Second)
}

func TestDurableOfAnotherConsumerIsRefused(t *testing.T) {
	r := newRig(t)
	owner := each.handle(r.worker(), place)
	r.run(owner)
	r.waitHealthy(owner)
	other := r.worker(func(cfg *consumer.Config) { cfg.Name, cfg.Durable = "billing", "orders" })
	wantError(t, each.handle(other, place).Run(r.ctx()), `belongs to the consumer "orders"`)
}

func TestOwnDurableThatIsDeletedIsMadeAgainAndRepeatsNothing(t *testing.T) {
	r := newRig(t)
	r.order("o")
	r.run(each.handle(r.worker(), place))
	r.wantOnce(1)
	must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
	r.order("p")
	r.wantOnce(2)
}

func TestForeignDurableThatIsDeletedIsReported(t *testing.T) {
	r := newRig(t)
	r.createDurable(jetstream.ConsumerConfig{Durable: "orders"})
	w := each.handle(r.worker(), place)
	r.run(w)
	r.waitHealthy(w)
	must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
	r.waitUnhealthy(w, "Semel did not create it")
	r.createDurable(jetstream.ConsumerConfig{Durable: "orders"})
	r.order("o")
	r.wantOnce(1)
}

func TestWorkQueueStreamIsEmptiedByCopiesThatStartAtOnce(t *testing.T) {
	r := newRig(t)
	must(t, r.JS.DeleteStream(r.ctx(), "TASKS"))
	r.StreamWith(jetstream.StreamConfig{
		Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: jetstream.WorkQueuePolicy,
		ConsumerLimits: jetstream.StreamConsumerLimits{MaxAckPending: 3},
	})
	r.order(orderIDs(10)...)
	for _, m := range []mode{each, group, batch} {
		r.run(m.handle(r.worker(), place))
	}
	r.wantOnce(10)
	testenv.Eventually(t, "the stream is empty", func() bool { return len(r.Messages("TASKS")) == 0 })
}
