package consumer_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// urgentIfMarked gives a priority to the tasks with a "!" in their key.
func urgentIfMarked(cfg *consumer.Config) {
	cfg.Priority = func(m consumer.Message) int { return strings.Count(m.Get("Idempotency-Key"), "!") }
}

func (r *rig) wantPlacedAs(want string) {
	r.t.Helper()
	r.waitCount(len(strings.Fields(want)), `SELECT count(*) FROM orders`)
	wantEqual(r.t, "the orders", testenv.Value[string](r.Env, `SELECT string_agg(id, ' ' ORDER BY position) FROM orders`), want)
}

// slowly keeps a worker from taking tasks ahead of its lanes.
func slowly(context.Context, *orderTask) error { time.Sleep(260 * time.Millisecond); return nil }

func TestHigherPriorityGoesFirstButNotPastItsOrderingKey(t *testing.T) {
	r, g := newOrderedRig(t), newGate()
	r.order("first-0")
	r.run(each.placing(r.worker(byAccount, urgentIfMarked, concurrencyOf(1)), func(ctx context.Context, task *orderTask) error {
		_ = slowly(ctx, task)
		return g.pass(ctx, nil, nil)
	}))
	g.waitEntered(t, 1)
	r.order("b-0", "a-0", "a-1!!!", "c-0!", "d-0!!")
	r.waitCount(6, `SELECT count(*) FROM semel.task_pending`)
	g.open()
	r.wantPlacedAs("first-0 d-0!! c-0! b-0 a-0 a-1!!!")
}

func TestWokenTaskKeepsItsPriority(t *testing.T) {
	r := newOrderedRig(t)
	r.order("urgent!?")
	r.run(long.placing(r.worker(urgentIfMarked, concurrencyOf(1)), func(ctx context.Context, task *orderTask) error {
		_ = slowly(ctx, task)
		return awaiting(nil)(ctx, task)
	}))
	r.waitParked("urgent!?", "waiting")
	r.order(orderIDs(200)...)
	r.waitAcked()
	r.wantSignalledTaskToRunSoon("urgent!?")
}

// wantSignalledTaskToRunSoon requires that a task which is woken gets ahead of most of 200 others.
func (r *rig) wantSignalledTaskToRunSoon(key string) {
	r.t.Helper()
	_, err := r.tasksClient().Signal(r.ctx(), nil, key, "go", true)
	must(r.t, err)
	r.waitCount(1, `SELECT count(*) FROM orders WHERE id = $1`, key)
	if place := r.Count(`SELECT position FROM orders WHERE id = $1`, key); place > 50 {
		r.t.Errorf("it ran as number %d", place)
	}
}

func TestPriorityThatPanicsIsZero(t *testing.T) {
	r := newRig(t)
	r.order("a")
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Priority = func(consumer.Message) int { panic("no tier") } }), place))
	r.wantOnce(1)
}
