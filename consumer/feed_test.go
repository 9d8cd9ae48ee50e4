package consumer_test

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestSilentConnectionToNATSIsReplaced(t *testing.T) {
	r := newRig(t)
	proxy, throughProxy := r.natsProxy()
	w := each.handle(r.worker(throughProxy, leaseOf(2*time.Second), func(cfg *consumer.Config) { cfg.DisableRelay = true }), place)
	r.run(w)
	r.waitHealthy(w)
	silence := proxy.SilenceOpen()
	r.order("o")
	r.waitCount(1, `SELECT count(*) FROM orders`)
	r.waitHealthy(w)
	if silence.Fired() == 0 {
		t.Error("no connection was silenced")
	}
}

func TestConnectionToNATSThatIsSilentAtTheStartIsReplaced(t *testing.T) {
	r := newRig(t)
	proxy, throughProxy := r.natsProxy()
	w := each.handle(r.worker(throughProxy, leaseOf(2*time.Second)), place)
	r.order("o")
	silence := proxy.SilenceOpen()
	r.run(w)
	r.waitCount(1, `SELECT count(*) FROM orders`)
	r.waitHealthy(w)
	if silence.Fired() == 0 {
		t.Error("no connection was silenced")
	}
}

func TestHealthNamesAMissingPermission(t *testing.T) {
	t.Parallel()
	for cause, denied := range map[string]string{"may not pull": "$JS.API.CONSUMER.MSG.NEXT.>", "may not ack": "$JS.ACK.>"} {
		t.Run(cause, func(t *testing.T) {
			r := newRig(t, func(o *devservers.Options) {
				o.NATS.Configure = func(o *server.Options) {
					limited := &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{denied}}}
					o.Users, o.NoAuthUser = []*server.User{{Username: "all"}, {Username: "worker", Password: "p", Permissions: limited}}, "all"
				}
			})
			quietly := nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})
			_, js := testenv.Connect(t, r.NATS.URL(), nats.UserInfo("worker", "p"), quietly)
			w := each.handle(r.worker(func(cfg *consumer.Config) { cfg.JetStream = js }), place)
			r.order("o")
			r.run(w)
			r.waitUnhealthy(w, cause)
			sent := js.Conn().Stats().OutMsgs
			testenv.Eventually(t, "the worker has tried again", func() bool {
				wantError(t, w.Health(), cause)
				return js.Conn().Stats().OutMsgs > sent+3
			})
		})
	}
}

func TestReplyGoesToTheConnectionsOwnInboxPrefix(t *testing.T) {
	r := newRig(t)
	_, r.JS = testenv.Connect(t, r.NATS.URL(), nats.CustomInboxPrefix("_SHOP"))
	r.run(each.handle(r.worker(), place))
	got, err := r.ask("o", order{ID: "o"})
	must(t, err)
	wantEqual(t, "the result", got.ID, "o")
}

func TestWorkerRunsOnAStreamThatImposesAnInactiveThreshold(t *testing.T) {
	r := newRig(t)
	r.StreamWith(jetstream.StreamConfig{
		Name: "TASKS", Subjects: []string{"tasks.>"}, ConsumerLimits: jetstream.StreamConsumerLimits{InactiveThreshold: time.Hour},
	})
	r.order("o")
	r.run(each.handle(r.worker(), place))
	r.wantOnce(1)
}

func TestLongTasksThatCameWithAPullForGroupsAreLeftToOtherCopies(t *testing.T) {
	r := newRig(t)
	const copies, lanes, tasks = 4, 2, 40
	grouping, working := newGate(), newGate()
	start := func() {
		w := group.handle(r.worker(concurrencyOf(lanes), leaseOf(time.Hour)), grouping.pass)
		consumer.HandleLong(w, "tasks.slow", func(ctx context.Context, _ *consumer.LongTask[order]) (struct{}, error) {
			return struct{}{}, working.pass(ctx, nil, nil)
		})
		r.run(w)
	}
	r.order("first", "second") // They fill the first pull, so the next is sized for groups.
	for _, id := range orderIDs(tasks) {
		r.submit("tasks.slow", id, order{})
	}
	start()
	grouping.waitEntered(t, 1)
	grouping.open()
	working.waitEntered(t, lanes)
	for range copies - 1 {
		start()
	}
	working.waitEntered(t, copies*lanes)
	working.open()
	r.waitCount(tasks+2, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	r.wantNoAttemptSpent()
}

func TestFreshTasksShareTheLanesWithDueOnes(t *testing.T) {
	r := newRig(t)
	const snoozers, fresh = 24, 40
	var runs atomic.Int32
	w := each.handle(r.worker(concurrencyOf(4)), place)
	consumer.HandleLong(w, "tasks.poll", func(context.Context, *consumer.LongTask[order]) (struct{}, error) {
		runs.Add(1)
		time.Sleep(100 * time.Millisecond)
		return struct{}{}, semel.Snooze(time.Millisecond)
	})
	for i := range snoozers {
		r.submit("tasks.poll", fmt.Sprint("poll", i), order{})
	}
	r.run(w)
	r.waitAcked()
	r.order(orderIDs(fresh)...)
	before := runs.Load()
	r.waitCount(fresh, `SELECT count(*) FROM orders`)
	if meanwhile := runs.Load() - before; meanwhile > 3*fresh {
		t.Errorf("%d due tasks ran while %d fresh ones did", meanwhile, fresh)
	}
	after := runs.Load()
	testenv.Eventually(t, "due tasks go on", func() bool { return runs.Load() > after+snoozers })
}

func TestConcurrencyMayBeAsLargeAsAnInt(t *testing.T) {
	r := newRig(t)
	r.order(orderIDs(3)...)
	r.run(each.handle(r.worker(concurrencyOf(math.MaxInt), func(cfg *consumer.Config) { cfg.Fair = true }), place))
	r.waitCount(3, `SELECT count(*) FROM orders`)
}
