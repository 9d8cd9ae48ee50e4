package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/testing/testenv"
)

// longDeploying runs before, snoozes, and from then on runs after.
func longDeploying(before, after longHandler) longHandler {
	var deployed atomic.Bool
	return func(ctx context.Context, task *longTask) error {
		if deployed.Load() {
			return after(ctx, task)
		}
		if err := before(ctx, task); err != nil {
			return err
		}
		deployed.Store(true)
		return semel.Snooze(time.Millisecond)
	}
}

func TestLongRenamedLabelIsHeldUntilAPersonDecides(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	r.order("o1")
	r.run(r.longWorker(longDeploying(longCalling(bank.blind(), "old"), longCalling(bank.blind(), "new"))))
	r.wantParked("o1", "held", "look_alike", `label "old"`)
	wantEqual(t, "charges while it is held", bank.charges.Load(), 1)
	r.longOperate(admin.Approve, "o1")
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wantEqual(t, "charges", bank.charges.Load(), 2)
}

func TestLongNewCallBesideAReachedOneIsNoRepeat(t *testing.T) {
	for name, reach := range map[string]func(e longEffect) longHandler{
		"in turn": func(e longEffect) longHandler { return longCalling(e, "a") },
		"inside a memo": func(e longEffect) longHandler {
			return func(ctx context.Context, task *longTask) error {
				_, err := effect.Memo(ctx, "turn", func(ctx context.Context) (string, error) { return e.Do(ctx, "a", task.Data.Cents) })
				return err
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, bank := newRig(t), new(longBank)
			r.order("o1")
			r.run(r.longWorker(longDeploying(reach(bank.blind()), func(ctx context.Context, task *longTask) error {
				var parallel errgroup.Group
				parallel.Go(func() error { return longCalling(bank.blind(), "b")(ctx, task) })
				time.Sleep(100 * time.Millisecond) // So that the new call usually comes first.
				return errors.Join(reach(bank.blind())(ctx, task), parallel.Wait())
			})))
			r.waitCount(1, `SELECT count(*) FROM orders`)
			wantEqual(t, "charges", bank.charges.Load(), 2)
		})
	}
}

func TestLongTaskThatPassesByACallIsHeld(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	r.order("o1")
	r.run(r.longWorker(longDeploying(longCalling(bank.blind(), "a"), longCalling(bank.blind()))))
	r.wantParked("o1", "held", "unreached_call", "charge (a)")
	r.wantCount(0, `SELECT count(*) FROM orders`)
}

func TestLongEffectUnderAnotherKeyKnowsItsTask(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(true)
	e := bank.blind()
	r.order("o1")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		if err := longCalling(e, "a")(semel.WithKey(ctx, "other"), task); err != nil {
			return err
		}
		return semel.Abandon(errors.New("sold out"))
	}, longEffects(e)))
	r.wantParked("o1", "held", "effect_unknown", `key "other"`)
	r.longOperate(admin.ResolveDone, "other")
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`)
	wantEqual(t, "charges and refunds", [2]int32{bank.charges.Load(), bank.refunds.Load()}, [2]int32{1, 1})
}

// longLookUp settles the task's effect from a program with no worker.
func (r *rig) longLookUp(bank *longBank, cents int) error {
	ledger, err := effect.NewLedger(effect.Config{Name: "reconciler", Pool: r.Pool, Logger: testenv.Logger(r.t)})
	if err == nil {
		_, err = bank.withLookup().Do(ledger.Context(semel.WithKey(r.t.Context(), "o1")), "a", cents)
	}
	return err
}

func TestLongEffectIsSettledOnlyWithItsTasksWakeUp(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(true)
	r.order("o1")
	r.run(r.longWorker(longCalling(bank.blind(), "a")))
	r.wantParked("o1", "held", "effect_unknown", "")
	cents := testenv.Value[int](r.Env, `SELECT convert_from(input, 'UTF8')::int FROM semel.journal_effects`)

	r.Exec(`CREATE FUNCTION crash() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''the wake-up fails''; END';
		CREATE TRIGGER fail BEFORE UPDATE ON semel.task_pending FOR EACH ROW EXECUTE FUNCTION crash()`)
	if err := r.longLookUp(bank, cents); !errors.Is(err, effect.ErrUnknown) {
		t.Fatalf("with a wake-up that fails, the lookup gave %v", err)
	}
	r.wantCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'unknown'`)

	r.Exec(`DROP TRIGGER fail ON semel.task_pending`)
	must(t, r.longLookUp(bank, cents))
	r.waitCount(1, `SELECT count(*) FROM orders`)
}

func TestLongEffectSettledWhileItsTaskIsBeingParkedWakesIt(t *testing.T) {
	r, bank := newRig(t), longLosingFirst(true)
	r.Exec(`CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
		CREATE TRIGGER stall BEFORE UPDATE ON semel.task_pending FOR EACH ROW WHEN (NEW.state = 'held') EXECUTE FUNCTION stall()`)
	gate, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer gate.Rollback(t.Context())
	_, err = gate.Exec(t.Context(), `SELECT pg_advisory_xact_lock(1)`)
	must(t, err)
	const waiting = `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`
	r.order("o1")
	r.run(r.longWorker(longCalling(bank.blind(), "a"), leaseOf(time.Minute)))
	r.waitCount(1, waiting)

	settled := make(chan error, 1)
	cents := testenv.Value[int](r.Env, `SELECT convert_from(input, 'UTF8')::int FROM semel.journal_effects`)
	go func() { settled <- r.longLookUp(bank, cents) }()
	r.waitCount(2, waiting)
	must(t, gate.Rollback(t.Context()))
	must(t, testenv.Receive(t, "the lookup", settled))
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wantEqual(t, "charges", bank.charges.Load(), 1)
}

func TestLongTaskThatSwallowsALimitIsParkedAtNoCost(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.blind()
	e.Limit = effect.Limit{Name: "bank", PerSecond: 0.4}
	r.order("o1")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		_ = longCalling(e, "a", "b")(ctx, task)
		return nil
	}, attemptsOf(1)))
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wantEqual(t, "charges", bank.charges.Load(), 2)
	r.wantNoAttemptSpent()

	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	status, err := operator.Status(t.Context())
	must(t, err)
	if len(status.Limits) != 1 || status.Limits[0].Name != "bank" || status.Limits[0].WaitedSeconds <= 0 {
		t.Errorf("the status shows the limits %+v", status.Limits)
	}
}

func TestLongPermitIsKeptForLongerThanALease(t *testing.T) {
	r := newRig(t)
	r.order("o1")
	r.run(r.longWorker(func(ctx context.Context, _ *longTask) error {
		_, err := effect.LimitedMemo(ctx, effect.Limit{Name: "model", AtOnce: 1}, "plan", func(context.Context) (int, error) {
			first := testenv.Value[time.Time](r.Env, `SELECT expires_at FROM semel.journal_permits`)
			r.waitCount(1, `SELECT count(*) FROM semel.journal_permits WHERE now() > $1 AND expires_at > now()`, first)
			return 1, nil
		})
		return err
	}, leaseOf(6*time.Second))) // long enough for a loaded machine to renew it in time
	r.waitCount(1, `SELECT count(*) FROM orders`)
	r.waitCount(0, `SELECT count(*) FROM semel.journal_permits`)
}

func TestAConflictNamesTheMembersThatDiffer(t *testing.T) {
	r := newRig(t)
	r.run(r.longWorker(func(context.Context, *longTask) error { return semel.Snooze(time.Hour) }))
	r.publish(placeOrder, keyed("o1"), `{"id":"o1","cents":100}`)
	r.waitParked("o1", "retrying")
	r.publish(placeOrder, keyed("o1"), `{"id":"o1","cents":900}`)
	r.wantParked("o1", "conflict", "conflict", `they differ in "cents"`)
}

func TestAbandoningNamesTheCallsThatWillStand(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	mail := bank.blind()
	mail.Name, mail.Undo = "mail", nil
	r.order("o1")
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		return errors.Join(longCalling(bank.blind(), "a")(ctx, task), longCalling(mail, "receipt")(ctx, task), semel.Permanent(errLongLost))
	}))
	r.waitParked("o1", "dead")
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	plan, err := operator.Do(t.Context(), admin.Request{Action: admin.Abandon, Filter: admin.Filter{Key: "o1"}, Actor: "test", DryRun: true})
	must(t, err)
	if shown := fmt.Sprintf("%+v", plan); !strings.Contains(shown, "will stand: mail (receipt)") || strings.Contains(shown, "charge") {
		t.Errorf("the dry run shows %s", shown)
	}
}

func TestLongAttemptsCanCountFromTheLastStep(t *testing.T) {
	for name, c := range map[string]struct {
		perStep         bool
		failuresPerTurn int
		memos           int
	}{"by default": {false, 1, 2}, "per step": {true, 1, 15}, "per step, with a turn that keeps failing": {true, 3, 0}} {
		t.Run(name, func(t *testing.T) {
			r, failures := newRig(t), make([]atomic.Int32, 15)
			r.order("o1")
			r.run(r.longWorker(func(ctx context.Context, _ *longTask) (err error) {
				for turn := 0; turn < len(failures) && err == nil; turn++ {
					_, err = effect.Memo(ctx, fmt.Sprint("turn-", turn), func(context.Context) (int, error) {
						if int(failures[turn].Add(1)) <= c.failuresPerTurn {
							return 0, errors.New("429")
						}
						return turn, nil
					})
				}
				return err
			}, attemptsOf(3), concurrencyOf(1), func(cfg *consumer.Config) { cfg.AttemptsPerStep = c.perStep }))
			if c.memos == len(failures) {
				r.waitCount(1, `SELECT count(*) FROM orders`)
			} else {
				r.wantParked("o1", "dead", "failed", "429")
			}
			r.wantCount(c.memos, `SELECT count(*) FROM semel.journal_memos`)
		})
	}
}

func TestLongTaskIsNotHeldForAPassedEffectThatHasBeenSettledSince(t *testing.T) {
	r := newRig(t)
	var runs atomic.Int32
	r.order("o1")
	r.run(r.longWorker(func(context.Context, *longTask) error {
		if runs.Add(1) == 1 {
			return journal.ErrUnreached // As a run is told while the effect is still open.
		}
		return nil
	}, attemptsOf(1)))
	r.wantOnce(1)
}
