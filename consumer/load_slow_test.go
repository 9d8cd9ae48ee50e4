//go:build slow || deployment

package consumer_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// newLoneRig is for a load that keeps the cores busy. Its test is not parallel, since the
// others' NATS servers run in this process, and would go seconds without an answer.
func newLoneRig(t *testing.T) *rig {
	t.Helper()
	return rigOn(t, testenv.NewMigrated(t))
}

func TestLongThousandTasksAtOnceOnAPoolOfTen(t *testing.T) {
	const n = 1000
	r, g, bank := newLoneRig(t), newGate(), new(longBank)
	r.order(orderIDs(n)...)
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		if err := longCalling(bank.blind(), "a")(ctx, task); err != nil {
			return err
		}
		return g.pass(ctx, nil, nil)
	}, concurrencyOf(n), leaseOf(testenv.Timeout)))
	// Each wait is for a part of them, so that only a standstill fails a slow machine.
	for part := 50; part <= n; part += 50 {
		g.waitEntered(t, part)
	}
	wantEqual(t, "the pool's size", r.Pool.Stat().MaxConns(), 10)
	testenv.Eventually(t, "no connection is held", func() bool { return r.Pool.Stat().AcquiredConns() == 0 })
	r.wantCount(n, `SELECT count(*) FROM semel.task_pending WHERE state = 'running'`)
	g.open()
	for part := 50; part <= n; part += 50 {
		r.waitCount(1, `SELECT (count(*) >= $1)::int FROM orders`, part)
	}
	r.wantOnce(n)
	wantEqual(t, "charges", bank.charges.Load(), n)
	r.wantNoAttemptSpent()
}

func TestReadAheadLeavesTheRestInTheStream(t *testing.T) {
	r := newRig(t)
	const tasks = 300
	g := newGate()
	r.order(orderIDs(tasks)...)
	r.run(each.handle(r.worker(fair, readingAhead(10), concurrencyOf(1)), placeThen(g.pass)))
	g.waitEntered(t, 1)
	r.waitCount(1, `SELECT (count(*) >= 10)::int FROM semel.task_pending`)
	time.Sleep(time.Second) // Only time can show that nothing more is pulled.
	if delivered := r.durable("orders").Delivered.Stream; delivered > 50 {
		t.Errorf("%d tasks were pulled, with a ReadAhead of 10", delivered)
	}
	g.open()
	for part := 50; part <= tasks; part += 50 {
		r.waitCount(1, `SELECT (count(*) >= $1)::int FROM orders`, part)
	}
	r.waitQueueEmpty()
	r.wantOnce(tasks)
}

func TestOneSlowCountOfAFullQueueDoesNotStopThePulls(t *testing.T) {
	r := newRig(t)
	const tasks = 60
	g := newGate()
	r.order(orderIDs(tasks / 2)...)
	r.run(each.handle(r.worker(fair, readingAhead(10), concurrencyOf(1), leaseOf(time.Minute)), placeThen(g.pass)))
	g.waitEntered(t, 1)
	r.waitCount(1, `SELECT (count(*) >= 10 AND NOT EXISTS (SELECT FROM semel.queued_intake))::int FROM semel.task_pending`)
	must(t, pgx.BeginFunc(r.ctx(), r.Pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(r.ctx(), `LOCK semel.task_pending; SELECT pg_sleep(4.5)`)
		return err
	}))
	r.order(orderIDs(tasks)[tasks/2:]...)
	g.open()
	r.waitQueueEmpty()
	r.wantOnce(tasks)
}

func TestOrderHoldsOnAWorkQueueWithPostgresFarAwayAndLargePayloads(t *testing.T) {
	r := newLoneRig(t).numberingRows()
	must(t, r.JS.DeleteStream(r.ctx(), "TASKS"))
	r.StreamWith(jetstream.StreamConfig{
		Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: jetstream.WorkQueuePolicy,
		ConsumerLimits: jetstream.StreamConsumerLimits{MaxAckPending: 30},
	})
	proxy, proxied := r.postgresProxy()
	proxy.SetDistance(5 * time.Millisecond)
	for _, id := range numbered("a", 0, 40) {
		r.publish(placeOrder, keyed(id), fmt.Sprintf(`{"id":%q,"note":%q}`, id, strings.Repeat("x", 500_000)))
	}
	for range 2 {
		r.run(group.placing(r.worker(byAccount, proxied, leaseOf(time.Minute)), anything))
	}
	// The race detector spends seconds on each few megabytes, so each wait is for a part.
	for part := 4; part <= 40; part += 4 {
		r.waitCount(1, `SELECT (count(*) >= $1)::int FROM orders`, part)
	}
	r.waitPlaced("a", upTo(40))
	r.waitQueueEmpty()
}

func TestHotRowIsUpdatedOnceForEachTaskAtEveryIsolation(t *testing.T) {
	t.Parallel()
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
		t.Run(string(level), func(t *testing.T) {
			inModes(t, func(t *testing.T, r *rig, m mode) {
				r.Exec(`CREATE TABLE stock AS SELECT generate_series(0, 2) AS id, 0 AS sold`)
				r.order(append(orderIDs(30), orderIDs(10)...)...)
				for range 2 {
					r.run(m.handle(r.worker(attemptsOf(1), func(cfg *consumer.Config) { cfg.Isolation, cfg.Concurrency = level, 3 }),
						placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
							_, err := tx.Exec(ctx, `UPDATE stock SET sold = sold + 1 WHERE id = abs(hashtext($1)) % 3
								AND current_setting('transaction_isolation') = $2`, task.Key, level)
							return err
						})))
				}
				r.wantOnce(30)
				r.wantCount(30, `SELECT sum(sold) FROM stock`)
				r.wantNoAttemptSpent()
			})
		})
	}
}

func TestPerScopeCapsFreshTasksAndRetriesOverAllCopies(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		const limit, tasks = 2, 12
		var mu sync.Mutex
		running, most := map[string]int{}, 0
		count := func(scope string, change int) {
			mu.Lock()
			defer mu.Unlock()
			running[scope] += change
			most = max(most, running[scope])
		}
		g := newGate()
		work := func(ctx context.Context, task *orderTask) error {
			count(task.Scope, 1)
			defer count(task.Scope, -1)
			time.Sleep(10 * time.Millisecond)
			switch {
			case task.Key == "parked":
				return semel.Snooze(time.Hour)
			case task.Attempt == 1:
				return errRefused
			case m == long && task.Scope == "x":
				return g.pass(ctx, nil, nil)
			}
			return nil
		}
		r.orderIn("x", append([]string{"parked"}, orderIDs(tasks)...)...)
		r.orderIn("y", orderIDs(tasks)...)
		for range 3 {
			r.run(m.placing(r.worker(leaseOf(time.Minute)), work, consumer.PerScope(limit)))
		}
		r.waitCount(tasks, `SELECT count(*) FROM orders WHERE scope = 'y'`)
		if m == long {
			g.waitEntered(t, limit)
		}
		g.open()
		r.waitCount(2*tasks, `SELECT count(*) FROM orders`)
		mu.Lock()
		defer mu.Unlock()
		if most > limit {
			t.Errorf("%d of one scope's tasks ran at once", most)
		}
	}, each, group, long)
}
