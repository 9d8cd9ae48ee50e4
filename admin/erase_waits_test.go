package admin_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func (d desk) requireRefusal(key, want string) {
	d.t.Helper()
	_, err := d.Erase(d.t.Context(), admin.EraseRequest{Key: key, Actor: "tester"})
	if !errors.Is(err, admin.ErrUnfinished) || !strings.Contains(err.Error(), want) {
		d.t.Fatalf("got %v, want a refusal with %q", err, want)
	}
}

func TestErasingReachesSignalsCancelsAndChildrensResults(t *testing.T) {
	d := newDesk(t)
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.check", func(context.Context, pgx.Tx, *consumer.Task[int]) (string, error) { return "1 Elm Street", nil })
	consumer.HandleLong(w, "tasks.shop.order", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		_, err := await.Start[string](ctx, "check", "tasks.shop.check", 1).Result(ctx)
		if err == nil {
			_, err = await.Signal[string](ctx, "address", time.Hour)
		}
		return 1, err
	})
	d.Run(t.Context(), w)
	d.submit("tasks.shop.order", "o1")
	d.await(1, `SELECT count(*) FROM semel.journal_answers WHERE kind = 'signal' AND EXISTS (SELECT FROM semel.task_pending WHERE state = 'waiting')`)
	child := testenv.Value[string](d.Env, `SELECT child FROM semel.journal_answers WHERE kind = 'child'`)
	d.await(0, `SELECT count(*) FROM semel.relay_unsent`)
	d.requireRefusal(child, `key "o1" has tasks.shop.order`)

	client, err := tasks.New(tasks.Config{Pool: d.Pool})
	d.must(err)
	d.must(pgx.BeginFunc(t.Context(), d.Pool, func(tx pgx.Tx) error {
		_, delivered := client.Signal(t.Context(), tx, "o1", "address", "2 Oak Street")
		_, stored := client.Signal(t.Context(), tx, "never", "address", "2 Oak Street")
		_, cancelled := client.Cancel(t.Context(), tx, "cancelled", "she has left Oak Street")
		return errors.Join(delivered, stored, cancelled)
	}))
	d.await(0, `SELECT count(*) FROM semel.task_pending`)
	d.requireIn("Elm Street", "journal_answers task_keys")
	d.erase(admin.EraseRequest{Key: child})
	d.requireIn("Elm Street", "")
	for _, key := range []string{"o1", "never", "cancelled"} {
		if d.tablesWith("Oak Street") == "" {
			t.Errorf("nothing was left to erase for %s", key)
		}
		d.erase(admin.EraseRequest{Key: key})
	}
	d.requireIn("Oak Street", "")
	if receipt, err := client.Signal(t.Context(), nil, "o1", "address", "2 Oak Street"); err != nil || receipt.Status != tasks.Late {
		t.Errorf("the same signal again got %+v, %v", receipt, err)
	}
	d.requireIn("Oak Street", "")
	if state, err := client.State(t.Context(), "o1"); err != nil || state.Phase != tasks.Done || !state.Erased || state.Result != nil {
		t.Errorf("the state is %+v, %v", state, err)
	}
}

func TestErasingRefusesAQueuedTask(t *testing.T) {
	d := newDesk(t)
	config := d.Config("shop")
	config.OrderingKey = func(consumer.Message) (string, error) { return "one line", nil }
	w := d.worker(config)
	consumer.Handle(w, "tasks.shop.order", func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) { return 0, semel.Snooze(time.Hour) })
	d.Run(t.Context(), w)
	d.submit("tasks.shop.order", "head")
	d.submit("tasks.shop.order", "behind")
	d.await(2, `SELECT count(*) FROM semel.task_pending`)
	d.requireRefusal("behind", "which is queued")

	// Only its header says where this one came from, as when the outbox's copy has been purged.
	child := &nats.Msg{Subject: "tasks.shop.order", Data: []byte(`1`), Header: nats.Header{}}
	semel.Identity{Key: "child", Root: "o1", Parent: "o1"}.SetHeader(child.Header)
	_, err := d.JS.PublishMsg(t.Context(), child)
	d.must(err)
	d.await(3, `SELECT count(*) FROM semel.task_pending`)
	if _, err := d.Erase(t.Context(), admin.EraseRequest{Root: "o1", Actor: "tester"}); !errors.Is(err, admin.ErrUnfinished) {
		t.Errorf("erasing the root of a queued task gave %v", err)
	}
}
