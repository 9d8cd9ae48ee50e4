package consumer_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func concurrencyOf(n int) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.Concurrency = n }
}

func (r *rig) ownPool(edit func(*pgxpool.Config)) func(*consumer.Config) {
	config := r.Pool.Config()
	edit(config)
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	must(r.t, err)
	r.t.Cleanup(pool.Close)
	return func(cfg *consumer.Config) { cfg.Pool = pool }
}

func TestConcurrencyBoundsMessagesAndRetriesTogether(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		var running atomic.Int32
		r.order(orderIDs(20)...)
		r.run(m.handle(r.worker(concurrencyOf(2)), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			defer running.Add(-1)
			if n := running.Add(1); n > 2 {
				t.Errorf("%d handlers run at once", n)
			}
			if err := executing(`SELECT pg_sleep(0.005)`)(ctx, tx, task); err != nil || task.Attempt > 1 {
				return err
			}
			return errBroken
		})))
		r.wantOnce(20)
	})
}

func TestSlowTasksAreSharedAndNeverRedelivered(t *testing.T) {
	r := newRig(t)
	const lease = 6 * time.Second // long enough for a loaded machine to send a heartbeat in time
	r.order(orderIDs(10)...)
	beats := r.listen("$JS.ACK.>")
	gates := []*gate{newGate(), newGate()}
	for _, g := range gates {
		r.run(each.handle(r.worker(concurrencyOf(2), leaseOf(lease)), placeThen(g.pass)))
		g.waitEntered(t, 2)
	}
	// Each copy has two running. It pulls one more if its look for due tasks found no free lane.
	if left := r.durable("orders").NumPending; left < 4 {
		t.Errorf("%d messages are left in the stream, want 4 to 6", left)
	}
	// A third copy with idle lanes would get whatever timed out.
	r.run(each.handle(r.worker(leaseOf(lease)), place))
	for start := time.Now(); time.Since(start) < lease*5/4; {
		testenv.Receive(t, "a heartbeat", beats)
	}
	for _, g := range gates {
		g.open()
	}
	r.wantOnce(10)
	wantEqual(t, "deliveries", r.durable("orders").Delivered.Consumer, 10)
}

func TestParkedTasksFillNoAckSlots(t *testing.T) {
	r := newRig(t)
	r.createDurable(jetstream.ConsumerConfig{Durable: "orders", MaxAckPending: 5, MaxRequestBatch: 2, MaxRequestExpires: time.Second})
	r.order(orderIDs(6)...)
	r.run(each.handle(r.worker(), placeThen(func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		if task.Key == "o5" {
			return nil
		}
		return semel.RetryAfter(time.Hour, errBroken)
	})))
	r.waitAcked()
	r.wantCount(1, `SELECT count(*) FROM orders`)
	r.wantCount(5, `SELECT count(*) FROM semel.task_pending WHERE state = 'retrying'`)
}

func TestPoolOfOneConnectionIsEnough(t *testing.T) {
	r := newRig(t)
	small := r.ownPool(func(config *pgxpool.Config) { config.MaxConns = 1 })
	r.order(orderIDs(10)...)
	r.run(each.handle(r.worker(small), placeThen(func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		if task.Attempt == 1 {
			return errBroken
		}
		return nil
	})))
	r.wantOnce(10)
}

// stopAndWait starts to stop w, and returns once it takes no more tasks.
func stopAndWait(t *testing.T, w *consumer.Worker, stop func()) {
	go stop()
	testenv.Eventually(t, "the worker drains", func() bool { return w.Health() != nil })
}

func TestDrainFinishesRunningTasksAndPublishesTheirEvents(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		g := newGate()
		w := m.handle(r.worker(concurrencyOf(1), leaseOf(time.Hour)), placeThen(g.pass))
		wantError(t, w.Health(), "not running")
		r.order(orderIDs(5)...)
		stop := r.run(w)
		g.waitEntered(t, 1)
		r.waitHealthy(w)
		r.waitDelivered(map[mode]uint64{each: 1, group: 5, batch: 5}[m])
		stopAndWait(t, w, stop)
		g.open()
		stop()
		done := int(g.entered.Load())
		r.wantCount(done, `SELECT count(*) FROM orders`)
		wantEqual(t, "events when Run returns", len(r.Messages("EVENTS")), done)

		// What had not started was given back, and need not wait for the lease.
		r.run(m.handle(r.worker(leaseOf(time.Hour)), place))
		r.wantOnce(5)
		r.wantCount(0, `SELECT sum(duplicates) FROM semel.task_keys`)
	})
}

func (r *rig) waitDelivered(n uint64) {
	r.t.Helper()
	testenv.Eventually(r.t, "messages are delivered", func() bool {
		info := r.durable("orders")
		return info != nil && info.Delivered.Consumer >= n
	})
}

func TestDrainTimeoutCancelsHandlersAndSpendsNoAttempt(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		g := newGate()
		r.order(orderIDs(4)...)
		stop := r.run(m.handle(r.worker(attemptsOf(1), m.together(4), func(cfg *consumer.Config) { cfg.DrainTimeout = 10 * time.Millisecond }),
			placeThen(only("o2", g.pass))))
		g.waitEntered(t, 1)
		stop()
		r.wantCount(0, `SELECT count(*) FROM orders WHERE id = 'o2'`)
		r.run(m.handle(r.worker(attemptsOf(1)), place))
		r.wantOnce(4)
		r.wantNoAttemptSpent()
	})
}

func TestNewNamesTheBadSetting(t *testing.T) {
	r := newRig(t)
	for want, edit := range map[string]func(*consumer.Config){
		"Pool":         func(cfg *consumer.Config) { cfg.Pool = nil },
		"JetStream":    func(cfg *consumer.Config) { cfg.JetStream = nil },
		"Name":         func(cfg *consumer.Config) { cfg.Name = "" },
		"Stream":       func(cfg *consumer.Config) { cfg.Stream = "a.b" },
		"Durable":      func(cfg *consumer.Config) { cfg.Durable = "a b" },
		"Subjects":     func(cfg *consumer.Config) { cfg.Subjects = []string{"a..b"} },
		"Lease":        leaseOf(time.Millisecond),
		"Concurrency":  concurrencyOf(-1),
		"MaxAttempts":  attemptsOf(-1),
		"MaxBackoff":   func(cfg *consumer.Config) { cfg.MinBackoff = time.Hour },
		"DrainTimeout": func(cfg *consumer.Config) { cfg.DrainTimeout = -1 },
		"Isolation":    func(cfg *consumer.Config) { cfg.Isolation = "serializable; DROP TABLE orders" },
	} {
		cfg := r.config()
		edit(&cfg)
		_, err := consumer.New(cfg)
		wantError(t, err, want)
	}
}

func TestRunRefusesWhatWaitingCannotMend(t *testing.T) {
	r := newRig(t)
	handled := func(edit func(*consumer.Config)) *consumer.Worker { return each.handle(r.worker(edit), place) }
	with := func(m mode, option consumer.Option) *consumer.Worker { return m.handle(r.worker(), place, option) }
	conn, js := testenv.Connect(t, r.NATS.URL())
	closed := handled(func(cfg *consumer.Config) { cfg.JetStream = js })
	conn.Close()
	for want, w := range map[string]*consumer.Worker{
		"no handler":         r.worker(),
		"twice":              each.handle(each.handle(r.worker(), place), place),
		"BatchSize is for":   with(each, consumer.BatchSize(2)),
		"GroupCommit is for": with(batch, consumer.GroupCommit(2)),
		"from 1 to 10000":    with(each, consumer.GroupCommit(0)),
		"negative":           with(each, consumer.Timeout(-1)),
		"codec is nil":       with(each, consumer.WithCodec(nil)),
		"does not cover":     handled(func(cfg *consumer.Config) { cfg.Subjects = []string{"tasks.other"} }),
		"migrat":             handled(func(cfg *consumer.Config) { cfg.Schema = "absent" }),
		"stream not found":   handled(func(cfg *consumer.Config) { cfg.Stream = "ABSENT" }),
		"closed for good":    closed,
	} {
		wantError(t, w.Run(r.ctx()), want)
	}
	w := each.handle(r.worker(), place)
	r.run(w)
	r.waitHealthy(w)
	wantError(t, w.Run(r.ctx()), "called once")
}

func TestRunReturnsWhenItsConnectionClosesForGood(t *testing.T) {
	r := newRig(t)
	conn, js := testenv.Connect(t, r.NATS.URL())
	w, ended := each.handle(r.worker(func(cfg *consumer.Config) { cfg.JetStream = js }), place), make(chan error, 1)
	go func() { ended <- w.Run(r.ctx()) }()
	r.waitHealthy(w)
	conn.Close()
	err := testenv.Receive(t, "Run returns", ended)
	wantError(t, err, "MaxReconnects")
	if errors.Is(err, context.Canceled) || w.Health() == nil {
		t.Errorf("Run returned %v, and Health returns %v", err, w.Health())
	}
}
