package await_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func (r *rig) wantCancelled(key string) {
	r.t.Helper()
	state := r.waitPhase(key, tasks.GivenUp)
	wantEqual(r.t, key, fmt.Sprint(state.Reason, " ", state.Cancelled, " ", r.endings(key)), "cancelled withdrawn cancelled")
}

func TestCancelReachesATaskWhereverItIs(t *testing.T) {
	r := newRig(t)
	r.cancel("before any worker", tasks.Stored)
	r.cancel("before any worker", tasks.Duplicate)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if _, err := r.charge.Do(ctx, "fee", 1); err != nil {
			return "", err
		}
		switch task.Key {
		case "running":
			<-ctx.Done()
		case "waiting":
			return approval(ctx, task)
		case "retrying":
			return "", semel.Snooze(time.Hour)
		case "held":
			return "", semel.Unknown(errors.New("lost"))
		case "dead":
			return "", errors.New("broken")
		}
		return "done", nil
	}, func(cfg *consumer.Config) { cfg.OnEnd, cfg.Lease = ignoringDeaths(cfg.OnEnd), 2*time.Second }))
	r.cancel("before the task", tasks.Stored)
	r.signal("before the task", "approval", yes, tasks.Late)
	for _, key := range []string{"before any worker", "before the task", "before the task"} {
		r.submit(key, 0)
		r.wantCancelled(key)
	}
	wantEqual(t, "runs", r.runs.Load(), 0)

	for i, phase := range []tasks.Phase{tasks.Running, tasks.Waiting, tasks.Retrying, tasks.Held, tasks.Dead} {
		key := string(phase)
		r.submit(key, 0)
		r.waitCount(1, `SELECT count(*) FROM semel.journal_effects WHERE key = $1 AND state = 'done'`, key)
		r.waitPhase(key, phase)
		r.cancel(key, tasks.Delivered)
		r.cancel(key, tasks.Duplicate)
		r.waitCount(1, `SELECT count(*) FROM endings WHERE key = $1`, key)
		r.wantCancelled(key)
		wantEqual(t, "undos", int(r.undos.Load()), i+1)
	}
	r.submit("done", 0)
	r.wantResult("done", "done")
	r.cancel("done", tasks.Late)
	r.wantResult("done", "done")
}

func ignoringDeaths(hook func(context.Context, pgx.Tx, consumer.EndedTask) error) func(context.Context, pgx.Tx, consumer.EndedTask) error {
	return func(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) error {
		if task.Outcome == "dead" {
			return nil
		}
		return hook(ctx, tx, task)
	}
}

func TestCallInFlightIsSettledAndUndoneAndNoOtherBegins(t *testing.T) {
	r, calling, cancelled := newRig(t), make(chan struct{}), make(chan struct{})
	r.charge.Call = func(context.Context, string, int) (int, error) {
		if r.calls.Add(1) == 1 {
			close(calling)
			<-cancelled
		}
		return 1, nil
	}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, _ = r.charge.Do(ctx, "first", 1)
		_, _ = r.charge.Do(ctx, "second", 2)
		await.Start[int](ctx, "part", "tasks.part", 1)
		return "done", nil
	}, func(cfg *consumer.Config) { cfg.Lease = time.Minute }))
	r.submit("k", 0)
	testenv.Receive(t, "the call", calling)
	r.cancel("k", tasks.Delivered)
	close(cancelled)
	r.wantCancelled("k")
	wantEqual(t, "calls, undos and children", fmt.Sprint(r.calls.Load(), r.undos.Load(), r.Count(`SELECT count(*) FROM semel.journal_waits`)), "1 1 0")
}

func TestCancelReachesDescendants(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			return approval(ctx, task)
		}
		await.Start[string](ctx, "unserved", "tasks.elsewhere", 0)
		return await.Start[string](ctx, "down", "tasks.job", task.Data-1).Result(ctx)
	}))
	r.submit("k", 2)
	r.waitCount(3, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	r.cancel("k", tasks.Delivered)
	wantEqual(t, "keys that are cancelled with it", r.Count(`SELECT count(*) FROM semel.journal_answers WHERE kind = 'cancel'`), 5)
	r.waitCount(3, `SELECT count(*) FROM endings WHERE outcome = 'cancelled'`)
}

func TestAbandoningCancelsTheChildren(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			return approval(ctx, task)
		}
		await.Start[string](ctx, "down", "tasks.job", 0)
		return "", semel.Abandon(errors.New("never mind"))
	}))
	r.submit("k", 1)
	r.waitCount(1, `SELECT count(*) FROM endings WHERE outcome = 'cancelled'`)
	r.waitCount(1, `SELECT count(*) FROM endings WHERE outcome = 'abandoned' AND reason LIKE '%never mind%'`)
}

func TestCancelWaitsForAShortTasksClaim(t *testing.T) {
	r, entered, proceed := newRig(t), make(chan struct{}), make(chan struct{})
	w := r.worker(approval)
	consumer.Handle(w, "tasks.short", func(context.Context, pgx.Tx, *consumer.Task[int]) (string, error) {
		close(entered)
		<-proceed
		return "done", nil
	})
	r.run(w)
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.short", "k", 0))
	testenv.Receive(t, "the handler runs", entered)
	var cancelling sync.WaitGroup
	cancelling.Go(func() { r.cancel("k", tasks.Late) })
	r.waitCount(1, `SELECT least(count(*), 1) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
	close(proceed)
	cancelling.Wait()
	r.wantResult("k", "done")
}

func TestTaskThatIsCancelledFromItsOwnGroupDoesNotCommit(t *testing.T) {
	t.Parallel()
	type short = consumer.Task[string]
	for name, register := range map[string]func(*consumer.Worker, func(context.Context, pgx.Tx, *short) (int, error)){
		"group": func(w *consumer.Worker, replace func(context.Context, pgx.Tx, *short) (int, error)) {
			consumer.Handle(w, "tasks.short", replace, consumer.GroupCommit(8))
		},
		"batch": func(w *consumer.Worker, replace func(context.Context, pgx.Tx, *short) (int, error)) {
			consumer.HandleBatch(w, "tasks.short", func(ctx context.Context, tx pgx.Tx, batch []*short) (_ []int, err error) {
				for _, task := range batch {
					_, failure := replace(ctx, tx, task)
					err = errors.Join(err, failure)
				}
				return make([]int, len(batch)), err
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			const pairs = 20
			for i := range pairs {
				must(t, consumer.Submit(t.Context(), r.JS, "tasks.short", fmt.Sprint("new-", i), fmt.Sprint("old-", i)))
				must(t, consumer.Submit(t.Context(), r.JS, "tasks.short", fmt.Sprint("old-", i), ""))
			}
			w := r.worker(approval, func(cfg *consumer.Config) { cfg.Concurrency = 1 })
			register(w, func(ctx context.Context, tx pgx.Tx, task *short) (int, error) {
				row := task.Key
				if task.Data != "" {
					receipt, _ := r.tasks.Cancel(ctx, tx, task.Data, "replaced") // Not even an error that is ignored lets both commit.
					row = task.Data + " " + string(receipt.Status)
				}
				_, err := tx.Exec(ctx, `INSERT INTO rows VALUES ($1)`, row)
				return 0, err
			})
			r.run(w)
			r.waitCount(2*pairs, `SELECT count(*) FROM endings`)
			wantEqual(t, "receipts that are true", r.Count(`SELECT count(*) FROM rows receipt WHERE key ~ ' (late|stored|delivered)$'
				AND (key LIKE '% late') = EXISTS (SELECT FROM rows WHERE key = split_part(receipt.key, ' ', 1))`), pairs)
		})
	}
}

func TestStoredCancelOutlastsTheShorterRetention(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(context.Context, *job) (string, error) { return "ran", nil }, func(cfg *consumer.Config) { cfg.Retention = time.Second }))
	r.Exec(`INSERT INTO semel.task_consumers (name, stream, durable, retention) VALUES ('other', 'TASKS', 'other', '1 hour')`)
	r.cancel("k", tasks.Stored)
	r.submit("later", 0)
	r.waitCount(1, `SELECT count(*) FROM endings`)
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys WHERE key = 'later'`)
	r.submit("k", 0)
	r.waitCount(2, `SELECT count(*) FROM endings`)
	wantEqual(t, "its ending", r.endings("k"), "cancelled")
}

func TestCancelSaysWhenAHandoffIsOnItsWay(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			return approval(ctx, task)
		}
		task.Handoff("here", "tasks.job", 0)
		task.Handoff("there", "tasks.elsewhere", 0)
		return "handed on", nil
	}))
	r.submit("k", 1)
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	receipt, err := r.tasks.Cancel(t.Context(), nil, "k", "")
	must(t, err)
	wantEqual(t, "the receipt", receipt, tasks.Receipt{Status: tasks.Delivered, HandedOn: true})
}

func TestCancelRacesWithCompletingAndFailing(t *testing.T) {
	const keys = 60
	r := newRig(t)
	write := func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (string, error) {
		_, err := tx.Exec(ctx, `INSERT INTO rows VALUES ($1)`, task.Key)
		if task.Data%3 == 0 && task.Attempt == 1 {
			err = errors.New("broken")
		}
		return "done", err
	}
	w := r.worker(func(ctx context.Context, task *job) (string, error) {
		tx, err := task.Tx(ctx)
		if err != nil {
			return "", err
		}
		return write(ctx, tx, &task.Task)
	}, func(cfg *consumer.Config) { cfg.MaxAttempts, cfg.MinBackoff = 2, time.Millisecond })
	consumer.Handle(w, "tasks.short", write, consumer.GroupCommit(8))
	r.run(w)
	random, receipts := rand.New(rand.NewPCG(1, 2)), map[string]tasks.Status{}
	for i := range keys {
		key := fmt.Sprint("k", i)
		must(t, consumer.Submit(t.Context(), r.JS, []string{"tasks.job", "tasks.short"}[i%2], key, i))
		time.Sleep(time.Duration(random.IntN(12_000)) * time.Microsecond) // To land anywhere in its life.
		receipt, err := r.tasks.Cancel(t.Context(), nil, key, "withdrawn")
		must(t, err)
		receipts[key] = receipt.Status
	}
	r.waitCount(keys, `SELECT count(*) FROM endings`)
	for key, status := range receipts {
		want := "cancelled 0"
		if status == tasks.Late {
			want = "done 1"
		}
		wantEqual(t, key+" after "+string(status), fmt.Sprint(r.endings(key), " ", r.Count(`SELECT count(*) FROM rows WHERE key = $1`, key)), want)
	}
}

func TestClosingHandlersSignalEachOther(t *testing.T) {
	r := newRig(t)
	var bothOpen sync.WaitGroup
	bothOpen.Add(2)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		tx, err := task.Tx(ctx)
		if err != nil {
			return "", err
		}
		bothOpen.Done()
		bothOpen.Wait()
		_, err = r.tasks.Signal(ctx, tx, fmt.Sprint(1-task.Data), "bye", yes)
		return "done", err
	}, func(cfg *consumer.Config) { cfg.Lease = time.Minute }))
	r.submit("0", 0)
	r.submit("1", 1)
	r.wantResult("0", "done")
	r.wantResult("1", "done")
	wantEqual(t, "runs", r.runs.Load(), 2)
}

func TestRunThatMissesItsCancelCommitsNothing(t *testing.T) {
	r, cancelled := newRig(t), make(chan struct{})
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		<-cancelled
		if task.Data == 0 {
			return "done", nil
		}
		tx, err := task.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, `INSERT INTO rows VALUES ($1)`, task.Key)
		}
		return "done", err
	}, func(cfg *consumer.Config) { cfg.Lease = time.Hour })) // So that no renewal tells it.
	keys := []string{"with no transaction", "with one"}
	for i, key := range keys {
		r.submit(key, i)
		r.waitPhase(key, tasks.Running)
		r.cancel(key, tasks.Delivered)
	}
	close(cancelled)
	r.waitCount(2, `SELECT count(*) FROM endings`)
	wantEqual(t, "endings and rows", fmt.Sprint(r.endings(keys[0]), " ", r.endings(keys[1]), " ", r.Count(`SELECT count(*) FROM rows`)), "cancelled cancelled 0")
}

func TestHandoffThatIsDroppedIsNoLongerOnItsWay(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(_ context.Context, task *job) (string, error) {
		task.Handoff("there", "nowhere", 0)
		return "handed on", nil
	}))
	r.submit("k", 0)
	r.operate(admin.Drop, "k")
	r.wantResult("k", "handed on")
	r.signal("k", "approval", yes, tasks.Late)
}
