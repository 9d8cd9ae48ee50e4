package admin_test

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/tasks"
)

func TestBlockedKeyShowsInStatusConsoleAndDoctor(t *testing.T) {
	d := newDesk(t)
	const account = `<b>a1</b>`
	stop := d.Block(d.Config("bank"), account)
	status, err := d.Status(t.Context())
	d.must(err)
	if len(status.Queues) != 1 || len(status.Queues[0].Blocked) != 1 || len(status.Queues[0].Scopes) != 1 {
		t.Fatalf("the queues are %+v", status.Queues)
	}
	q := status.Queues[0]
	want := admin.BlockedKey{Scope: "acme", OrderingKey: account, Key: "post-0", State: "dead", Reason: "permanent", Since: q.Blocked[0].Since, Behind: 3}
	if q.Blocked[0] != want || q.Queued.Count != 3 || q.Behind != 3 || q.Scopes[0].Scope != "acme" || q.Scopes[0].Count != 3 {
		t.Errorf("the queue is %+v", q)
	}
	site := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	site.get("").want(http.StatusOK, "Queue of bank", account).
		follow("href", "key=post-0").want(http.StatusOK, "the account is closed")

	// A task behind the head has no row in the inbox yet, and is found all the same.
	site.get("key?key=post-2").want(http.StatusOK, "queued, and waits for its turn on the ordering key "+account, "Cancel…")

	d.await(1, `SELECT count(*) FROM semel.upkeep_copies`)
	d.requireFaults("queue_blocked:warning retention:warning")
	stop()
	d.requireFaults("queue_blocked:warning queue_unattended:warning retention:warning")
}

func TestPriorityShowsInStatusAndConsole(t *testing.T) {
	d := newDesk(t)
	config := d.Config("bank")
	config.Priority = func(consumer.Message) int { return 7 }
	d.Block(config, "a1")
	status, err := d.Status(t.Context())
	d.must(err)
	if got := status.Queues[0].Priorities; len(got) != 1 || got[0].Priority != 7 || got[0].Count != 3 {
		t.Errorf("the priorities are %+v", got)
	}
	site := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	site.get("").want(http.StatusOK, "Queued tasks, by priority")
	site.get("key?key=post-2").want(http.StatusOK, "with priority 7")
	site.get("key?key=post-0").want(http.StatusOK, "Priority")
}

func TestTransfersThatAwaitEachOtherNeedAttention(t *testing.T) {
	type transfer struct{ From, To string }
	d := newDesk(t)
	config := d.Config("bank")
	config.OrderingKey = func(m consumer.Message) (string, error) {
		var t transfer
		err := json.Unmarshal(m.Payload, &t)
		return t.From, err
	}
	w := d.worker(config)
	consumer.HandleLong(w, "tasks.bank.transfer", func(ctx context.Context, task *consumer.LongTask[transfer]) (int, error) {
		if task.Data.To != "" {
			_, err := await.All(ctx, await.Start[int](ctx, "credit", "tasks.bank.transfer", transfer{From: task.Data.To}))
			return 0, err
		}
		return 0, nil
	})
	// The last is only held up by the cycle.
	for _, each := range []transfer{{"a", "b"}, {"b", "a"}, {"c", "a"}} {
		d.must(consumer.Submit(t.Context(), d.JS, "tasks.bank.transfer", each.From+"-to-"+each.To, each))
	}
	d.Run(t.Context(), w)
	d.await(1, `SELECT (count(*) FILTER (WHERE state = 'waiting') = 3 AND count(*) FILTER (WHERE behind) = 3)::int FROM semel.task_pending`)

	status, err := d.Status(t.Context())
	d.must(err)
	waitsFor := map[string]string{}
	for _, b := range status.Queues[0].Blocked {
		waitsFor[b.OrderingKey] = b.WaitsFor
	}
	if want := map[string]string{"a": "b", "b": "a", "c": ""}; !maps.Equal(waitsFor, want) {
		t.Errorf("the ordering keys wait for %v, want %v", waitsFor, want)
	}
	if got := status.Attention; len(got) != 1 || got[0].Reason != "order_cycle" || got[0].Count != 2 || !got[0].NeedsPerson {
		t.Errorf("what needs attention is %+v", got)
	}
	openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("").want(http.StatusOK, "order_cycle", "in a cycle", "a-to-b")
	d.await(1, `SELECT count(*) FROM semel.upkeep_copies`)
	d.requireFaults("queue_cycle:problem retention:warning")

	client, err := tasks.New(tasks.Config{Pool: d.Pool})
	d.must(err)
	_, err = client.Cancel(t.Context(), nil, "a-to-b", "it is in a cycle")
	d.must(err)
	d.await(0, `SELECT count(*) FROM semel.task_pending`)
}
