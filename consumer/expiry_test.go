package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

func (r *rig) orderBy(expiry time.Time, id string) {
	r.t.Helper()
	must(r.t, consumer.Submit(r.ctx(), r.JS, placeOrder, id, order{ID: id}, outbox.Expires(expiry)))
}

// waitOutcomes waits until the finished keys are as in "a done, b expired".
func (r *rig) waitOutcomes(want string) {
	r.t.Helper()
	testenv.Eventually(r.t, "the keys are: "+want, func() bool {
		return want == testenv.Value[string](r.Env,
			`SELECT coalesce(string_agg(key || ' ' || outcome, ', ' ORDER BY key), '') FROM semel.task_keys WHERE finished_at IS NOT NULL`)
	})
}

// skippable is a clock for a worker, which moves every expiry into the past once it is set.
func skippable() (context.Context, *atomic.Bool) {
	skipped := new(atomic.Bool)
	return probe.WithClock(context.Background(), func(time.Time) time.Duration {
		if skipped.Load() {
			return 48 * time.Hour
		}
		return 0
	}), skipped
}

func tomorrow() time.Time { return time.Now().Add(24 * time.Hour) }

func TestATaskPastItsExpiryNeverRunsAndAllAreToldSo(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		r.Exec(`CREATE TABLE endings (line text)`)
		past := time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)
		r.orderBy(tomorrow(), "a")
		r.orderBy(past, "b")
		r.order("c")
		r.publish(placeOrder, nats.Header{semel.HeaderKey: {"d"}, "semel-expires": {"2020-01-02t04:04:05+01:00"}}, `not even JSON`)
		r.run(m.placing(r.worker(func(cfg *consumer.Config) {
			cfg.OnEnd = func(ctx context.Context, tx pgx.Tx, end consumer.EndedTask) error {
				_, err := tx.Exec(ctx, `INSERT INTO endings VALUES (trim($1))`, end.Identity.Key+" "+end.Outcome+" "+end.Reason)
				return err
			}
		}), anything))
		r.waitOutcomes("a done, b expired, c done, d expired")

		_, err := r.ask("b", order{ID: "b"})
		if !errors.Is(err, semel.ErrExpired) || !errors.Is(err, semel.ErrGivenUp) {
			t.Errorf("a duplicate with no expiry got %v", err)
		}
		first, err := consumer.SubmitAndWait[receipt](r.ctx(), r.JS, placeOrder, "a", order{ID: "a"}, outbox.Expires(past))
		must(t, err)
		wantEqual(t, "the answer to a late duplicate", first.ID, "a")
		r.WantRows(`SELECT id FROM orders ORDER BY id`, "a", "c")
		const why = " expired it had not begun by 2020-01-02T03:04:05Z"
		r.WantRows(`SELECT line FROM endings ORDER BY line`, "a done", "b"+why, "c done", "d"+why)

		client, err := tasks.New(tasks.Config{Pool: r.Pool})
		must(t, err)
		state, err := client.State(r.ctx(), "b")
		must(t, err)
		wantEqual(t, "state", string(state.Phase)+" "+state.Reason, "given_up expired")
	})
}

func TestATaskExpiresBehindAnotherAndOneThatHasBegunDoesNot(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		ctx, skipped := skippable()
		r.orderBy(tomorrow(), "a-1")
		r.orderBy(tomorrow(), "a-2")
		r.order("a-3")
		r.runIn(ctx, m.placing(r.worker(byAccount), func(_ context.Context, task *orderTask) error {
			if task.Key == "a-1" && task.Attempt == 1 {
				skipped.Store(true)
				return errors.New("not yet")
			}
			return nil
		}))
		r.waitOutcomes("a-1 done, a-2 expired, a-3 done")
	}, each, group, long)
}

func TestATaskExpiresWhileItsGroupRuns(t *testing.T) {
	r := newRig(t)
	expiry := time.Now().Add(time.Second)
	r.order("a", "b")
	r.orderBy(expiry, "c")
	r.order("d")
	r.run(group.placing(r.worker(group.together(4)), func(_ context.Context, task *orderTask) error {
		if task.Key == "b" {
			time.Sleep(time.Until(expiry))
		}
		return nil
	}))
	r.waitOutcomes("a done, b done, c expired, d done")
}

func TestALongTaskThatWasCutOffDoesNotExpire(t *testing.T) {
	r := newRig(t)
	r.orderBy(tomorrow(), "a")
	bank := new(longBank)
	r.longFreeze(probe.AfterOutcome, longCalling(bank.blind(), "card"))
	ctx, skipped := skippable()
	skipped.Store(true)
	r.runIn(ctx, r.longWorker(longCalling(bank.blind(), "card"), leaseOf(time.Second)))
	r.waitOutcomes("a done")
	wantEqual(t, "charges", bank.charges.Load(), 1)
}

func TestAnExpiredTaskDoesNotRunWhenItsHookFails(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		var mended atomic.Bool
		r.orderBy(time.Now().Add(-time.Second), "a")
		r.run(m.placing(r.worker(attemptsOf(2), func(cfg *consumer.Config) {
			cfg.OnEnd = func(_ context.Context, _ pgx.Tx, end consumer.EndedTask) error {
				if end.Outcome == "expired" && !mended.Load() {
					return errors.New("broken")
				}
				return nil
			}
		}), anything))
		r.waitParked("a", "dead")
		mended.Store(true)
		r.longOperate(admin.Redrive, "a")
		r.waitOutcomes("a expired")
		r.wantCount(0, `SELECT count(*) FROM orders`)
	})
}

func TestATaskWithABadExpiryIsKeptAndRunsWhenRedriven(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		bad := [][]string{{"tomorrow"}, {""}, {"2030-01-31"}, {"2030-01-31T17:00:00"}, {"2030-01-31T17:00:00Z", "2031-01-31T17:00:00Z"}}
		r.order("a", "b")
		for i, values := range bad {
			r.publish(placeOrder, nats.Header{semel.HeaderKey: {fmt.Sprint("bad", i)}, semel.HeaderExpires: values}, `{"id":"bad"}`)
		}
		r.publish(placeOrder, nats.Header{semel.HeaderKey: {"a"}, semel.HeaderExpires: {"never"}}, `{"id":"a"}`)
		r.run(m.placing(r.worker(concurrencyOf(1)), anything))
		for i := range bad {
			r.wantParked(fmt.Sprint("bad", i), "dead", "bad_expiry", semel.HeaderExpires)
		}
		r.longOperate(admin.Redrive, "bad0")
		r.waitOutcomes("a done, b done, bad0 done")
	})
}

func TestABadExpiryIsRefusedWhenItIsSent(t *testing.T) {
	r := newRig(t)
	for cause, option := range map[string]outbox.Option{
		"RFC 3339":       outbox.Header(semel.HeaderExpires, "soon"),
		"10000-":         outbox.Expires(time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)),
		"need an outbox": outbox.Delay(time.Hour),
	} {
		wantError(t, consumer.Submit(r.ctx(), r.JS, placeOrder, "a", order{}, option), cause)
	}
	wantEqual(t, "messages", len(r.Messages("TASKS")), 0)
}

func TestAParentIsToldThatItsChildExpired(t *testing.T) {
	r := newRig(t)
	w := each.placing(r.worker(), anything)
	consumer.HandleLong(w, "tasks.parent", func(ctx context.Context, _ *longTask) (string, error) {
		_, err := await.Start[receipt](ctx, "child", placeOrder, order{ID: "child"}, outbox.Expires(time.Now())).Result(ctx)
		if child, ended := errors.AsType[*await.ChildError](err); ended {
			return child.Outcome + ": " + child.Cause, nil
		}
		return "", err
	})
	r.run(w)
	told, err := consumer.SubmitAndWait[string](r.ctx(), r.JS, "tasks.parent", "parent", order{})
	must(t, err)
	if !strings.HasPrefix(told, "expired: it had not begun by ") {
		t.Errorf("the parent was told %q", told)
	}
	r.wantCount(0, `SELECT count(*) FROM orders`)
}

func TestATaskThatMayHaveBegunInLostCommitsIsHeldAndNotExpired(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		r.orderBy(time.Now(), "old")
		r.Exec(`INSERT INTO semel.recovery_losses (consumer, broker_time, acked_through) VALUES ('orders', clock_timestamp(), 0)`)
		r.orderBy(time.Now(), "young")
		r.run(m.placing(r.worker(), anything))
		r.wantParked("old", "held", "unclassified", "may have begun")
		r.longOperate(admin.Redrive, "old")
		r.waitOutcomes("old done, young expired")
	}, group, long)
}
