package recovery_test

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
)

// run has a worker take n more orders, after which there are total.
func (r *rig) run(prefix string, n, total int) {
	r.t.Helper()
	stop := r.start(nil)
	r.submit("tasks.short", prefix, n)
	r.awaitOrders(total)
	stop()
}

func (r *rig) wantRewindTo(sequence uint64) {
	r.t.Helper()
	if from := r.recover().From; from != sequence {
		r.t.Fatalf("rewound to %d, want %d", from, sequence)
	}
}

func TestBackupFromJustAfterARecoveryLosesNothing(t *testing.T) {
	r := newRig(t)
	r.lose("tasks.short", 3, nil)
	r.wantRewindTo(2)
	restore := r.backUp() // It lacks the three orders, which the durable had once acked.
	r.run("new", 1, 5)
	restore()
	r.wantRewindTo(2)
	r.run("", 0, 5)
}

func TestDurableThatWasMadeAgainCanGoFurtherBack(t *testing.T) {
	r := newRig(t)
	_, err := r.JS.CreateConsumer(t.Context(), "TASKS", jetstream.ConsumerConfig{Durable: "shop", DeliverPolicy: jetstream.DeliverNewPolicy})
	check(t, err)
	r.run("a", 1, 1)
	restoreOlder := r.backUp()
	r.run("b", 2, 3)
	restoreNewer := r.backUp()
	r.run("c", 1, 4)
	restoreNewer()
	r.wantRewindTo(4)
	restoreOlder()
	r.wantRewindTo(2)
	r.run("", 0, 4)
}

func TestRecoverSkipsNothingOfAStreamThatWasMadeAnew(t *testing.T) {
	r := newRig(t)
	r.lose("tasks.short", 1, nil)
	r.run("noticed", 1, 2)
	check(t, r.JS.DeleteStream(t.Context(), "TASKS"))
	r.Stream("TASKS", "tasks.>")
	_, err := r.JS.CreateConsumer(t.Context(), "TASKS", jetstream.ConsumerConfig{Durable: "shop"})
	check(t, err)
	r.submit("tasks.short", "new", 2)
	if got := r.recover(); got.From != 0 || !strings.Contains(got.Shortfall, "made anew") {
		t.Fatalf("recovered %+v", got)
	}
	r.run("", 0, 4)
}
