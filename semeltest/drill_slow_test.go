//go:build slow || deployment

package semeltest_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/semeltest"
)

func TestDrillCatchesALabelThatChanges(t *testing.T) {
	t.Parallel()
	r := drillPayment(t, func(ctx context.Context, b *bank) (string, error) {
		charge := b.effect()
		return charge.Do(ctx, semel.NewKey(), 100)
	})
	r.want("with a crash after effect's outcome is stored (charge): unfinished", "held (look_alike)",
		"with a crash after effect's call (charge): unfinished\n  task \"k\" of pay is held (effect_unknown)")
}

func TestDrillPassesTheRightAgentsAndCrashesThemAtEveryStep(t *testing.T) {
	t.Parallel()
	rounds := 0
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		rounds++
		b := &bank{}
		charge := b.effect()
		agent(env, "plan", func(ctx context.Context, task *consumer.LongTask[int]) (string, error) {
			cents, err := effect.Memo(ctx, "price", func(context.Context) (int, error) { return time.Now().Nanosecond(), nil })
			if err != nil {
				return "", err
			}
			task.Handoff("pay", "tasks.pay", cents)
			return charge.Do(ctx, "deposit", cents)
		})
		agent(env, "pay", func(ctx context.Context, task *consumer.LongTask[int]) (string, error) {
			return charge.Do(ctx, "deposit", task.Data)
		})
		env.Submit("tasks.plan", "k", 0)
		return func() error {
			if handoffs := env.Messages("tasks.pay"); len(handoffs) != 1 || handoffs[0].Identity.Key != "k" || len(env.Parked()) > 0 {
				return fmt.Errorf("handoffs: %v", handoffs)
			}
			return b.chargedOnce()
		}
	})
	// All twelve steps for the first agent, and four for the second, which only replays.
	// Then the reruns: with no failure, and with one of the memo and of the charge.
	if want := 2 + 12 + 4 + 3; rounds != want {
		t.Errorf("%d rounds, want %d", rounds, want)
	}
}

func TestDrillWaitsForTasksThatAreQueued(t *testing.T) {
	t.Parallel()
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		env.Exec(`CREATE TABLE postings (position bigserial, n int)`)
		env.Worker("accounts", func(cfg consumer.Config) (*consumer.Worker, error) {
			cfg.OrderingKey = func(consumer.Message) (string, error) { return "a1", nil }
			w, err := consumer.New(cfg)
			if err == nil {
				consumer.Handle(w, "tasks.post", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (struct{}, error) {
					_, err := tx.Exec(ctx, `INSERT INTO postings (n) VALUES ($1)`, task.Data)
					return struct{}{}, err
				})
			}
			return w, err
		})
		env.Submit("tasks.post", "first", 1)
		env.Submit("tasks.post", "second", 2)
		return func() error {
			var got string
			err := env.Pool.QueryRow(t.Context(), `SELECT coalesce(string_agg(n::text, ' ' ORDER BY position), '') FROM postings`).Scan(&got)
			if err == nil && got != "1 2" {
				return fmt.Errorf("the postings are %q", got)
			}
			return err
		}
	})
}

func TestDrillCrashesAtEveryStepOfAWait(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	rounds := 0
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		approvals(env, func(ctx context.Context) error {
			_, err := await.Start[int](ctx, "check", "tasks.check", 0).Result(ctx)
			return err
		})
		env.Submit("tasks.approve", "a", 0)
		env.Then(func() { env.Advance(2 * day) })
		env.Then(func() { env.Signal("a", "approval", "yes") })
		rounds++
		checks := 0
		return func() error {
			if children := len(env.Messages("tasks.check")); children != 1 {
				return fmt.Errorf("%d children", children)
			}
			checks++
			if err := endings(env, `a done"yes"`); err != nil || checks == 1 || rounds == 1 {
				return err
			}
			return errSound
		}
	})
	for _, failure := range r.failures {
		if !strings.Contains(failure, errSound.Error()) {
			t.Error(failure)
		}
	}
	r.want("before message or child is sent (check)", "after message or child is sent (check)", "before wait is opened (approval)",
		"after wait is looked at (approval)", "after wait is looked at (approval, number 2)",
		"before waiting task is parked", "after waiting task is parked")
}

func TestDrillPassesTheRightShortHandlers(t *testing.T) {
	t.Parallel()
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		env.Exec(`CREATE TABLE orders (id text)`)
		env.Worker("orders", func(cfg consumer.Config) (*consumer.Worker, error) {
			w, err := newOrdersWorker(cfg)
			if err == nil {
				consumer.HandleBatch(w, "tasks.orders.import", func(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[Order]) ([]int, error) {
					_, err := tx.Exec(ctx, `INSERT INTO orders SELECT generate_series(1, $1)::text`, len(tasks))
					return make([]int, len(tasks)), err
				})
				consumer.HandlePipelined(w, "tasks.orders.copy", func(_ context.Context, writes *consumer.Writes, task *consumer.Task[Order]) (int, error) {
					writes.Exec(`INSERT INTO orders VALUES ($1)`, task.Key)
					task.Emit("copied", "events.copied", task.Data)
					return 0, nil
				})
			}
			return w, err
		})
		env.Submit("tasks.orders.place", "k1", Order{"o1"})
		env.Submit("tasks.orders.import", "k2", Order{"o2"})
		env.Submit("tasks.orders.copy", "k3", Order{"o3"})
		return func() error {
			if rows, events := env.Count(`SELECT count(*) FROM orders`), len(env.Messages("events.>")); rows != 3 || events != 2 {
				return fmt.Errorf("%d rows and %d events", rows, events)
			}
			return nil
		}
	})
}

func TestDrillCatchesACallOutsideTheLedger(t *testing.T) {
	t.Parallel()
	r := drillPayment(t, func(ctx context.Context, b *bank) (string, error) { return b.charge(ctx, "", 100) })
	r.want("with a crash before commit (tasks.pay): 2 charges")
	if r.has("after claim") || r.has("after commit") {
		t.Errorf("a harmless step was blamed: %q", r.failures)
	}
}

// drillFallback drills a handler that charges through a second bank if the first fails.
func drillFallback(t *testing.T, afterFailure func(fallBack func() (string, error)) (string, error)) (r *recorder, fellBack int) {
	r = &recorder{T: t}
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		b := &bank{}
		first, second := b.effect(), b.effect()
		second.Name = "second bank"
		agent(env, "pay", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
			receipt, err := first.Do(ctx, "order", 100)
			if err == nil || effect.MustReturn(err) {
				return receipt, err
			}
			return afterFailure(func() (string, error) { return second.Do(ctx, "order", 100) })
		})
		env.Submit("tasks.pay", "k", 100)
		return func() error {
			if env.FailedCall() == "charge" {
				fellBack = env.Count(`SELECT count(*) FROM semel.journal_effects WHERE name = 'second bank' AND state = 'done'`)
			}
			return b.chargedOnce()
		}
	})
	return r, fellBack
}

func TestDrillFailsEachCallAndPassesARightFallback(t *testing.T) {
	t.Parallel()
	r, fellBack := drillFallback(t, func(fallBack func() (string, error)) (string, error) { return fallBack() })
	if len(r.failures) > 0 || fellBack != 1 {
		t.Errorf("it fell back %d times: %q", fellBack, r.failures)
	}
}

func TestDrillCatchesAFallbackThatARerunDoesNotRetrace(t *testing.T) {
	t.Parallel()
	var once sync.Once
	r, _ := drillFallback(t, func(fallBack func() (string, error)) (receipt string, err error) {
		once.Do(func() { receipt, err = fallBack() }) // As a circuit breaker in memory would decide.
		return receipt, err
	})
	r.want("with a failed call (charge), and a rerun after each step: a rerun did not retrace the run before it", "second bank (order)")
	if len(r.failures) != 1 {
		t.Errorf("harmless rounds were blamed: %q", r.failures)
	}
}
