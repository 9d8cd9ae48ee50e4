package consumer_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/testenv"
)

// deploy has no setting but the required ones and the edits. Each handler writes a row with its
// key as the id, and its consumer as the scope.
func (r *rig) deploy(name, subjects string, edits ...func(*consumer.Config)) *consumer.Worker {
	cfg := consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: name, Logger: testenv.Logger(r.t)}
	for _, edit := range edits {
		edit(&cfg)
	}
	w, err := consumer.New(cfg)
	must(r.t, err)
	for subject := range strings.FieldsSeq(subjects) {
		consumer.Handle(w, subject, func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (int, error) {
			if task.Data < 0 {
				return 0, semel.Permanent(errBroken)
			}
			_, err := tx.Exec(ctx, `INSERT INTO orders (id, scope) VALUES ($1, $2)`, task.Key, name)
			return task.Data, err
		})
	}
	return w
}

// work sends a task, and runs a worker until it has acked all that it takes, and gone back for all earlier tasks.
func (r *rig) work(w *consumer.Worker, durable, subject, key string) {
	r.t.Helper()
	r.submit(subject, key, 1)
	defer r.run(w)()
	r.waitHealthy(w)
	testenv.Eventually(r.t, "the worker to catch up", func() bool {
		drained, _ := broker.Drained(r.t.Context(), r.JS, "TASKS", durable)
		filter := slices.Sorted(slices.Values(broker.Filter(&r.durable(durable).Config)))
		return drained && r.Count(`SELECT count(*) FROM semel.task_consumers WHERE durable = $1 AND filter = $2`, durable, filter) == 1
	})
}

func (r *rig) wantRan(rows ...string) {
	r.t.Helper()
	r.WantRows(`SELECT scope || ' ' || id FROM orders ORDER BY scope COLLATE "C", id COLLATE "C"`, rows...)
}

func (r *rig) operate(action admin.Action, key string) {
	a, err := admin.New(admin.Config{Pool: r.Pool})
	must(r.t, err)
	_, err = a.Do(r.ctx(), admin.Request{Action: action, Actor: "ada", Filter: admin.Filter{Key: key}})
	must(r.t, err)
}

func formerly(name string) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.FormerName = name }
}

func alongside(names ...string) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.Alongside = names }
}

func TestTaskSentBeforeItsHandlerIsDeployedRuns(t *testing.T) {
	t.Parallel()
	for name, subjects := range map[string]string{"another subject": "tasks.place tasks.refund", "a wildcard": "tasks.*"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.submit("tasks.refund", "r1", 1)
			r.submit("tasks.refund", "r2", 1)
			r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
			r.work(r.deploy("orders", subjects), "orders", "tasks.refund", "r3")
			r.wantRan("orders p1", "orders r1", "orders r2", "orders r3")
			r.wantCount(0, `SELECT duplicates FROM semel.task_keys WHERE key = 'p1'`)

			r.work(r.deploy("orders", subjects), "orders", "tasks.place", "p2")
			r.wantCount(0, `SELECT duplicates FROM semel.task_keys WHERE key = 'r1'`)
		})
	}
}

func TestEarlierTasksOfANewHandlerKeepTheirOrder(t *testing.T) {
	r := newRig(t)
	ordered := func(cfg *consumer.Config) {
		cfg.OrderingKey = func(consumer.Message) (string, error) { return "one", nil }
	}
	keys := orderIDs(20)
	for _, key := range keys[:19] {
		r.submit("tasks.refund", key, 1)
	}
	r.work(r.deploy("orders", "tasks.place", ordered), "orders", "tasks.place", "p")
	r.submit("tasks.refund", keys[19], 1)
	r.run(r.deploy("orders", "tasks.place tasks.refund", ordered))
	r.waitCount(21, `SELECT count(*) FROM orders`)
	r.WantRows(`SELECT id FROM orders WHERE id <> 'p' ORDER BY tx, ctid`, keys...)
}

func TestEarlierTasksOfANewHandlerOutlastAStopHalfway(t *testing.T) {
	r := newRig(t)
	r.order("early")
	r.work(r.deploy("orders", "tasks.other"), "orders", "tasks.other", "x")
	g := newGate()
	stop := r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.DrainTimeout = time.Millisecond }), g.pass))
	g.waitEntered(t, 1)
	stop()
	r.run(each.handle(r.worker(), place))
	r.waitCount(1, `SELECT count(*) FROM orders WHERE id = 'early'`)
}

func TestHandlerThatMovesToAnotherConsumerHoldsWhatTheFirstTook(t *testing.T) {
	r := newRig(t)
	r.work(r.deploy("billing", "tasks.bill"), "billing", "tasks.bill", "b")
	r.work(r.deploy("orders", "tasks.refund"), "orders", "tasks.refund", "taken")
	r.work(r.deploy("billing", "tasks.bill tasks.refund"), "billing", "tasks.refund", "untaken")
	r.wantParked("taken", "held", "too_old", `consumer "orders" took`)
	r.wantRan("billing b", "billing untaken", "orders taken")

	r.operate(admin.Redrive, "taken")
	r.run(r.deploy("billing", "tasks.bill tasks.refund"))
	r.waitCount(2, `SELECT count(*) FROM orders WHERE id = 'taken'`)
}

func TestNewNameRunsAnothersTasksOnlyWhenToldTo(t *testing.T) {
	r := newRig(t)
	r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
	for range 2 {
		err := r.deploy("audit", "tasks.>").Run(r.ctx())
		wantError(t, err, `Config.Alongside to []string{"orders"}`)
		wantError(t, err, "Config.FormerName")
	}
	r.wantCount(1, `SELECT count(*) FROM semel.task_consumers`)
	wantEqual(t, "the refused name's durable", r.durable("audit"), nil)

	r.work(r.deploy("billing", "tasks.bill"), "billing", "tasks.bill", "b") // Other subjects need no setting.
	r.work(r.deploy("audit", "tasks.>", alongside("orders", "billing", "later")), "audit", "tasks.later", "l1")
	r.work(r.deploy("later", "tasks.later"), "later", "tasks.later", "l2") // The other has named it.
	r.wantRan("audit b", "audit l1", "audit p1", "billing b", "later l1", "later l2", "orders p1")
	wantError(t, r.deploy("audit-2", "tasks.>", alongside("orders", "billing", "later")).Run(r.ctx()), `"audit"`)
}

func TestConsumerThatWaitsForAConnectionStillStartedFirst(t *testing.T) {
	r, g := newRig(t), newGate()
	config, err := pgxpool.ParseConfig(r.DatabaseURL)
	must(t, err)
	var acquired atomic.Int32
	config.PrepareConn = func(ctx context.Context, _ *pgx.Conn) (bool, error) {
		if acquired.Add(1) != 3 { // Two check the schema, and the third reads the other consumers.
			return true, nil
		}
		return true, g.pass(ctx, nil, nil)
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	r.run(r.deploy("audit", "tasks.>", func(cfg *consumer.Config) { cfg.Pool = pool }))
	g.waitEntered(t, 1)
	entered := time.Now()
	testenv.Eventually(t, "its lead is longer than a slow round trip", func() bool { return time.Since(entered) > 2*time.Second })
	r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
	g.open()
	r.waitCount(2, `SELECT count(*) FROM orders`)
	r.wantRan("audit p1", "orders p1")
}

func TestNewNameIsRefusedWhateverIsLeftOfTheOld(t *testing.T) {
	t.Parallel()
	for name, sql := range map[string]string{
		"its keys are purged":             `DELETE FROM semel.task_keys; UPDATE semel.task_consumers SET watermark = now()`,
		"it ran under an earlier release": `DELETE FROM semel.task_routes; UPDATE semel.task_consumers SET filter = NULL`,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
			r.Exec(sql)
			wantError(t, r.deploy("shop", "tasks.place").Run(r.ctx()), "its name is new")
			r.work(r.deploy("billing", "tasks.bill"), "billing", "tasks.bill", "b")
			must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
			wantError(t, r.deploy("shop", "tasks.place").Run(r.ctx()), "its name is new")
		})
	}
}

func TestRenamedConsumerGoesOnWithItsKeys(t *testing.T) {
	t.Parallel()
	for _, durable := range []string{"shop", "orders"} {
		t.Run("durable "+durable, func(t *testing.T) {
			r := newRig(t)
			shop := func(subjects string) *consumer.Worker {
				return r.deploy("shop", subjects, formerly("orders"), func(cfg *consumer.Config) { cfg.Durable = durable })
			}
			r.submit("tasks.refund", "r", 1)
			r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
			r.Exec(`INSERT INTO semel.task_keys (id, last_seen, finished_at, outcome, consumer, scope, key, hop, root, parent)
				SELECT gen_random_uuid(), now(), now(), 'done', 'orders', '', 'old-' || n, '', '', '' FROM generate_series(1, 2500) n`)
			r.submit("tasks.place", "waiting", 1)
			r.publish("tasks.place", keyed("p1"), "1")
			r.work(shop("tasks.place tasks.refund"), durable, "tasks.place", "p2")
			r.wantRan("orders p1", "shop p2", "shop r", "shop waiting")
			r.wantCount(2504, `SELECT count(*) FROM semel.task_keys WHERE consumer = 'shop'`)
			r.work(shop("tasks.place"), durable, "tasks.place", "p3")

			wantError(t, r.deploy("orders", "tasks.place").Run(r.ctx()), `"shop"`)
			r.work(r.deploy("orders", "tasks.place tasks.refund", formerly("shop")), "orders", "tasks.place", "p4")
			r.wantRan("orders p1", "orders p4", "shop p2", "shop p3", "shop r", "shop waiting")
		})
	}
}

func TestRenameWaitsUntilTheOldNameIsDone(t *testing.T) {
	r := newRig(t)
	stop := r.run(r.deploy("orders", "tasks.place"))
	r.submit("tasks.place", "dead", -1)
	r.waitParked("dead", "dead")
	r.waitCount(1, `SELECT count(*) FROM semel.upkeep_copies`)
	wantError(t, r.deploy("shop", "tasks.place", formerly("orders")).Run(r.ctx()), "still running")
	stop()
	wantError(t, r.deploy("shop", "tasks.place", formerly("orders")).Run(r.ctx()), "1 unfinished task")
	r.operate(admin.Discard, "dead")
	r.work(r.deploy("shop", "tasks.place", formerly("orders")), "shop", "tasks.place", "p")
	r.wantRan("shop p")
}

func TestAdoptedDurableIsNotReplacedByOneThatStartsOver(t *testing.T) {
	r := newRig(t)
	r.submit("tasks.place", "before-semel", 1)
	r.createDurable(jetstream.ConsumerConfig{Durable: "orders", DeliverPolicy: jetstream.DeliverNewPolicy})
	r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p1")
	wantError(t, r.deploy("orders", "tasks.place", func(cfg *consumer.Config) { cfg.Durable = "other" }).Run(r.ctx()), "would start over")
	must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
	wantError(t, r.deploy("orders", "tasks.place").Run(r.ctx()), "would start over")

	must(t, r.JS.DeleteStream(r.ctx(), "TASKS"))
	r.Stream("TASKS", "tasks.>")
	r.work(r.deploy("orders", "tasks.place"), "orders", "tasks.place", "p2")
	r.wantRan("orders p1", "orders p2")
}
