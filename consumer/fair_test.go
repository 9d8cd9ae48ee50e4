package consumer_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func fair(cfg *consumer.Config) { cfg.Fair = true }

func (r *rig) orderIn(scope string, ids ...string) {
	r.t.Helper()
	ctx := semel.NewContext(r.ctx(), semel.Identity{Scope: scope})
	for _, id := range ids {
		must(r.t, consumer.Submit(ctx, r.JS, placeOrder, id, order{ID: id}))
	}
}

func TestScopesTakeTurns(t *testing.T) {
	r := newOrderedRig(t)
	g := newGate()
	r.order("first")
	r.run(each.handle(r.worker(fair, concurrencyOf(1)), placeThen(g.pass)))
	g.waitEntered(t, 1)
	r.orderIn("x", orderIDs(5)...)
	r.orderIn("y", orderIDs(3)...)
	r.orderIn("z", orderIDs(1)...)
	r.waitCount(10, `SELECT count(*) FROM semel.task_pending`)
	g.open()
	r.waitQueueEmpty()
	got := testenv.Value[string](r.Env, `SELECT string_agg(scope, '' ORDER BY position) FROM orders`)
	wantEqual(t, "the scopes in the order of their tasks", got, "xyzxyxyxx")
}

func TestDeadCopysTasksStopCountingAgainstTheCap(t *testing.T) {
	r := newOrderedRig(t)
	proxy, proxied := r.postgresProxy()
	g := newGate()
	r.order("a", "b")
	hang := func(ctx context.Context, _ *orderTask) error { return g.pass(ctx, nil, nil) }
	r.run(long.placing(r.worker(proxied, leaseOf(time.Second), func(cfg *consumer.Config) { cfg.DrainTimeout = time.Millisecond }), hang, consumer.PerScope(1)))
	g.waitEntered(t, 1)
	proxy.Cut()
	r.run(long.placing(r.worker(), anything, consumer.PerScope(1)))
	r.waitCount(2, `SELECT count(*) FROM orders`)
	proxy.Heal()
}

func TestWokenTaskDoesNotWaitForAnotherScopesTimers(t *testing.T) {
	r := newOrderedRig(t)
	r.order("mine?")
	r.orderIn("large", orderIDs(200)...)
	var slept atomic.Bool
	r.run(long.placing(r.worker(fair, concurrencyOf(2)), func(ctx context.Context, task *orderTask) error {
		if task.Scope == "large" && !slept.Load() {
			return semel.Snooze(time.Hour)
		}
		_ = slowly(ctx, task)
		return awaiting(nil)(ctx, task)
	}))
	r.waitCount(201, `SELECT count(*) FROM semel.task_pending WHERE state IN ('retrying', 'waiting')`)
	slept.Store(true)
	r.Exec(`UPDATE semel.task_pending SET due_at = now() WHERE scope = 'large'`)
	r.wantSignalledTaskToRunSoon("mine?")
}
