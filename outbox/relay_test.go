package outbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

func TestRowThatCommitsLateIsNotSkipped(t *testing.T) {
	r, ctx := relaytest.New(t), t.Context()
	r.Relay(outbox.RelayConfig{})
	tx, err := r.Pool.Begin(ctx)
	check(t, err)
	defer tx.Rollback(ctx)
	check(t, r.Box.Enqueue(ctx, tx, subject, "first", 1))
	r.Enqueue(subject, []string{"second"})
	r.WantOnce("second")
	check(t, tx.Commit(ctx))
	r.WantOnce("first", "second")
}

func TestManyRelaysPublishEachMessageOnce(t *testing.T) {
	r := relaytest.New(t)
	var published sync.Map
	ctx := probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.AfterPublish {
			if _, again := published.LoadOrStore(e.Identity.Key, true); again {
				t.Errorf("%s was published twice", e.Identity.Key)
			}
		}
	})
	for range 4 {
		r.Go(ctx, r.NewRelay(outbox.RelayConfig{Poll: 5 * time.Millisecond}).Run)
	}
	var all []string
	for i := range 20 {
		keys := relaytest.Keys(fmt.Sprint(i), 20)
		r.Enqueue(subject, keys)
		all = append(all, keys...)
	}
	r.WantOnce(all...)
}

func TestBacklogOfMoreBytesThanABatchDrainsWithoutPolling(t *testing.T) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 20)
	for _, key := range keys {
		r.Commit(func(tx pgx.Tx) error { return r.Box.Enqueue(t.Context(), tx, subject, key, make([]byte, 1_000_000)) })
	}
	r.Relay(outbox.RelayConfig{Poll: time.Hour})
	r.Drained()
	stream, err := r.JS.Stream(t.Context(), relaytest.Stream)
	check(t, err)
	if got := stream.CachedInfo().State.Msgs; got != 20 {
		t.Errorf("%d messages are stored, want 20", got)
	}
}

func TestWakeSparesThePoll(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"first"})
	relay := r.Relay(outbox.RelayConfig{Poll: time.Hour, Lease: time.Hour})
	r.Drained()
	r.Enqueue(subject, []string{"second"}, outbox.Delay(time.Hour))
	r.Exec(`UPDATE semel.relay_outbox SET due_at = now() - interval '1 min', not_before = now() - interval '1 min'`) // As from a slow transaction.
	relay.Wake()
	r.WantOnce("first", "second")
}

func TestStoppingSendsWhatWasCommittedLast(t *testing.T) {
	r := relaytest.New(t)
	relay := r.NewRelay(outbox.RelayConfig{Poll: time.Hour, Lease: time.Hour})
	if relay.Health() == nil {
		t.Error("healthy before Run")
	}
	r.Enqueue(subject, []string{"first"})
	stop := r.Go(t.Context(), relay.Run)
	r.Drained()
	check(t, relay.Health())
	if err := relay.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "already running") {
		t.Errorf("a second Run gave %v", err)
	}
	r.Enqueue(subject, []string{"last"})
	stop()
	if n := r.Count(`SELECT count(*) FROM semel.relay_sent`); n != 2 || relay.Health() == nil {
		t.Errorf("after Run, %d messages are sent and Health is %v", n, relay.Health())
	}
}

func TestPurgingDeletesOnlySentMessagesThatAreOld(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"delayed"}, outbox.Delay(time.Hour))
	r.Enqueue("nowhere", []string{"stuck"})
	r.Exec(`UPDATE semel.relay_outbox SET created_at = now() - interval '1 year'`)
	r.Exec(`INSERT INTO semel.relay_outbox_sent (id, seq, created_at, sent_at, stream_seq, unverified, stream, consumer, scope, key, hop, parent, subject, envelope, payload)
		SELECT gen_random_uuid(), n, now() - interval '1 year', CASE WHEN n = 0 THEN now() + interval '1 day' ELSE now() - interval '1 year' END,
			n, false, 'S', '', '', 'old-' || n, '', '', 's', '', '' FROM generate_series(0, 2500) n`)
	r.Relay(outbox.RelayConfig{KeepSent: time.Millisecond})
	keys := relaytest.Keys("k", 100)
	for _, key := range keys { // These race the purge.
		r.Enqueue(subject, []string{key})
	}
	testenv.Eventually(t, "the purge", func() bool {
		return r.Count(`SELECT (SELECT count(*) FROM semel.relay_sent WHERE key <> 'old-0') + (SELECT count(*) FROM semel.relay_outbox WHERE key LIKE 'k-%')`) == 0
	})
	if r.Count(`SELECT count(*) FROM semel.relay_sent`) != 1 {
		t.Error("a message was purged by the time it was written, not the time it was sent")
	}
	r.Stream("NOWHERE", "nowhere")
	r.Exec(`UPDATE semel.relay_outbox SET due_at = now(), not_before = now() WHERE token IS NULL`)
	r.WantOnce(append(keys, "delayed")...)
	if len(r.Messages("NOWHERE")) != 1 {
		t.Error("the stuck message is lost")
	}
}

func TestSendingAfterTheHandlerReturnedFails(t *testing.T) {
	r, ctx := relaytest.New(t), t.Context()
	r.Stream("TASKS", "tasks.>")
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "shop", Logger: testenv.Logger(t)})
	check(t, err)
	late := make(chan func(), 1)
	consumer.Handle(w, "tasks.a", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (int, error) {
		late <- func() {
			if err := r.Box.Enqueue(context.WithoutCancel(ctx), tx, subject, "late", 1); err == nil {
				t.Error("Enqueue succeeded")
			}
			if key := task.Emit("late", subject, 1); key != "" {
				t.Errorf("Emit returned %q", key)
			}
		}
		return 0, r.Box.Enqueue(ctx, tx, subject, "in time", 1)
	})
	r.Go(ctx, w.Run)
	check(t, consumer.Submit(ctx, r.JS, "tasks.a", "k", 1))
	r.Sent("in time")
	testenv.Receive(t, "the handler", late)()
	r.WantOnce("in time")
}

func TestRelayKeepsToItsSchema(t *testing.T) {
	r := relaytest.New(t)
	check(t, migrations.Up(t.Context(), r.Pool, "Other-1"))
	other, err := outbox.New(outbox.Config{Name: "shop", Schema: "Other-1"})
	check(t, err)
	r.Enqueue(subject, []string{"default"})
	r.Commit(func(tx pgx.Tx) error { return other.Enqueue(t.Context(), tx, subject, "other", 1) })
	r.Relay(outbox.RelayConfig{Schema: "Other-1"})
	testenv.Eventually(t, "the other schema's message", func() bool { return r.Count(`SELECT count(*) FROM "Other-1".relay_sent`) == 1 })
	if got := r.Stored(); len(got) != 1 || got[0] != "other" {
		t.Errorf("stored %v", got)
	}
}

func TestEveryQueryModeWorks(t *testing.T) {
	r := relaytest.New(t)
	var all []string
	for _, mode := range []string{"cache_describe", "describe_exec", "exec", "simple_protocol"} {
		r.Pool = testenv.Pool(t, r.DatabaseURL+"&default_query_exec_mode="+mode+"&default_transaction_isolation=serializable")
		keys := relaytest.Keys(mode, 3)
		r.Enqueue(subject, keys, outbox.OrderingKey(`a'"{,}`))
		r.Crash(probe.AfterPublish, keys[0])
		stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{}).Run)
		all = append(all, keys...)
		r.Sent(keys[2])
		stop()
	}
	r.WantOnce(all...)
}

func TestStreamCanRepublishIntoAnother(t *testing.T) {
	r := relaytest.New(t)
	config := relaytest.Events()
	config.Name, config.Subjects, config.RePublish = "FIRST", []string{"first.>"}, &jetstream.RePublish{Source: "first.>", Destination: "events.>"}
	r.StreamWith(config)
	r.Enqueue("first.a", []string{"k"})
	r.Relay(outbox.RelayConfig{})
	testenv.Eventually(t, "the copy", func() bool { return len(r.Stored()) == 1 })
}

func TestRelayRefusesWhatWaitingCannotMend(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	for cause, cfg := range map[string]outbox.RelayConfig{
		"Config.Pool":      {JetStream: env.JS},
		"Config.JetStream": {Pool: env.Pool},
		"Config.Lease":     {Pool: env.Pool, JetStream: env.JS, Lease: time.Millisecond},
		"Config.Poll":      {Pool: env.Pool, JetStream: env.JS, Poll: -1},
		"schema name":      {Pool: env.Pool, JetStream: env.JS, Schema: "a.b"},
		"migrations.Up":    {Pool: env.Pool, JetStream: env.JS},
	} {
		relay, err := outbox.NewRelay(cfg)
		if err == nil {
			err = relay.Run(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error about %s", err, cause)
		}
	}
}
