package consumer_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestCopyWithoutOrderingKeysTakesNothingBesideOneWithThem(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"plain", "fair", "ordered"} {
		t.Run(first+" starts first", func(t *testing.T) {
			r := newOrderedRig(t)
			var strays atomic.Int32
			ordered := group.placing(r.worker(byAccount), anything)
			other := each.placing(r.worker(func(cfg *consumer.Config) { cfg.Fair = first == "fair" }),
				func(context.Context, *orderTask) error { strays.Add(1); return nil })
			workers := []*consumer.Worker{other, ordered}
			if first == "ordered" {
				workers = []*consumer.Worker{ordered, other}
			}
			stop := map[*consumer.Worker]func(){}
			for _, w := range workers {
				stop[w] = r.run(w)
				r.waitHealthy(w)
			}
			r.order(numbered("a", 0, 50)...)
			r.waitPlaced("a", upTo(50))
			wantEqual(t, "tasks that the copy without ordering keys ran", strays.Load(), 0)
			if first == "ordered" {
				stop[ordered]()
				r.order("b-0")
				r.waitPlaced("b", "0")
			}
		})
	}
}

func TestTaskThatAnOldCopyParksDuringTheSwitchKeepsItsPlace(t *testing.T) {
	r, g := newOrderedRig(t), newGate()
	r.order("a-0")
	r.run(long.placing(r.worker(leaseOf(2*time.Second)), func(ctx context.Context, _ *orderTask) error {
		_ = g.pass(ctx, nil, nil)
		return semel.Snooze(time.Second)
	}))
	g.waitEntered(t, 1)
	ordered := long.placing(r.worker(byAccount), anything)
	r.run(ordered)
	r.waitHealthy(ordered)
	r.order("a-1")
	g.open()
	r.waitPlaced("a", "0 1")
}

func TestTaskWithNoOrderingKeyDoesNotWaitForTheAckFloor(t *testing.T) {
	r := newOrderedRig(t)
	w := each.placing(r.worker(byAccount), anything)
	stop := r.run(w)
	r.waitHealthy(w)
	stop()
	r.order("a-0")
	durable, err := r.JS.Consumer(r.ctx(), "TASKS", "orders")
	must(t, err)
	held, err := durable.Next()
	must(t, err)
	r.order("a-1", "-0")
	r.run(each.placing(r.worker(byAccount), anything))
	testenv.Eventually(t, "the task with no ordering key has run", func() bool { return held.InProgress() == nil && r.placed("") == "0" })
	wantEqual(t, "the orders of the account", r.placed("a"), "")
	r.waitPlaced("a", "0 1")
}

func TestWholeGroupOfOneOrderingKeySharesACommit(t *testing.T) {
	r := newOrderedRig(t)
	before, broken := refusing("a-0")
	r.order(numbered("a", 0, 600)...)
	w := r.worker(byAccount, concurrencyOf(256))
	consumer.Handle(w, placeOrder, func(ctx context.Context, tx pgx.Tx, task *orderTask) (receipt, error) {
		if err := before(ctx, task); err != nil {
			return receipt{}, err
		}
		if task.Key == "a-500" && task.Attempt == 1 {
			return receipt{}, errRefused
		}
		return receipt{}, place(ctx, tx, task)
	}, consumer.GroupCommit(256))
	r.run(w)
	r.waitBlocked("a", 600)
	broken.Store(false)
	r.longOperate(admin.Redrive, "a-0")
	r.waitPlaced("a", upTo(600))
	if largest := r.Count(`SELECT max(n) FROM (SELECT count(*) AS n FROM orders GROUP BY tx::text) c`); largest < 200 {
		t.Errorf("the largest commit has %d tasks", largest)
	}
	r.wantNoAttemptSpent("a-0", "a-500")
	r.waitQueueEmpty()
}

func TestRedriveForLaterKeepsTheDeadlineOfAWait(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0?", "b-0?")
	stop := r.run(long.placing(r.worker(), awaiting(nil)))
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	stop()
	r.Exec(`UPDATE semel.task_pending SET state = 'held', reason = 'unclassified'`) // As when another branch is held.
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	result, err := operator.Do(r.ctx(), admin.Request{Action: admin.Redrive, Filter: admin.Filter{Reason: "unclassified"}, Spread: 24 * time.Hour, Actor: "test"})
	must(t, err)
	if result.Applied != 2 {
		t.Fatalf("the redrive gave %+v", result)
	}
	r.wantCount(2, `SELECT count(*) FROM semel.task_pending p JOIN semel.journal_waits w ON w.task = p.id WHERE p.state = 'retrying' AND p.due_at <= w.deadline`)
}
