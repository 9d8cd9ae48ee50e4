package consumer_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/tasks"
)

// byOrderID is byAccount for children, whose keys are derived.
func byOrderID(cfg *consumer.Config) {
	cfg.OrderingKey = func(m consumer.Message) (string, error) {
		var o order
		err := json.Unmarshal(m.Payload, &o)
		account, _, _ := strings.Cut(o.ID, "-")
		return account, err
	}
}

// awaiting has each task start the children that family lists for it, and wait for
// them. One whose id ends in "?" waits for a signal.
func awaiting(family map[string][]string) orderCheck {
	return func(ctx context.Context, task *orderTask) error {
		if strings.HasSuffix(task.Data.ID, "?") {
			_, err := await.Signal[bool](ctx, "go", time.Hour)
			return err
		}
		var children []*await.Child[receipt]
		for _, id := range family[task.Data.ID] {
			children = append(children, await.Start[receipt](ctx, id, placeOrder, order{ID: id}))
		}
		if len(children) == 0 {
			return nil
		}
		_, err := await.All(ctx, children...)
		return err
	}
}

func (r *rig) tasksClient() *tasks.Client {
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(r.t, err)
	return client
}

func TestAwaitedDescendantRunsInItsAncestorsPlace(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		family map[string][]string
		want   string
	}{
		"a child":                          {map[string][]string{"a-1": {"a-child"}}, "0 child 1 2"},
		"a grandchild":                     {map[string][]string{"a-1": {"a-child"}, "a-child": {"a-grandchild"}}, "0 grandchild child 1 2"},
		"a grandchild through another key": {map[string][]string{"a-1": {"b-child"}, "b-child": {"a-grandchild"}}, "0 grandchild 1 2"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newOrderedRig(t)
			r.order(numbered("a", 0, 3)...)
			r.run(long.placing(r.worker(byOrderID, concurrencyOf(1)), awaiting(c.family), consumer.PerScope(1)))
			r.waitPlaced("a", c.want)
			r.waitQueueEmpty()
		})
	}
}

func TestWaitingHeadBlocksItsKeyUntilItIsSignalledOrCancelled(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0?", "a-1", "a-2", "b-0?", "b-1")
	r.run(long.placing(r.worker(byOrderID), awaiting(nil)))
	r.waitBlocked("a", 3)
	r.waitBlocked("b", 2)
	r.wantCount(0, `SELECT count(*) FROM orders`)
	client := r.tasksClient()
	for _, key := range []string{"a-1", "b-0?"} {
		_, err := client.Cancel(r.ctx(), nil, key, "withdrawn")
		must(t, err)
	}
	r.waitPlaced("b", "1")
	_, err := client.Signal(r.ctx(), nil, "a-0?", "go", true)
	must(t, err)
	r.waitPlaced("a", "0? 2")
	r.waitQueueEmpty()
}

func TestAbandonedParentDoesNotWaitBehindItsChild(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0", "a-1")
	r.run(long.placing(r.worker(byOrderID), awaiting(map[string][]string{"a-0": {"a-child?"}})))
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	r.longOperate(admin.Abandon, "a-0")
	r.waitPlaced("a", "1")
	r.waitQueueEmpty()
}

func TestCancelOfAQueuedTaskOutlastsTheRetention(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0?", "a-1", "a-2")
	r.run(long.placing(r.worker(byOrderID, func(cfg *consumer.Config) { cfg.Retention = time.Second }), awaiting(nil)))
	r.waitBlocked("a", 3)
	client := r.tasksClient()
	_, err := client.Cancel(r.ctx(), nil, "a-1", "withdrawn")
	must(t, err)
	r.order("b-0")
	r.waitPlaced("b", "0")
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys WHERE key = 'b-0'`)
	_, err = client.Signal(r.ctx(), nil, "a-0?", "go", true)
	must(t, err)
	r.waitPlaced("a", "0? 2")
}

func TestOrderIsSwitchedOnWhileAParentAwaitsItsChild(t *testing.T) {
	r := newOrderedRig(t)
	family := awaiting(map[string][]string{"a-0": {"a-child?"}})
	r.order("a-0")
	stop := r.run(long.placing(r.worker(), family))
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	r.waitAcked()
	stop()
	r.order("a-1")
	r.run(long.placing(r.worker(byOrderID), family))
	r.waitBlocked("a", 3)
	var child string
	must(t, r.Pool.QueryRow(r.ctx(), `SELECT key FROM semel.task_pending WHERE key NOT LIKE 'a-%'`).Scan(&child))
	_, err := r.tasksClient().Signal(r.ctx(), nil, child, "go", true)
	must(t, err)
	r.waitPlaced("a", "child? 0 1")
}
