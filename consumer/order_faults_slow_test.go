//go:build slow || deployment

package consumer_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

// stopAt returns a function that stands still the first time it is called with
// the key, a channel that closes then, and a function that lets it go on.
func stopAt(t *testing.T, key string) (pass func(key string), reached <-chan struct{}, wake func()) {
	stopped, woken := make(chan struct{}), make(chan struct{})
	var once sync.Once
	wake = sync.OnceFunc(func() { close(woken) })
	return func(at string) {
		if at == key {
			once.Do(func() {
				close(stopped)
				select {
				case <-woken:
				case <-t.Context().Done():
				}
			})
		}
	}, stopped, wake
}

func TestMessageWaitsForAnEarlierOneThatAFrozenCopyHolds(t *testing.T) {
	t.Parallel()
	for _, fate := range []string{"wakes in time", "dies", "wakes late"} {
		t.Run(fate, func(t *testing.T) {
			r := newOrderedRig(t)
			proxy, proxied := r.natsProxy()
			pass, reached, wake := stopAt(t, "a-0")
			frozen := r.worker(proxied, leaseOf(2*time.Second), func(cfg *consumer.Config) {
				cfg.OrderingKey = func(m consumer.Message) (string, error) { pass(m.Get("Idempotency-Key")); return "a", nil }
			})
			r.run(group.placing(frozen, anything))
			r.order("a-0")
			testenv.Receive(t, "the first copy holds the first message", reached)
			r.run(group.placing(r.worker(byAccount, leaseOf(2*time.Second)), anything))
			// The frozen copy's pull may still take a message, so they are sent until the other has one.
			sent := 1
			testenv.Eventually(t, "the second copy has a later message", func() bool {
				r.order(fmt.Sprint("a-", sent))
				sent++
				time.Sleep(100 * time.Millisecond)
				return r.Count(`SELECT (SELECT count(*) FROM semel.queued_intake) + (SELECT count(*) FROM orders)`) > 0
			})
			// After a stall, the first message may have been delivered again by now.
			r.wantCount(0, `SELECT count(*) FROM orders WHERE NOT EXISTS (SELECT FROM orders WHERE id = 'a-0')`)

			if fate == "wakes in time" {
				wake()
			} else {
				proxy.Cut()
			}
			r.waitPlaced("a", upTo(sent))
			if fate == "wakes late" {
				proxy.Heal()
				wake()
				r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE key = 'a-0' AND duplicates > 0`)
				r.waitQueueEmpty()
				r.waitPlaced("a", upTo(sent))
			}
		})
	}
}

func TestSuccessorOfAFrozenHeadNeverCommitsBeforeIt(t *testing.T) {
	t.Parallel()
	for _, m := range []mode{each, group, pipelined, long} {
		for _, step := range []probe.Step{probe.AfterClaim, probe.BeforeCommit, probe.AfterCommit} {
			t.Run(string(m)+"/"+string(step), func(t *testing.T) {
				r := newOrderedRig(t)
				proxy, proxied := r.postgresProxy()
				pass, reached, wake := stopAt(t, "a-1")
				shortLease := func(cfg *consumer.Config) {
					cfg.Lease, cfg.IdleTimeout, cfg.DisableRelay = time.Second, time.Second, true
				}
				r.order(numbered("a", 0, 4)...)
				stop := r.runIn(probe.With(context.Background(), func(e probe.Event) {
					if e.Step == step {
						pass(e.Identity.Key)
					}
				}), m.placing(r.worker(byAccount, proxied, shortLease), anything))
				testenv.Receive(t, "the first copy reaches the step", reached)
				proxy.BlackHole()

				r.run(m.placing(r.worker(byAccount), anything))
				r.waitPlaced("a", "0 1 2 3")
				proxy.Heal()
				wake()
				stop()
				r.waitQueueEmpty()
				r.wantOnce(4)
			})
		}
	}
}

func TestMoreTasksBehindABlockedKeyThanTheReadAheadHoldUpNoOther(t *testing.T) {
	r := newOrderedRig(t)
	before, _ := refusing("a-0")
	r.order(numbered("a", 0, 100)...)
	r.order("b-0")
	r.run(group.placing(r.worker(byAccount, readingAhead(10)), before))
	r.waitPlaced("b", "0")
	r.waitBlocked("a", 100)
}

// strand leaves an account's next messages copied and not placed, behind one that
// another client has pulled and never acks.
func (r *rig) strand(ids ...string) {
	r.t.Helper()
	r.order("lost-0")
	durable, err := r.JS.Consumer(r.ctx(), "TASKS", "orders")
	must(r.t, err)
	lost, err := durable.Next()
	must(r.t, err)
	r.order(ids...)
	stop := r.run(group.placing(r.worker(byAccount, leaseOf(time.Hour)), anything))
	testenv.Eventually(r.t, "the others are copied", func() bool {
		must(r.t, lost.InProgress())
		return r.Count(`SELECT count(*) FROM semel.queued_intake`) == len(ids)
	})
	stop()
}

func TestNothingIsSkippedWhenTheStreamUsesItsSequencesAgain(t *testing.T) {
	t.Parallel()
	makeAnew := func(r *rig, _ string) {
		must(r.t, r.JS.DeleteStream(r.ctx(), "TASKS"))
		r.Stream("TASKS", "tasks.>")
	}
	restore := func(r *rig, backup string) {
		r.restartNATS(func(dir string) {
			must(r.t, os.RemoveAll(dir))
			must(r.t, os.CopyFS(dir, os.DirFS(backup)))
		})
	}
	for name, c := range map[string]struct {
		lose  func(r *rig, backup string)
		later int
	}{
		"made anew, and shorter":     {makeAnew, 1},
		"made anew, and longer":      {makeAnew, 20},
		"lost its tail, and shorter": {restore, 1},
		"lost its tail, and longer":  {restore, 20},
	} {
		t.Run(name, func(t *testing.T) {
			r := newOrderedRig(t)
			var snoozing atomic.Bool
			snoozing.Store(true)
			before := func(_ context.Context, task *orderTask) error {
				if task.Key == "a-1" && snoozing.Load() {
					return errRefused
				}
				return nil
			}
			start := func(lease time.Duration) (stop func()) {
				return r.run(group.placing(r.worker(byAccount, leaseOf(lease), attemptsOf(10_000)), before))
			}
			r.order(numbered("a", 0, 3)...)
			stop := start(time.Hour)
			r.waitBlocked("a", 2)
			stop()
			backup := filepath.Join(t.TempDir(), "nats")
			r.restartNATS(func(dir string) { must(t, os.CopyFS(backup, os.DirFS(dir))) })
			r.strand(numbered("a", 3, 8)...)

			c.lose(r, backup)
			r.order(numbered("a", 8, 8+c.later)...)
			snoozing.Store(false)
			start(5 * time.Second)
			r.waitPlaced("a", upTo(8+c.later))
			r.waitQueueEmpty()
		})
	}
}

// restartNATS calls meanwhile with the stopped server's directory.
func (r *rig) restartNATS(meanwhile func(dir string)) {
	r.t.Helper()
	r.NATS.Stop()
	meanwhile(r.NATS.StoreDir())
	must(r.t, r.NATS.Start())
	testenv.Eventually(r.t, "NATS is back", func() bool { return r.Conn.IsConnected() && r.durable("orders") != nil })
}

func TestOrderHoldsOverCopiesRetriesAndDuplicates(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		const accounts, each = 6, 25
		var running sync.Map
		flaky := func(_ context.Context, task *orderTask) error {
			account, _, _ := strings.Cut(task.Key, "-")
			if other, overlaps := running.LoadOrStore(account, task.Key); overlaps {
				t.Errorf("%s runs beside %s", task.Key, other)
			}
			defer running.Delete(account)
			if strings.HasSuffix(task.Key, "7") && task.Attempt < 3 {
				return errRefused
			}
			return nil
		}
		for range 3 {
			r.run(m.placing(r.worker(byAccount, leaseOf(time.Minute)), flaky))
		}
		random := rand.New(rand.NewPCG(1, 2))
		for n := range each {
			for account := range accounts {
				r.order(fmt.Sprint("a", account, "-", n))
				if random.IntN(4) == 0 {
					r.order(fmt.Sprint("a", account, "-", random.IntN(n+1)))
				}
			}
		}
		r.waitQueueEmpty()
		r.wantOnce(accounts * each)
		for account := range accounts {
			r.waitPlaced(fmt.Sprint("a", account), upTo(each))
		}
	})
}

func TestUrgentTasksGetAheadOfThousandsOfSlowOnes(t *testing.T) {
	r, g := newLoneRig(t), newGate()
	for i := range 5000 {
		_, err := r.JS.PublishMsgAsync(&nats.Msg{Subject: placeOrder, Header: keyed(fmt.Sprint("slow", i)), Data: []byte(`{}`)})
		must(t, err)
		if i%1000 == 999 {
			<-r.JS.PublishAsyncComplete()
		}
	}
	r.order(numbered("urgent!", 0, 10)...)
	var slow, urgent, slowBeforeLast atomic.Int32
	w := r.worker(urgentIfMarked, concurrencyOf(16), leaseOf(time.Minute))
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *longTask) (receipt, error) {
		if strings.Contains(task.Key, "!") {
			slowBeforeLast.Store(slow.Load())
			urgent.Add(1)
			return receipt{}, nil
		}
		slow.Add(1)
		time.Sleep(500 * time.Millisecond)
		return receipt{}, g.pass(ctx, nil, nil)
	})
	r.run(w)
	// No task ends until all are queued, so that the count does not depend on the machine's speed.
	r.waitCount(5010, `SELECT count(*) FROM semel.task_pending`)
	g.open()
	testenv.Eventually(t, "the urgent tasks have started", func() bool { return urgent.Load() == 10 })
	if n := slowBeforeLast.Load(); n >= 300 {
		t.Errorf("%d slow tasks started first", n)
	}
}

// The lease is far longer than the test's patience.
func TestCopyThatDiesWithMessagesInHandDoesNotStopTheOthersForALease(t *testing.T) {
	t.Parallel()
	for name, setting := range map[string]func(*consumer.Config){"fair": fair, "ordered": byAccount} {
		t.Run(name, func(t *testing.T) {
			r, g := newOrderedRig(t), newGate()
			natsLink, viaNATS := r.natsProxy()
			postgresLink, viaPostgres := r.postgresProxy()
			pass, reached, _ := stopAt(t, "c-0")
			dying := r.worker(setting, viaNATS, viaPostgres, leaseOf(time.Hour), func(cfg *consumer.Config) {
				cfg.DrainTimeout = time.Millisecond
				cfg.Key = func(m consumer.Message) (string, error) {
					pass(m.Get(semel.HeaderKey))
					return m.Get(semel.HeaderKey), nil
				}
			})
			r.run(each.handle(dying, placeThen(g.pass)))
			r.order("a-0")
			g.waitEntered(t, 1)
			r.order("c-0")
			testenv.Receive(t, "the copy holds a message", reached)
			natsLink.Cut()
			postgresLink.Cut()
			defer natsLink.Heal()
			defer postgresLink.Heal()

			r.order("a-1", "b-0")
			r.run(each.placing(r.worker(setting, leaseOf(time.Hour)), anything))
			r.waitCount(3, `SELECT count(*) FROM orders WHERE id <> 'c-0'`)
			if name == "ordered" {
				r.waitPlaced("a", "0 1")
				r.waitPlaced("c", "0")
			}
		})
	}
}
