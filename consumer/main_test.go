package consumer_test

import (
	"context"
	"errors"
	"flag"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	if spec := os.Getenv(childVariable); spec != "" {
		childMain(spec)
	}
	// These tests mostly wait for timers, so cores are not their limit.
	_ = flag.Set("test.parallel", "8") // The command line is parsed later, and wins.
	testenv.Main(m)
}

// rig is a migrated database with a table of orders that has no unique
// constraint, and the streams TASKS and EVENTS.
type rig struct {
	*testenv.Env
	t *testing.T
}

// newRig also makes the test parallel.
func newRig(t *testing.T, options ...testenv.Option) *rig {
	t.Helper()
	t.Parallel()
	return rigOn(t, testenv.NewMigrated(t, options...))
}

func rigOn(t *testing.T, env *testenv.Env) *rig {
	t.Helper()
	env.Exec(`CREATE TABLE orders (id text NOT NULL, scope text NOT NULL DEFAULT '', attempt int NOT NULL DEFAULT 0,
		tx xid8 NOT NULL DEFAULT pg_current_xact_id())`)
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Duplicates: 100 * time.Millisecond})
	env.StreamWith(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}, Duplicates: 100 * time.Millisecond})
	return &rig{Env: env, t: t}
}

// config is for the consumer "orders", with short waits. Its IdleTimeout is
// long, so that a test may stop a handler in its transaction.
func (r *rig) config() consumer.Config {
	return consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "orders", Logger: testenv.Logger(r.t),
		Lease: testenv.Lease, IdleTimeout: testenv.Timeout, MinBackoff: 10 * time.Millisecond, MaxBackoff: 50 * time.Millisecond,
		Effects: []effect.Declared{new(longBank).blind()},
	}
}

// worker makes a Worker from config, as the edits change it.
func (r *rig) worker(edits ...func(*consumer.Config)) *consumer.Worker {
	r.t.Helper()
	cfg := r.config()
	for _, edit := range edits {
		edit(&cfg)
	}
	w, err := consumer.New(cfg)
	must(r.t, err)
	return w
}

// run runs w until stop is called or the test ends. An error from Run fails the test.
func (r *rig) run(w *consumer.Worker) (stop func()) { return r.runIn(context.Background(), w) }

// runIn is run under a context that may carry a probe.
func (r *rig) runIn(ctx context.Context, w *consumer.Worker) (stop func()) { return r.Go(ctx, w.Run) }

func (r *rig) submit(subject, key string, payload any) {
	r.t.Helper()
	must(r.t, consumer.Submit(r.ctx(), r.JS, subject, key, payload))
}

// publish stores a message exactly as it is given.
func (r *rig) publish(subject string, header nats.Header, data string) {
	r.t.Helper()
	_, err := r.JS.PublishMsg(r.ctx(), &nats.Msg{Subject: subject, Header: header, Data: []byte(data)})
	must(r.t, err)
}

func keyed(key string) nats.Header { return nats.Header{semel.HeaderKey: {key}} }

// ctx ends after testenv.Timeout, or with the test.
func (r *rig) ctx() context.Context {
	ctx, cancel := context.WithTimeout(r.t.Context(), testenv.Timeout)
	r.t.Cleanup(cancel)
	return ctx
}

// durable is the state of a durable on TASKS, or nil if it cannot be had now.
func (r *rig) durable(name string) *jetstream.ConsumerInfo {
	durable, err := r.JS.Consumer(r.t.Context(), "TASKS", name)
	if err != nil {
		return nil
	}
	return durable.CachedInfo()
}

// waitAcked waits until the durable "orders" has acked every message.
func (r *rig) waitAcked() {
	r.t.Helper()
	testenv.Eventually(r.t, "every message is acked", func() bool {
		empty, _ := broker.Drained(r.t.Context(), r.JS, "TASKS", "orders")
		return empty
	})
}

// waitIdle waits until all is acked, no task is running or retrying, and the
// outbox is empty.
func (r *rig) waitIdle() {
	r.t.Helper()
	r.waitAcked()
	r.waitCount(0, `SELECT (SELECT count(*) FROM semel.task_pending WHERE due_at IS NOT NULL) + (SELECT count(*) FROM semel.relay_unsent)`)
}

func (r *rig) waitCount(want int, sql string, args ...any) {
	r.t.Helper()
	testenv.Eventually(r.t, sql, func() bool { return r.Count(sql, args...) == want })
}

func (r *rig) wantCount(want int, sql string, args ...any) {
	r.t.Helper()
	if got := r.Count(sql, args...); got != want {
		r.t.Errorf("%s %v: got %d, want %d", sql, args, got, want)
	}
}

// parked is a row of pending.
type parked struct {
	Reason, Error string
	Attempts      int
	Payload       []byte
}

// waitParked waits for the task with this key to be in the given state.
func (r *rig) waitParked(key, state string) (p parked) {
	r.t.Helper()
	testenv.Eventually(r.t, "the task "+key+" is "+state, func() bool {
		err := r.Pool.QueryRow(r.t.Context(), `SELECT reason, error, attempts, payload FROM semel.task_pending WHERE key = $1 AND state = $2`,
			key, state).Scan(&p.Reason, &p.Error, &p.Attempts, &p.Payload)
		if !errors.Is(err, pgx.ErrNoRows) {
			must(r.t, err)
		}
		return err == nil
	})
	return p
}

var must = testenv.Must
