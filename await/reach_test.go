package await_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

// bare is a worker of another consumer, with no handler yet.
func (r *rig) bare(name string) *consumer.Worker {
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: name, Alongside: []string{"jobs"}, Logger: testenv.Logger(r.t)})
	must(r.t, err)
	return w
}

// payer has a short handler for tasks.pay, which calls before and then adds a row.
func (r *rig) payer(before func()) *consumer.Worker {
	w := r.bare("payer")
	consumer.Handle(w, "tasks.pay", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (string, error) {
		before()
		_, err := tx.Exec(ctx, `INSERT INTO rows VALUES ($1)`, task.Key)
		return "paid", err
	})
	return w
}

func (r *rig) wantUnpaid(key string) {
	r.t.Helper()
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE key = $1 AND consumer = 'payer' AND finished_at IS NOT NULL`, key)
	wantEqual(r.t, "payments for "+key, r.Count(`SELECT count(*) FROM rows WHERE key = $1`, key), 0)
}

func (r *rig) waitForALock() {
	r.t.Helper()
	r.waitCount(1, `SELECT least(count(*), 1) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
}

func handToPayer(_ context.Context, task *job) (string, error) {
	task.Handoff("pay", "tasks.pay", 0)
	return "handed on", nil
}

// handOffFromOutside sends a hop that no task has announced, as a request's handler does.
func (r *rig) handOffFromOutside(key string) {
	box, err := outbox.New(outbox.Config{Name: "web"})
	must(r.t, err)
	must(r.t, pgx.BeginFunc(r.t.Context(), r.Pool, func(tx pgx.Tx) error {
		return box.Handoff(semel.WithKey(r.t.Context(), key), tx, "pay", "tasks.pay", 0)
	}))
}

func TestCancelBetweenTwoHopsStopsTheNext(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(handToPayer))
	for _, key := range []string{"its worker is new", "its worker is stopped"} {
		r.submit(key, 0)
		r.waitCount(1, `SELECT count(*) FROM endings WHERE key = $1`, key)
		receipt, err := r.tasks.Cancel(t.Context(), nil, key, "withdrawn")
		must(t, err)
		wantEqual(t, "the receipt", receipt, tasks.Receipt{Status: tasks.Stored, HandedOn: true})
		r.cancel(key, tasks.Duplicate)
		stop := r.run(r.payer(func() {}))
		r.wantUnpaid(key)
		wantEqual(t, "the reason", r.waitPhase(key, tasks.GivenUp).Reason, "cancelled")
		stop()
	}
}

func TestCancelStopsAHopThatNoTaskAnnounced(t *testing.T) {
	r := newRig(t)
	r.run(r.payer(func() {}))
	r.cancel("committed", tasks.Stored)
	r.handOffFromOutside("committed")
	r.wantUnpaid("committed")

	tx := r.begin(pgx.ReadCommitted)
	_, err := r.tasks.Cancel(t.Context(), tx, "open", "withdrawn")
	must(t, err)
	r.handOffFromOutside("open")
	r.waitForALock()
	must(t, tx.Commit(t.Context()))
	r.wantUnpaid("open")
}

func TestCancelWaitsForTheClaimOfALaterHop(t *testing.T) {
	r, entered, proceed := newRig(t), make(chan struct{}), make(chan struct{})
	r.run(r.worker(handToPayer))
	r.run(r.payer(func() { entered <- struct{}{}; <-proceed }))
	for key, send := range map[string]func(string){"announced": func(key string) { r.submit(key, 0) }, "unannounced": r.handOffFromOutside} {
		send(key)
		testenv.Receive(t, "the payer runs", entered)
		var cancelling sync.WaitGroup
		cancelling.Go(func() { r.cancel(key, tasks.Late) })
		r.waitForALock()
		proceed <- struct{}{}
		cancelling.Wait()
		r.wantResult(key, "paid")
	}
	wantEqual(t, "placeholders that are left", r.Count(`SELECT count(*) FROM semel.task_keys WHERE finished_at IS NULL`), 0)
}

func TestCancelDoesNotReachALaterUseOfItsKey(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(handToPayer))
	r.cancel("k", tasks.Stored)
	r.submit("k", 0)
	r.wantCancelled("k")
	r.Exec(`DELETE FROM semel.task_keys`) // As a purge does, with a shorter retention than another consumer's.
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.job", "k", 1))
	r.waitCount(2, `SELECT count(*) FROM endings`)
	r.run(r.payer(func() {}))
	r.wantResult("k", "paid")
}

func TestConsumerThatIsBehindGetsWhatIsSentToItsKey(t *testing.T) {
	r := newRig(t)
	waiter := func() *consumer.Worker {
		return r.worker(func(ctx context.Context, task *job) (string, error) {
			if task.Key == "mail" {
				return await.Next[string](ctx, "chat", 0)
			}
			return approval(ctx, task)
		})
	}
	r.run(waiter())()
	audit := r.bare("audit")
	consumer.Handle(audit, "tasks.>", func(context.Context, pgx.Tx, *consumer.Task[int]) (string, error) { return "seen", nil })
	r.run(audit)
	r.run(r.payer(func() {}))
	for _, key := range []string{"signal", "mail", "cancel"} {
		r.submit(key, 0)
	}
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.pay", "not its subject", 0))
	r.waitCount(5, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)

	r.signal("signal", "approval", yes, tasks.Stored)
	receipt, err := r.tasks.Send(t.Context(), nil, "mail", "chat", "1", "hello")
	must(t, err)
	wantEqual(t, "the message's receipt", receipt, tasks.Receipt{Status: tasks.Stored})
	receipt, err = r.tasks.Cancel(t.Context(), nil, "cancel", "withdrawn")
	must(t, err)
	wantEqual(t, "the cancel's receipt", receipt, tasks.Receipt{Status: tasks.Stored, Committed: true})
	r.signal("not its subject", "approval", yes, tasks.Late)
	r.cancel("not its subject", tasks.Late)

	r.run(waiter())
	r.waitCount(3, `SELECT count(*) FROM endings`)
	r.wantResult("signal", "true")
	r.wantResult("mail", "hello")
	wantEqual(t, "the ending", r.endings("cancel"), "cancelled")
	r.signal("signal", "other", yes, tasks.Late)
}

func TestRetiredConsumerIsNotWaitedFor(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(context.Context, *job) (string, error) { return "done", nil }))
	must(t, task.Enrol(t.Context(), r.DB(), "moved", false, "tasks.job"))
	must(t, task.Enrol(t.Context(), r.DB(), "moved", false, "tasks.other"))
	r.submit("k", 0)
	r.wantResult("k", "done")
	r.signal("k", "first", yes, tasks.Stored)
	r.Exec(`UPDATE semel.task_routes SET dropped_at = dropped_at - interval '1 year'`)
	r.signal("k", "second", yes, tasks.Late)
}

func TestCancelOfChildrenWritesNothingForOtherConsumers(t *testing.T) {
	const children = 20
	r := newRig(t)
	for i := range 30 {
		must(t, task.Enrol(t.Context(), r.DB(), fmt.Sprint("other-", i), false, fmt.Sprint("tasks.other.", i)))
	}
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		for i := range task.Data {
			await.Start[string](ctx, fmt.Sprint(i), []string{"tasks.job", "tasks.pay"}[i%2], 0)
		}
		return approval(ctx, task)
	}))
	r.submit("k", children)
	r.waitCount(1+children/2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	r.cancel("k", tasks.Delivered)
	wantEqual(t, "rows of the children", r.Count(`SELECT count(*) FROM semel.task_keys WHERE key <> 'k'`), children/2)
	r.run(r.payer(func() { t.Error("a cancelled child ran") }))
	r.waitCount(children, `SELECT count(*) FROM semel.task_keys WHERE parent = 'k' AND outcome = 'abandoned'`)
}

func TestCancelReachesADeadChildAndAChildsHandoff(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		switch task.Data {
		case 1:
			_, err := r.charge.Do(ctx, "seat", 1)
			return "", errors.Join(err, errors.New("the airline is down"))
		case 2:
			return handToPayer(ctx, task)
		}
		_, _ = await.All(ctx, await.Start[string](ctx, "book", "tasks.job", 1), await.Start[string](ctx, "bill", "tasks.job", 2))
		return approval(ctx, task)
	}))
	r.submit("k", 0)
	r.waitCount(2, `SELECT count(*) FROM endings WHERE outcome IN ('dead', 'done')`)
	r.cancel("k", tasks.Delivered)
	r.waitCount(2, `SELECT count(*) FROM endings WHERE outcome = 'cancelled'`)
	wantEqual(t, "undos and parked tasks", fmt.Sprint(r.undos.Load(), r.Count(`SELECT count(*) FROM semel.task_pending`)), "1 0")
	r.run(r.payer(func() {}))
	r.wantUnpaid(testenv.Value[string](r.Env, `SELECT key FROM endings WHERE outcome = 'done'`))
}

func TestOperatorWhoForgetsTheScopeIsRefused(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(approval))
	must(t, consumer.Submit(semel.WithScope(t.Context(), "acme"), r.JS, "tasks.job", "k", 0))
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	request := admin.SignalRequest{Key: "k", Name: "approval", ID: "1", Payload: []byte(`{"approved":true}`), Actor: "ann"}
	_, signalled := operator.Signal(t.Context(), request)
	_, sent := operator.Send(t.Context(), request)
	_, cancelled := operator.Cancel(t.Context(), admin.CancelRequest{Key: "k", Actor: "ann"})
	for _, err := range []error{signalled, sent, cancelled} {
		if !errors.Is(err, admin.ErrInvalid) || !strings.Contains(err.Error(), `"acme"`) {
			t.Errorf("got %v, want a refusal that names the scope", err)
		}
	}
	wantEqual(t, "receipts", r.Count(`SELECT count(*) FROM semel.task_receipts`), 0)
	receipt, err := operator.Cancel(t.Context(), admin.CancelRequest{Key: "k", EmptyScope: true, Actor: "ann"})
	must(t, err)
	wantEqual(t, "the receipt when the empty scope is meant", receipt.Status, tasks.Stored)
}

func TestCancelOutlastsTheDelayOfItsTask(t *testing.T) {
	r := newRig(t)
	r.run(r.payer(func() {}))
	box, err := outbox.New(outbox.Config{Name: "web"})
	must(t, err)
	const month = 30 * 24 * time.Hour
	must(t, pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
		return box.Enqueue(t.Context(), tx, "tasks.pay", "renewal", 0, outbox.Delay(month))
	}))
	r.cancel("renewal", tasks.Stored)

	r.Exec(`UPDATE semel.task_keys SET last_seen = last_seen - $1::interval`, month)
	_, err = task.PurgeRound(t.Context(), r.DB(), schema.Consumer{Name: "payer", Stream: "TASKS", Retention: schema.DefaultRetention}, time.Time{}, 100)
	must(t, err)
	r.Exec(`UPDATE semel.relay_outbox SET not_before = now(), due_at = now()`)
	r.wantUnpaid("renewal")
}

func TestBroadRedriveSkipsAChildThatItsParentHasOutlived(t *testing.T) {
	r := newRig(t)
	var mended atomic.Bool
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		switch {
		case task.Data == 1:
			_, err := await.Start[string](ctx, "book", "tasks.job", 0).Result(ctx)
			if _, dead := errors.AsType[*await.ChildError](err); !dead {
				return "", err
			}
			return "another airline", nil
		case !mended.Load():
			return "", errors.New("the airline is down")
		}
		return "booked", nil
	}))
	r.submit("parent", 1)
	r.submit("alone", 0)
	r.wantResult("parent", "another airline")
	r.waitPhase("alone", tasks.Dead)
	child := testenv.Value[string](r.Env, `SELECT key FROM semel.task_keys WHERE parent = 'parent'`)
	mended.Store(true)

	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	redrive := func(filter admin.Filter, dryRun bool) *admin.Result {
		result, err := operator.Do(t.Context(), admin.Request{Action: admin.Redrive, Filter: filter, DryRun: dryRun, Actor: "ann"})
		must(t, err)
		return result
	}
	for _, dryRun := range []bool{true, false} {
		result := redrive(admin.Filter{State: "dead"}, dryRun)
		wantEqual(t, "applied and skipped", fmt.Sprint(result.Applied, result.Skipped), "1 1")
	}
	r.wantResult("alone", "booked")
	r.waitPhase(child, tasks.Dead)
	if shown := redrive(admin.Filter{Key: child}, true).Targets[0]; shown.Skipped != "" || !strings.Contains(shown.What, "its parent has been told") {
		t.Errorf("the preview of the child by its key is %+v", shown)
	}
}

func TestChildIsNotAnsweredByAConsumerThatOnlyWatches(t *testing.T) {
	r := newRig(t)
	r.run(r.payer(func() {}))()
	audit := r.bare("audit")
	consumer.Handle(audit, "tasks.*", func(context.Context, pgx.Tx, *consumer.Task[int]) (struct{}, error) { return struct{}{}, nil })
	r.run(audit)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		return await.Start[string](ctx, "part", []string{"tasks.pay", "tasks.watched"}[task.Data], 0).Result(ctx)
	}))
	r.submit("k", 0)
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE parent = 'k' AND outcome = 'done'`)
	r.run(r.payer(func() {}))
	r.waitCount(1, `SELECT count(*) FROM endings`)
	wantEqual(t, "the parent's ending", r.endings("k"), "done")

	r.submit("with no other consumer", 1)
	r.waitCount(1, `SELECT count(*) FROM endings WHERE reason LIKE '%gave none%'`)
}
