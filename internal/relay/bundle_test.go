package relay_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

const bundled = `SELECT count(*) FROM semel.relay_bundled`

func wantCount(t *testing.T, r *relaytest.Rig, want int, sql string) {
	t.Helper()
	if got := r.Count(sql); got != want {
		t.Errorf("%s: got %d, want %d", sql, got, want)
	}
}

// fanOut is a worker whose tasks emit a message for each number in their payload, of that
// many bytes. A first task teaches its relay the stream, so that the next is bundled.
func fanOut(t *testing.T, r *relaytest.Rig) (w *consumer.Worker, submit func(sizes []int)) {
	t.Helper()
	r.Stream("TASKS", "tasks.>")
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "fan", Logger: testenv.Logger(t)})
	check(t, err)
	consumer.Handle(w, "tasks.fan", func(_ context.Context, _ pgx.Tx, task *consumer.Task[[]int]) (bool, error) {
		for i, size := range task.Data {
			task.Emit(fmt.Sprint(i), subject, make([]byte, size))
		}
		return true, nil
	})
	return w, func(sizes []int) {
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.fan", "first", []int{0}))
		r.Sent(childKeys("first", 1)[0])
		r.Exec(`CREATE TABLE bundles_seen (n int);
			CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS
				'BEGIN INSERT INTO public.bundles_seen VALUES (cardinality(NEW.messages)); RETURN NULL; END';
			CREATE TRIGGER see AFTER INSERT ON semel.relay_bundles FOR EACH ROW EXECUTE FUNCTION see()`)
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.fan", "many", sizes))
	}
}

func childKeys(parent string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = semel.Identity{Key: parent}.Child("fan", fmt.Sprint(i)).Key
	}
	return keys
}

func TestBundledMessagesAreKeptLikeAnyOthers(t *testing.T) {
	r := relaytest.New(t)
	w, submit := fanOut(t, r)
	r.Go(t.Context(), w.Run)
	submit(make([]int, 20))
	keys := childKeys("many", 20)
	r.Sent(keys[19])
	r.Drained()
	r.WantOnce(append(keys, childKeys("first", 1)...)...)
	wantCount(t, r, 20, `SELECT sum(n) FROM bundles_seen`)
	wantCount(t, r, 0, bundled)
	for _, msg := range r.Messages(relaytest.Stream) {
		same := r.Count(`SELECT count(*) FROM semel.relay_sent s JOIN semel.task_keys k ON k.key = s.parent AND k.finished_at = s.created_at
			WHERE s.id = $1 AND s.key = $2 AND stream_seq = $3 AND payload = coalesce($4, ''::bytea) AND s.subject = $5 AND stream = 'EVENTS' AND s.consumer = 'fan'`,
			msg.Header.Get(jetstream.MsgIDHeader), msg.Header.Get(semel.HeaderKey), msg.Sequence, msg.Data, msg.Subject)
		if same != 1 {
			t.Errorf("message %d has %d records that match it", msg.Sequence, same)
		}
	}
}

func TestBundleOfADeadWorkerIsStoredOnce(t *testing.T) {
	eachStep(t, func(t *testing.T, r *relaytest.Rig, step probe.Step) {
		w, submit := fanOut(t, r)
		keys := childKeys("many", 20)
		dead := r.Doom(w.Run, step, keys[10])
		submit(make([]int, 20))
		dead()
		wantCount(t, r, 20, `SELECT sum(n) FROM bundles_seen`)
		r.OutlastWindow()
		r.Exec(`UPDATE semel.relay_bundles SET due_at = now(); UPDATE semel.relay_outbox SET due_at = now()`)
		r.Relay(outbox.RelayConfig{})
		r.Drained()
		r.WantOnce(append(keys, childKeys("first", 1)...)...)
		r.WantUnverified(0)
	})
}

func TestOneRefusedMessageOfABundleIsStuckAlone(t *testing.T) {
	t.Parallel()
	for name, refused := range map[string]int{"the first": 0, "another": 7} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			recreate(t, r, func(c *jetstream.StreamConfig) { c.MaxMsgSize = 1000 })
			w, submit := fanOut(t, r)
			r.Go(t.Context(), w.Run)
			sizes, keys := make([]int, 20), childKeys("many", 20)
			sizes[refused] = 2000
			submit(sizes)
			r.Stuck(keys[refused], string(schema.ReasonTooLarge))
			wantCount(t, r, 20, `SELECT sum(n) FROM bundles_seen`)
			wantCount(t, r, 1, `SELECT count(*) FROM semel.relay_outbox`)
			wantCount(t, r, 20, `SELECT count(*) FROM semel.relay_sent`)
			wantCount(t, r, 0, bundled)
		})
	}
}

func TestBundleThatWasTakenOverIsStillMarkedSent(t *testing.T) {
	r := relaytest.New(t)
	rows := r.LeaveBundle(relaytest.Keys("k", 10), 10, time.Hour)
	db, err := pg.New(r.Pool, "")
	check(t, err)
	r.Exec(`UPDATE semel.relay_bundles SET due_at = now()`)
	offer, err := relay.OfferOutgoing(t.Context(), db, relay.OfferRequest{Limit: 100, Lease: time.Minute, Cursor: new(pg.Cursor), BundleCursor: new(pg.Cursor), Floors: new(relay.LineFloors)})
	check(t, err)
	check(t, offer.Claim(t.Context(), time.Minute))
	wantCount(t, r, 10, `SELECT count(*) FROM semel.relay_outbox`)
	sent := make([]relay.Sent, len(rows))
	for i, row := range rows {
		sent[i] = relay.Sent{Row: row, Stream: relaytest.Stream, Sequence: uint64(i + 1)}
	}
	_, err = relay.SettleOutgoing(t.Context(), db, sent, nil)
	check(t, err)
	wantCount(t, r, 0, `SELECT count(*) FROM semel.relay_outbox`)
	wantCount(t, r, 10, `SELECT count(DISTINCT id) FROM semel.relay_sent`)
}

func TestBundleIsLeftToItsWorkerUntilItsClaimLapses(t *testing.T) {
	r := relaytest.New(t)
	live, lapsed := relaytest.Keys("live", 10), make([]string, 0, 400)
	r.LeaveBundle(live, 0, time.Hour)
	for i := range 40 { // More than one round takes apart.
		keys := relaytest.Keys(fmt.Sprint("lapsed-", i, "-"), 10)
		r.LeaveBundle(keys, 0, 0)
		lapsed = append(lapsed, keys...)
	}
	r.Relay(outbox.RelayConfig{})
	r.Sent(lapsed[len(lapsed)-1])
	testenv.Eventually(t, "the lapsed bundles to be sent", func() bool { return r.Count(`SELECT count(*) FROM semel.relay_sent`) == len(lapsed) })
	wantCount(t, r, len(live), bundled)
	r.Exec(`DELETE FROM semel.relay_bundles`) // WantOnce waits for every bundle.
	r.WantOnce(lapsed...)
}

func TestOperatorsSeeBundledMessages(t *testing.T) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 10)
	r.LeaveBundle(keys, 0, 0)
	a, err := admin.New(admin.Config{Pool: r.Pool})
	check(t, err)

	status, err := a.Status(t.Context())
	check(t, err)
	if status.Outbox.Unsent.Count != 10 {
		t.Errorf("status counts %d unsent messages", status.Outbox.Unsent.Count)
	}
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	check(t, err)
	state, err := client.State(t.Context(), keys[5])
	check(t, err)
	if !state.Unfinished {
		t.Errorf("the state is %+v", state)
	}
	if _, err := a.Erase(t.Context(), admin.EraseRequest{Key: keys[5], Actor: "test"}); !errors.Is(err, admin.ErrUnfinished) {
		t.Errorf("erasing gives %v", err)
	}

	// Behind a pile of stuck messages on its subject, it counts as stuck too.
	r.Enqueue(subject, relaytest.Keys("stuck", 100))
	r.Exec(`UPDATE semel.relay_outbox SET reason = 'refused', blocks_subject = true WHERE key LIKE 'stuck%'`)
	result, err := a.Do(t.Context(), admin.Request{Action: admin.Drop, Filter: admin.Filter{Key: keys[5]}, Actor: "test"})
	check(t, err)
	if result.Applied != 1 {
		t.Fatalf("dropping gives %+v", result)
	}
	r.Exec(`DELETE FROM semel.relay_outbox WHERE key LIKE 'stuck%'`)
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	r.WantOnce(append(keys[:5], keys[6:]...)...)
}
