package admin_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/outbox"
)

// send commits the messages from, …, to-1 in order, and relays them.
func (d desk) send(from, to int) {
	box, err := outbox.New(outbox.Config{Name: "shop"})
	d.must(err)
	d.must(pgx.BeginFunc(d.t.Context(), d.Pool, func(tx pgx.Tx) error {
		for i := from; i < to; i++ {
			d.must(box.Enqueue(d.t.Context(), tx, "events.placed", fmt.Sprint("k", i), i, outbox.OrderingKey("all")))
		}
		return nil
	}))
	d.relay()
}

func (d desk) relay() {
	relay, err := outbox.NewRelay(outbox.RelayConfig{Pool: d.Pool, JetStream: d.JS, Lease: 2 * time.Second, Logger: testenv.Logger(d.t)})
	d.must(err)
	defer d.Go(d.t.Context(), relay.Run)()
	d.await(0, `SELECT count(*) FROM semel.relay_unsent`)
}

// receive writes an order for each event, until the stream has no more.
func (d desk) receive() {
	config := d.Config("billing")
	config.Stream, config.Subjects, config.DisableRelay = "EVENTS", nil, true
	w := d.worker(config)
	consumer.Handle(w, "events.placed", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (int, error) {
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, '')`, task.Key)
		return 0, err
	})
	defer d.Run(d.t.Context(), w)()
	testenv.Eventually(d.t, "the backlog to go", func() bool {
		status, err := d.Status(d.t.Context())
		d.must(err)
		return len(status.Consumers) == 1 && status.Consumers[0].Backlog != nil && *status.Consumers[0].Backlog == 0
	})
}

func (d desk) whileBrokerIsDown(fn func(store string)) {
	store := d.NATS.StoreDir()
	d.NATS.Stop()
	fn(store)
	d.must(d.NATS.Start())
	testenv.Eventually(d.t, "the broker to answer", func() bool {
		ctx, cancel := context.WithTimeout(d.t.Context(), time.Second)
		defer cancel()
		_, err := d.JS.Stream(ctx, "EVENTS")
		return err == nil
	})
}

func (d desk) requireEvents(want ...int) {
	d.t.Helper()
	var got []string
	for _, m := range d.Env.Messages("EVENTS") {
		got = append(got, string(m.Data))
	}
	if !slices.Equal(got, strings.Fields(strings.Trim(fmt.Sprint(want), "[]"))) {
		d.t.Fatalf("the stream holds %v, want %v", got, want)
	}
}

var republishAll = admin.Request{Action: admin.Republish, Filter: admin.Filter{Stream: "EVENTS"}}

func TestRepublishAfterTheStoreIsPutBack(t *testing.T) {
	d := newDesk(t)
	backup := filepath.Join(t.TempDir(), "backup")
	d.send(0, 3)
	d.whileBrokerIsDown(func(store string) { d.must(os.CopyFS(backup, os.DirFS(store))) })
	d.send(3, 5)
	d.receive()
	d.send(5, 8)
	d.whileBrokerIsDown(func(store string) {
		d.must(os.RemoveAll(store))
		d.must(os.CopyFS(store, os.DirFS(backup)))
	})
	d.send(8, 9) // It takes the sequence that 3 had.
	d.requireEvents(0, 1, 2, 8)

	dry := republishAll
	dry.DryRun = true
	d.do(dry, 5, 4)
	d.require(0, `SELECT count(*) FROM semel.relay_unsent`)
	d.do(republishAll, 5, 4)
	d.relay()
	d.requireEvents(0, 1, 2, 8, 3, 4, 5, 6, 7)
	d.do(republishAll, 0, 9)

	d.receive()
	d.require(9, `SELECT count(*) FROM orders`)
	d.require(9, `SELECT count(DISTINCT key) FROM orders`)
}

func TestRepublishOutlastsQuestionsThatGetNoAnswer(t *testing.T) {
	d := newDesk(t)
	d.send(0, 120)
	d.must(d.Stream("EVENTS", "events.>").Purge(t.Context(), jetstream.WithPurgeKeep(10)))
	wire, err := wirefault.StartNATS(d.JS.Conn().ConnectedUrl())
	d.must(err)
	t.Cleanup(wire.Close)
	conn, err := nats.Connect(wire.URL(), nats.ReconnectWait(10*time.Millisecond))
	d.must(err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	d.must(err)
	d.Admin, err = admin.New(admin.Config{Pool: d.Pool, JetStream: js})
	d.must(err)

	var lost *wirefault.Fault
	request := republishAll
	request.Progress = func(done, all int) {
		if done < all { // The questions of the second batch are lost.
			lost = wire.Forget()
			go func() { <-lost.Hit(); wire.Heal() }()
		}
	}
	d.do(request, 110, 10)
	if lost.Fired() == 0 {
		t.Error("no question was lost")
	}
}

// After a purge the broker still remembers the ids, and would ack them unstored.
func TestRepublishInsideTheDuplicateWindow(t *testing.T) {
	d := newDesk(t)
	d.send(0, 2)
	d.must(d.Stream("EVENTS", "events.>").Purge(t.Context()))
	d.do(republishAll, 2, 0)
	d.relay()
	d.requireEvents(0, 1)
}

func TestRepublishToAWorkQueueIsAbsorbed(t *testing.T) {
	d := newDesk(t)
	d.must(d.JS.DeleteStream(t.Context(), "EVENTS"))
	d.StreamWith(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}, Retention: jetstream.WorkQueuePolicy})
	d.send(0, 2)
	d.receive()
	testenv.Eventually(t, "the queue to drop them", func() bool { return len(d.Env.Messages("EVENTS")) == 0 })
	d.do(republishAll, 2, 0)
	d.relay()
	d.receive()
	d.require(2, `SELECT count(*) FROM orders`)
	d.require(2, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0`)
}

// A copy is stored anew, so the watermark would not hold it.
func TestRepublishSkipsWhatAnInboxHasForgotten(t *testing.T) {
	d := newDesk(t)
	d.send(0, 1)
	d.receive()
	d.Exec(`WITH purged AS (DELETE FROM semel.task_keys RETURNING last_seen) UPDATE semel.task_consumers SET watermark = (SELECT last_seen FROM purged)`)
	d.send(1, 2)
	d.must(d.JS.DeleteStream(t.Context(), "EVENTS"))
	if skipped := d.do(republishAll, 1, 1).Targets[0]; skipped.Key != "k0" || !strings.Contains(skipped.Skipped, "purged") {
		t.Errorf("the first target is %+v", skipped)
	}
}
