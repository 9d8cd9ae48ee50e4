package admin_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// gate holds a handler until the test lets it go on.
type gate struct{ reached, open chan struct{} }

func newGate() gate { return gate{make(chan struct{}, 100), make(chan struct{})} }

func (g gate) pass(ctx context.Context) {
	g.reached <- struct{}{}
	select {
	case <-g.open:
	case <-ctx.Done():
	}
}

func (d desk) longWorker(handler func(context.Context) error) {
	config := d.Config("shop")
	config.Lease = testenv.Timeout
	w := d.worker(config)
	consumer.HandleLong(w, "tasks.shop.book", func(ctx context.Context, task *consumer.LongTask[int]) (int, error) {
		if err := handler(ctx); err != nil {
			return 0, err
		}
		tx, err := task.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1, '')`, task.Key)
		}
		return 0, err
	})
	d.Run(d.t.Context(), w)
	d.submit("tasks.shop.book", "k")
}

func TestRunningTaskAndCallInFlightAreLeftAlone(t *testing.T) {
	d, g := newDesk(t), newGate()
	call := effect.Effect[int, int]{Name: "charge", Call: func(ctx context.Context, _ string, _ int) (int, error) {
		g.pass(ctx)
		return 1, nil
	}}
	d.longWorker(func(ctx context.Context) error {
		_, err := call.Do(ctx, "deposit", 1)
		return err
	})
	testenv.Receive(t, "the call", g.reached)
	for _, action := range []admin.Action{admin.Redrive, admin.Discard, admin.Abandon, admin.ResolveDone, admin.ResolveAbsent} {
		d.do(onKey(action, "k"), 0, 1)
	}
	close(g.open)
	d.await(1, `SELECT count(*) FROM orders`)
}

func TestDiscardFencesTheHolderOfALapsedLease(t *testing.T) {
	d, g := newDesk(t), newGate()
	config := d.Config("shop")
	config.Lease, config.Concurrency = 10*testenv.Timeout, 1 // It neither renews nor takes the task over.
	w := d.worker(config)
	consumer.HandleLong(w, "tasks.shop.book", func(ctx context.Context, task *consumer.LongTask[int]) (int, error) {
		g.pass(ctx)
		tx, err := task.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1, '')`, task.Key)
		}
		return 0, err
	})
	stop := d.Run(t.Context(), w)
	d.submit("tasks.shop.book", "k")
	testenv.Receive(t, "the handler", g.reached)
	d.Exec(`UPDATE semel.task_pending SET due_at = now()`)
	d.do(onKey(admin.Discard, "k"), 1, 0)
	close(g.open)
	stop()
	d.require(0, `SELECT count(*) FROM orders`)
	d.require(0, `SELECT count(*) FROM semel.task_pending`)
	d.require(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'discarded'`)
}

func lostCall(calls *atomic.Int32) effect.Effect[int, int] {
	return effect.Effect[int, int]{Name: "charge", Call: func(context.Context, string, int) (int, error) {
		calls.Add(1)
		return 0, errors.New("504")
	}}
}

// The task is running, so the operator cannot wake it, and it is about to be
// held for an effect that no longer needs anyone.
func TestResolveWhileTheTaskIsAboutToBeHeld(t *testing.T) {
	t.Parallel()
	for action, output := range map[admin.Action]string{admin.ResolveDone: "1", admin.ResolveAbsent: ""} {
		t.Run(string(action), func(t *testing.T) {
			d, g := newDesk(t), newGate()
			var calls atomic.Int32
			d.longWorker(func(ctx context.Context) error {
				_, err := lostCall(&calls).Do(ctx, "deposit", 1)
				if err != nil && !strings.Contains(err.Error(), "resolved as absent") {
					g.pass(ctx)
				}
				return err
			})
			testenv.Receive(t, "the unknown outcome", g.reached)
			d.do(admin.Request{Action: action, All: true, Output: []byte(output)}, 1, 0)
			close(g.open)
			d.await(1, `SELECT (SELECT count(*) FROM orders) + count(*) FROM semel.task_pending WHERE state = 'retrying' AND error LIKE '%resolved as absent%'`)
			if calls.Load() != 1 {
				t.Errorf("%d calls", calls.Load())
			}
		})
	}
}

// What the provider said of the first call is no answer about the second.
func TestAbsentCountsForOneCallOnly(t *testing.T) {
	d := newDesk(t)
	var calls atomic.Int32
	d.longWorker(func(ctx context.Context) error {
		_, err := lostCall(&calls).Do(ctx, "deposit", 1)
		return err
	})
	const held = `SELECT count(*) FROM semel.task_pending p, semel.journal_effects e WHERE p.state = 'held' AND e.attempt = $1`
	d.await(1, held, 1)
	list, err := d.Effects(t.Context(), admin.Filter{}, admin.Page{})
	d.must(err)
	d.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '1 h'`)
	d.do(onRef(admin.ResolveAbsent, list.Items[0].Ref), 1, 0)
	d.await(1, held, 2)
	d.do(onRef(admin.ResolveAbsent, list.Items[0].Ref), 0, 1)
	d.require(1, held, 2)
}

// race starts an action while a worker's transaction has run first. Once the
// action waits, the transaction runs then and commits. It returns why the target
// was skipped.
func (d desk) race(r admin.Request, reset, first, then string) string {
	ctx := d.t.Context()
	for r.Actor = "tester"; ; {
		d.Exec(reset)
		results := make(chan *admin.Result, 1)
		d.must(pgx.BeginFunc(ctx, d.Pool, func(tx pgx.Tx) error {
			_, firstErr := tx.Exec(ctx, first)
			go func() {
				result, err := d.Do(ctx, r)
				if err != nil {
					d.t.Error(err)
				}
				results <- result
			}()
			testenv.Eventually(d.t, "the action to wait", func() bool {
				return len(results) > 0 || d.Count(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > 0
			})
			_, thenErr := tx.Exec(ctx, then)
			return errors.Join(firstErr, thenErr)
		}))
		// On a slow machine the action gives up before the commit.
		if why := testenv.Receive(d.t, "the action", results).Targets[0].Skipped; !strings.Contains(why, "locked") {
			return why
		}
	}
}

const takeTask = `UPDATE semel.task_pending SET state = 'running', token = gen_random_uuid(), due_at = now() + '1 h'`

func TestTargetIsJudgedAgainUnderItsLock(t *testing.T) {
	d := newDesk(t)
	why := d.race(onKey(admin.Discard, d.Park("snoozed").Key), `UPDATE semel.task_pending SET state = 'retrying'`, takeTask, `SELECT`)
	if !strings.Contains(why, "running") {
		t.Errorf("the task was skipped because %q", why)
	}
	d.require(1, `SELECT count(*) FROM semel.task_pending`)
}

// The worker has locked the key, and found the effect still unknown.
func TestResolveWakesATaskThatIsBeingParked(t *testing.T) {
	d := newDesk(t)
	d.race(found(d.Park("effect_unknown").Key), takeTask,
		`SELECT FROM semel.task_keys FOR UPDATE`, `UPDATE semel.task_pending SET state = 'held', token = NULL, due_at = NULL`)
	d.require(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'retrying' AND due_at <= now()`)
}

func TestLockedTaskCostsOnlyItself(t *testing.T) {
	d := newDesk(t)
	_, stop := d.deadTasks(3)
	stop()
	tx, err := d.Pool.Begin(t.Context())
	d.must(err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), `SELECT FROM semel.task_keys WHERE key = 'k1' FOR UPDATE`)
	d.must(err)
	d.do(admin.Request{Action: admin.Discard, All: true}, 2, 1)
	d.require(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'k1'`)
	d.require(2, `SELECT count(*) FROM semel.admin_audit`)
}

func TestOperatorsRaceAWorkerAndDuplicates(t *testing.T) {
	const tasks = 120
	d := newDesk(t)
	open, _ := d.deadTasks(tasks)
	open.Store(true)
	var discarded atomic.Int64
	act := func(action admin.Action, filter admin.Filter) {
		result, err := d.Do(t.Context(), admin.Request{Action: action, Filter: filter, All: true, Actor: "tester"})
		if err != nil {
			t.Error(err)
		} else if action == admin.Discard {
			discarded.Add(int64(result.Applied))
		}
	}
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			for i := range tasks {
				key := fmt.Sprint("k", i)
				switch {
				case worker == 0:
					if err := consumer.Submit(t.Context(), d.JS, []string{"tasks.shop.even", "tasks.shop.odd"}[i%2], key, 1); err != nil {
						t.Error(err)
					}
				case worker == 1 && i%10 == 0:
					act(admin.Redrive, admin.Filter{})
				case worker > 1 && i%2 == 0:
					act(admin.Discard, admin.Filter{Key: key})
				}
			}
		})
	}
	wg.Wait()
	testenv.Eventually(t, "all to be settled", func() bool {
		act(admin.Redrive, admin.Filter{State: "dead"})
		return d.Count(`SELECT count(*) FROM semel.task_pending`) == 0
	})
	d.require(int(discarded.Load()), `SELECT count(*) FROM semel.admin_audit WHERE action = 'discard'`)
	d.require(int(discarded.Load()), `SELECT count(*) FROM semel.task_keys WHERE outcome = 'discarded'`)
	d.require(tasks, `SELECT count(*) FROM semel.task_keys k WHERE (SELECT count(*) FROM orders WHERE key = k.key) = (outcome = 'done')::int`)
}
