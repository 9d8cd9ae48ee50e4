package relay_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func newWorker(t *testing.T, r *relaytest.Rig, cfg consumer.Config) *consumer.Worker {
	t.Helper()
	cfg.Pool, cfg.JetStream, cfg.Logger = r.Pool, r.JS, testenv.Logger(t)
	w, err := consumer.New(cfg)
	check(t, err)
	return w
}

func TestHandoffInADeadWorkersLogIsStoredOnce(t *testing.T) {
	eachStep(t, func(t *testing.T, r *relaytest.Rig, step probe.Step) {
		r.Stream("TASKS", "tasks.>")
		w := newWorker(t, r, consumer.Config{Stream: "TASKS", Name: "shop"})
		consumer.Handle(w, "tasks.a", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
			task.Handoff("next", subject, 1)
			return 0, nil
		})
		dead := r.Doom(w.Run, step, "doomed")
		r.AwaitLog()
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.a", "first", 1)) // It teaches the relay the stream.
		r.Sent("first")
		fill(t, r, 3)
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.a", "doomed", 1))
		dead()
		if r.Count(`SELECT count(*) FROM semel.relay_logged WHERE key = 'doomed'`) != 1 {
			t.Fatal("the message is not in a log")
		}
		r.Lapse()
		r.OutlastWindow()
		r.Relay(outbox.RelayConfig{})
		r.WantOnce("first", "doomed")
		r.WantUnverified(0)
	})
}

func TestSecondCopyFromAWorkQueueIsAbsorbedDownstream(t *testing.T) {
	r := relaytest.New(t)
	recreate(t, r, func(c *jetstream.StreamConfig) { workQueue(c); c.Duplicates = 8 * time.Hour })
	r.Exec(`CREATE TABLE shipments (key text)`)
	consume := func(sequence uint64) {
		w := newWorker(t, r, consumer.Config{Stream: relaytest.Stream, Name: "shipping", DisableRelay: true})
		consumer.Handle(w, subject, func(ctx context.Context, tx pgx.Tx, task *consumer.Task[string]) (int, error) {
			_, err := tx.Exec(ctx, `INSERT INTO shipments VALUES ($1)`, task.Key)
			return 0, err
		})
		defer r.Go(t.Context(), w.Run)()
		testenv.Eventually(t, "the queue to empty", func() bool {
			state := events(t, r).CachedInfo().State
			return state.LastSeq == sequence && state.Msgs == 0
		})
	}
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.AfterPublish, "k")
	consume(1)
	r.NATS.Stop() // The broker forgets the ids of messages that it no longer has.
	check(t, r.NATS.Start())
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	r.WantUnverified(1)
	consume(2)
	if n := r.Count(`SELECT count(*) FROM shipments`); n != 1 {
		t.Errorf("%d shipments, want 1", n)
	}
}
