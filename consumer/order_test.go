package consumer_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

var errRefused = errors.New("refused")

// refusing fails one task for good, while broken is set.
func refusing(key string) (before orderCheck, broken *atomic.Bool) {
	broken = new(atomic.Bool)
	broken.Store(true)
	return func(_ context.Context, task *orderTask) error {
		if task.Key == key && broken.Load() {
			return semel.Permanent(errRefused)
		}
		return nil
	}, broken
}

func TestRetryKeepsItsPlaceWhileOtherKeysGoOn(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		var mended atomic.Bool
		r.order(numbered("a", 0, 4)...)
		r.order(numbered("b", 0, 4)...)
		r.run(m.placing(r.worker(byAccount, attemptsOf(10_000)), func(_ context.Context, task *orderTask) error {
			if task.Key == "a-1" && !mended.Load() {
				return errRefused
			}
			return nil
		}))
		r.waitPlaced("b", "0 1 2 3")
		r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE attempts > 2`)
		r.waitPlaced("a", "0")
		mended.Store(true)
		r.waitPlaced("a", "0 1 2 3")
		r.wantNoAttemptSpent("a-1")
		r.wantCount(0, `SELECT coalesce(sum(duplicates), 0) FROM semel.task_keys`)
	})
}

func TestDeadHeadBlocksItsKeyUntilAnOperatorActs(t *testing.T) {
	t.Parallel()
	for action, want := range map[admin.Action]string{admin.Redrive: "0 1 2 3", admin.Discard: "0 2 3", admin.Abandon: "0 2 3"} {
		t.Run(string(action), func(t *testing.T) {
			r := newOrderedRig(t)
			before, broken := refusing("a-1")
			r.order(numbered("a", 0, 4)...)
			r.run(group.placing(r.worker(byAccount), before))
			r.waitBlocked("a", 3)
			r.waitPlaced("a", "0")
			_, err := r.ask("a-1", order{ID: "a-1"})
			wantError(t, err, "it is dead")
			_, err = r.ask("a-0", order{ID: "a-0"})
			must(t, err)
			broken.Store(false)
			r.longOperate(action, "a-1")
			r.waitPlaced("a", want)
			r.waitQueueEmpty()
		})
	}
}

func TestDeadHeadThatIsPassedGoesLastWhenRedriven(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		refuse, broken := refusing("a-1")
		var snoozing atomic.Bool
		snoozing.Store(true)
		r.order(numbered("a", 0, 5)...)
		r.run(m.placing(r.worker(byAccount, passingDead), func(ctx context.Context, task *orderTask) error {
			if task.Key == "a-3" && snoozing.Load() {
				return semel.Snooze(20 * time.Millisecond)
			}
			return refuse(ctx, task)
		}))
		r.waitPlaced("a", "0 2")
		broken.Store(false)
		r.longOperate(admin.Redrive, "a-1")
		r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'a-1' AND track IS NOT NULL AND behind`)
		snoozing.Store(false)
		r.waitPlaced("a", "0 2 3 4 1")
		r.waitQueueEmpty()
	}, group, long)
}

func TestTaskThatIsParkedAlreadyHoldsUpTheRestOfItsGroup(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		before, broken := refusing("a-1")
		r.order(numbered("a", 0, 4)...)
		stop := r.run(m.placing(r.worker(byAccount), before))
		r.waitBlocked("a", 3)
		stop()
		// As if the copy had died between parking the task and removing the row before it.
		r.Exec(`UPDATE semel.task_pending SET behind = true;
			INSERT INTO semel.task_pending SELECT (jsonb_populate_record(p, jsonb_build_object('id', gen_random_uuid(), 'aside', true,
				'state', 'queued', 'behind', false, 'due_at', now(), 'position', 0))).* FROM semel.task_pending p WHERE key = 'a-1'`)
		broken.Store(false)
		r.run(m.placing(r.worker(byAccount), before))
		r.waitBlocked("a", 3)
		r.waitPlaced("a", "0")
	}, group, batch)
}

func TestConflictTakesNoPlaceAndTheFirstCopyWins(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		r.order("a-0", "a-1")
		r.submit(placeOrder, "a-1", order{ID: "a-9"})
		r.order("a-2", "a-0", "a-3")
		r.run(m.placing(r.worker(byAccount), anything))
		r.waitPlaced("a", "0 1 2 3")
		r.waitParked("a-1", "conflict")
		r.waitQueueEmpty()
	})
}

func TestOrderSpansSubjectsAndWaitsForAMissingHandler(t *testing.T) {
	r := newOrderedRig(t)
	wide := func(cfg *consumer.Config) { cfg.Subjects = []string{"tasks.>"} }
	r.order("a-0")
	r.submit("tasks.new", "a-1", order{ID: "a-1"})
	r.order("a-2", "b-0")
	r.run(group.placing(r.worker(byAccount, wide), anything))
	r.waitBlocked("a", 2)
	r.waitPlaced("b", "0")
	r.waitPlaced("a", "0")

	newer := group.placing(r.worker(byAccount, wide), anything)
	consumer.HandleLong(newer, "tasks.new", func(ctx context.Context, task *consumer.LongTask[order]) (struct{}, error) {
		if task.Attempt == 1 {
			return struct{}{}, errRefused
		}
		tx, err := task.Tx(ctx)
		if err != nil {
			return struct{}{}, err
		}
		return struct{}{}, place(ctx, tx, &task.Task)
	})
	r.run(newer)
	r.waitPlaced("a", "0 1 2")
	r.waitQueueEmpty()
}

func TestOrderingKeyIsWithinAScopeAndMayBeEmpty(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0", "a-1", "-0", "-1")
	must(t, consumer.Submit(semel.NewContext(r.ctx(), semel.Identity{Scope: "other"}), r.JS, placeOrder, "a-2", order{ID: "a-2"}))
	r.run(group.placing(r.worker(byAccount), func(_ context.Context, task *orderTask) error {
		if strings.HasSuffix(task.Key, "-0") {
			return semel.Permanent(errRefused)
		}
		return nil
	}))
	r.waitBlocked("a", 2)
	r.waitPlaced("a", "2")
	r.waitPlaced("", "1")
}

func TestMessageWithNoOrderingKeyIsDeadAndGoesLastWhenRedriven(t *testing.T) {
	r := newOrderedRig(t)
	var mended atomic.Bool
	w := r.worker(func(cfg *consumer.Config) {
		cfg.OrderingKey = func(m consumer.Message) (string, error) {
			switch key := m.Get(semel.HeaderKey); {
			case mended.Load():
			case key == "a-1":
				return "", errRefused
			case key == "a-2":
				panic("no account")
			}
			return "a\x00\xff" + strings.Repeat("a", 10_000), nil
		}
	})
	refuse, broken := refusing("a-3")
	r.order(numbered("a", 0, 4)...)
	r.publish(placeOrder, nats.Header{}, `{}`)
	r.run(each.placing(w, refuse))
	r.wantParked("a-1", "dead", "no_ordering_key", "refused")
	r.wantParked("a-2", "dead", "no_ordering_key", "no account")
	r.wantParked("", "dead", "no_key", "")
	r.waitParked("a-3", "dead")
	mended.Store(true)
	broken.Store(false)
	r.longOperate(admin.Redrive, "a-1")
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'a-1' AND track IS NOT NULL AND behind`)
	r.longOperate(admin.Redrive, "a-3")
	r.waitPlaced("a", "0 3 1")
	r.waitQueueEmpty()
}

func TestLongWaitInTheQueueMakesNothingTooOld(t *testing.T) {
	r := newOrderedRig(t)
	before, _ := refusing("a-0")
	r.order(numbered("a", 0, 3)...)
	r.run(group.placing(r.worker(byAccount, func(cfg *consumer.Config) { cfg.Retention = time.Second }), before))
	r.waitBlocked("a", 3)
	r.order("a-1", "b-0")
	r.waitPlaced("b", "0")
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys WHERE key = 'b-0'`)
	r.longOperate(admin.Discard, "a-0")
	r.waitPlaced("a", "1 2")
	r.waitQueueEmpty()

	// A message from before the purge that comes again is held, as it is with no queue.
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys`)
	must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
	r.wantParked("b-0", "held", "too_old", "")
	r.waitPlaced("b", "0")
}

func TestOrderIsSwitchedOnWithParkedTasksAndOffAgain(t *testing.T) {
	r := newOrderedRig(t)
	r.order("a-0", "a-1")
	stop := r.run(each.placing(r.worker(), func(context.Context, *orderTask) error { return semel.Snooze(time.Hour) }))
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE reason = 'snoozed'`)
	r.waitAcked()
	stop()
	r.order("a-2", "a-3")

	before, _ := refusing("a-2")
	stop = r.run(group.placing(r.worker(byAccount), before))
	r.waitBlocked("a", 4)
	r.longOperate(admin.Redrive, "a-1")
	r.longOperate(admin.Redrive, "a-0")
	r.waitPlaced("a", "0 1")
	r.waitBlocked("a", 2)
	stop()

	r.run(each.placing(r.worker(), anything))
	r.longOperate(admin.Redrive, "a-2")
	r.waitPlaced("a", "0 1 2 3")
	r.waitQueueEmpty()
}

func TestCopyThatStartedBeforeTheQueueRunsWhatAnotherLeftThere(t *testing.T) {
	r := newOrderedRig(t)
	proxy, proxied := r.natsProxy()
	plain := each.placing(r.worker(proxied, leaseOf(2*time.Second)), anything)
	r.run(plain)
	r.waitHealthy(plain)
	proxy.Cut() // So that the other copy gets the messages.
	testenv.Eventually(t, "it notices", func() bool { return plain.Health() != nil })

	before, _ := refusing("a-0")
	stop := r.run(each.placing(r.worker(byAccount), before))
	r.order("a-0", "a-1")
	r.waitBlocked("a", 2)
	stop()
	r.longOperate(admin.Redrive, "a-0")
	r.waitPlaced("a", "0 1")
}

func TestMistakesInTheQueuesSettingsAreNamed(t *testing.T) {
	r := newRig(t)
	for setting, edit := range map[string]func(*consumer.Config){"PassDead": passingDead, "ReadAhead": readingAhead(-1)} {
		cfg := r.config()
		edit(&cfg)
		_, err := consumer.New(cfg)
		wantError(t, err, setting)
	}
	wantError(t, each.handle(r.worker(), place, consumer.PerScope(0)).Run(r.ctx()), "PerScope")
}

func readingAhead(n int) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.ReadAhead = n }
}
