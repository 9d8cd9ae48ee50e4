package await_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

var errBusy = errors.New("429")

type statusError struct{ Code int }

func (e *statusError) Error() string { return fmt.Sprint("status ", e.Code) }

// outside is the providers of a test. It logs what has taken effect.
type outside struct {
	mu  sync.Mutex
	log []string
	// failOnce is the calls that fail the first time.
	failOnce   []string
	references []string
}

func (o *outside) effect(name string) effect.Effect[string, string] {
	return effect.Effect[string, string]{Name: name, Call: func(_ context.Context, reference, in string) (string, error) {
		o.mu.Lock()
		defer o.mu.Unlock()
		call := name + " " + in
		o.references = append(o.references, reference)
		if i := slices.Index(o.failOnce, call); i >= 0 {
			o.failOnce = slices.Delete(o.failOnce, i, i+1)
			return "", semel.Definite(fmt.Errorf("%w: %w", errBusy, &statusError{429}))
		}
		o.log = append(o.log, call)
		return call, nil
	}}
}

func (o *outside) want(t *testing.T, calls string) {
	t.Helper()
	o.mu.Lock()
	defer o.mu.Unlock()
	wantEqual(t, "the calls that took effect", strings.Join(o.log, ", "), calls)
}

func retrying(cfg *consumer.Config) {
	cfg.MaxAttempts, cfg.MinBackoff, cfg.MaxBackoff = 4, time.Millisecond, time.Millisecond
}

// rerun has the task run again from the top, once. Its sleep is made short only
// when it has stopped the run, since a slow run would find a short one over.
func rerun(ctx context.Context, name string) error {
	err := await.Sleep(ctx, name, time.Hour)
	if !errors.Is(err, await.ErrWaiting) {
		return err
	}
	run := journal.FromContext(ctx)
	return cmp.Or(run.DB.Do(context.WithoutCancel(ctx), func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_waits SET deadline = least(deadline, now() + '300 ms') WHERE task = $1::uuid AND kind = 'sleep' AND name = $2::text`,
			run.Caller.Lease.ID.Arg(), name)
	}), err)
}

func (r *rig) wantStopped(key string, phase tasks.Phase, says ...string) {
	r.t.Helper()
	state := r.waitPhase(key, phase)
	for _, part := range says {
		if !strings.Contains(state.Error, part) {
			r.t.Errorf("the error does not say %q: %s", part, state.Error)
		}
	}
}

func TestFallbackThenWaitChargesOnce(t *testing.T) {
	for name, isBusy := range map[string]func(error) bool{
		"Is":    func(err error) bool { return errors.Is(err, errBusy) },
		"As":    func(err error) bool { e, ok := errors.AsType[*statusError](err); return ok && e.Code == 429 },
		"text":  func(err error) bool { return err != nil && strings.Contains(err.Error(), "429") },
		"class": func(err error) bool { class, _ := semel.Classify(err); return class == semel.ClassDefinite },
	} {
		t.Run(name, func(t *testing.T) {
			r, o := newRig(t), &outside{failOnce: []string{"first 500"}}
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				paid, err := o.effect("first").Do(ctx, "pay", "500")
				if isBusy(err) {
					paid, err = o.effect("second").Do(ctx, "pay", "500")
				}
				if err != nil {
					return "", err
				}
				return paid, rerun(ctx, "settle")
			}))
			r.submit("k", 0)
			r.wantResult("k", "second 500")
			o.want(t, "second 500")
		})
	}
}

func TestRewordedMailIsSentOnce(t *testing.T) {
	for name, label := range map[string]func(turn int) string{
		"one label":     func(int) string { return "mail" },
		"a label a try": func(turn int) string { return fmt.Sprint("mail-", turn) },
	} {
		t.Run(name, func(t *testing.T) {
			r, o := newRig(t), &outside{failOnce: []string{"mail draft 0"}}
			mail := o.effect("mail")
			var cleaned atomic.Value
			mail.Cleanup = func(_ context.Context, _, in string) error { cleaned.Store(in); return nil }
			r.run(r.worker(func(ctx context.Context, _ *job) (sent string, err error) {
				for turn := 0; sent == ""; turn++ {
					draft, err := effect.Memo(ctx, fmt.Sprint("turn-", turn), func(context.Context) (string, error) { return fmt.Sprint("draft ", turn), nil })
					if err == nil {
						sent, err = mail.Do(ctx, label(turn), draft)
					}
					if effect.MustReturn(err) {
						return "", err
					}
				}
				_, err = await.Signal[verdict](ctx, "approval", 0)
				return sent, err
			}))
			r.submit("k", 0)
			r.waitPhase("k", tasks.Waiting)
			r.signal("k", "approval", yes, tasks.Delivered)
			r.wantResult("k", "mail draft 1")
			o.want(t, "mail draft 1")
			wantEqual(t, "the references", len(slices.Compact(o.references)), 2)
			wantEqual(t, "whether the first draft was cleaned up", cleaned.Load() == "draft 0", label(0) == label(1))
		})
	}
}

func TestReturnedFailureIsTriedAgainAlone(t *testing.T) {
	for name, pass := range map[string]func(errs []error) error{
		"joined":  func(errs []error) error { return errors.Join(errs...) },
		"as text": func(errs []error) error { return errors.New(errs[0].Error()) },
	} {
		t.Run(name, func(t *testing.T) {
			r, o := newRig(t), &outside{failOnce: []string{"mail ann"}}
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				var errs []error
				for _, person := range []string{"ann", "bob", "cy"} {
					_, err := o.effect("mail").Do(ctx, person, person)
					if err == nil {
						_, err = o.effect("crm").Do(ctx, person, "mailed "+person)
					}
					if err != nil {
						errs = append(errs, err)
					}
				}
				if len(errs) > 0 {
					return "", pass(errs)
				}
				return "sent", nil
			}, retrying))
			r.submit("k", 0)
			r.wantResult("k", "sent")
			o.want(t, "mail bob, crm mailed bob, mail cy, crm mailed cy, mail ann, crm mailed ann")
		})
	}
}

func TestFailuresThatNothingFollowedAreTriedAgain(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"first 500", "second 500"}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		paid, err := o.effect("first").Do(ctx, "pay", "500")
		if err != nil {
			paid, err = o.effect("second").Do(ctx, "pay", "500")
		}
		if err != nil {
			return "", err
		}
		return paid, rerun(ctx, "settle")
	}, retrying))
	r.submit("k", 0)
	r.wantResult("k", "first 500")
	o.want(t, "first 500")
}

func TestReturningAReplayedFailureThatWasActedOnHoldsTheTask(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"first 500"}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, failure := o.effect("first").Do(ctx, "pay", "500")
		if _, err := o.effect("second").Do(ctx, "pay", "500"); err != nil {
			return "", err
		}
		if err := rerun(ctx, "settle"); err != nil {
			return "", err
		}
		return "", failure
	}, retrying))
	r.submit("k", 0)
	r.wantStopped("k", tasks.Held, "effect first (pay)", "--from")
	o.want(t, "second 500")
}

func TestAnotherPathIsHeldBeforeItActs(t *testing.T) {
	type step = func(ctx context.Context, o *outside, name string) error
	steps := map[string]step{
		"effect refund (%s)": func(ctx context.Context, o *outside, name string) error {
			_, err := o.effect("refund").Do(ctx, name, name)
			return err
		},
		"emit %s": func(ctx context.Context, _ *outside, name string) error {
			_ = await.Emit(ctx, name, "events.refund", name)
			return nil
		},
		"transaction %s": func(ctx context.Context, _ *outside, name string) error {
			_, _ = effect.Transact(ctx, name, addRow)
			return nil
		},
	}
	for title, take := range steps {
		t.Run(title, func(t *testing.T) {
			r, o := newRig(t), new(outside)
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				if err := take(ctx, o, fmt.Sprint("run-", r.runs.Load())); err != nil {
					return "", err
				}
				return "", rerun(ctx, "settle")
			}))
			r.submit("k", 0)
			r.wantStopped("k", tasks.Held, fmt.Sprintf(title, "run-1"), fmt.Sprintf(title, "run-2"))
			r.WantRows(`SELECT count(*)::text FROM (SELECT FROM semel.journal_effects UNION ALL SELECT FROM rows
				UNION ALL SELECT FROM semel.journal_waits WHERE kind = 'emit') acts`, "1")
		})
	}
}

func TestGuardWaitsForASiblingBranch(t *testing.T) {
	r, o := newRig(t), new(outside)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		return "both", await.Parallel(ctx, func(ctx context.Context) error {
			if err := rerun(ctx, "first"); err != nil {
				return err
			}
			_, err := o.effect("late").Do(ctx, "late", "a")
			return err
		}, func(ctx context.Context) error {
			if r.runs.Load() > 1 {
				time.Sleep(2500 * time.Millisecond) // A slow read, for longer than a plain goroutine gets.
			}
			_, err := o.effect("early").Do(ctx, "early", "b")
			return err
		})
	}))
	r.submit("k", 0)
	r.wantResult("k", "both")
	o.want(t, "early b, late a")
}

func TestAnyOrderLetsALoopGoAnotherWay(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"mail bob"}}
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		people := []string{"ann", "bob"}
		if task.Attempt > 1 {
			slices.Reverse(people)
		}
		for _, person := range people {
			if _, err := o.effect("mail").Do(effect.AnyOrder(ctx), person, person); err != nil {
				return "", err
			}
		}
		return "sent", nil
	}, retrying))
	r.submit("k", 0)
	r.wantResult("k", "sent")
	o.want(t, "mail ann, mail bob")
}

func TestActsInsideAReplayedMemoCountAsReached(t *testing.T) {
	r, o := newRig(t), new(outside)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, err := effect.Memo(ctx, "turn", func(ctx context.Context) (int, error) {
			_, called := o.effect("book").Do(ctx, "room", "room")
			n, committed := effect.Transact(ctx, "note", addRow)
			return n, errors.Join(called, committed, await.Emit(ctx, "booked", "events.booked", 1))
		})
		if err := errors.Join(err, rerun(ctx, "settle")); err != nil {
			return "", err
		}
		return o.effect("mail").Do(ctx, "mail", "ann")
	}))
	r.submit("k", 0)
	r.wantResult("k", "mail ann")
	o.want(t, "book room, mail ann")
}

func TestMemoNameUsedTwiceIsRefusedEvenIfTheErrorIsDropped(t *testing.T) {
	r, o := newRig(t), new(outside)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		for _, item := range []string{"tea", "laptop"} {
			price, _ := effect.Memo(ctx, "price", func(context.Context) (string, error) { return item, nil })
			_, _ = o.effect("charge").Do(ctx, item, price)
		}
		return "bought", nil
	}))
	r.submit("k", 0)
	r.wantStopped("k", tasks.Dead, "memo price", "twice")
	o.want(t, "charge tea")
}

func TestMemoThatFailedIsTriedAgainWithTheStepsInsideIt(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"mail draft"}}
	r.run(r.worker(func(ctx context.Context, _ *job) (sent string, err error) {
		for range 2 {
			sent, err = effect.Memo(ctx, "turn", func(ctx context.Context) (string, error) {
				draft, err := effect.Memo(ctx, "draft", func(context.Context) (string, error) { return "draft", nil })
				if err != nil {
					return "", err
				}
				return effect.Tool(ctx, o.effect("mail"), draft)
			})
		}
		return sent, errors.Join(err, rerun(ctx, "settle"))
	}))
	r.submit("k", 0)
	r.wantResult("k", "mail draft")
	o.want(t, "mail draft")
}

func TestToolCallsAreFoundByArgumentsAndCount(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"add milk"}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		var shown []string
		for i, item := range []string{"tea", "milk", "milk", "tea"} {
			result, err := effect.Tool(ctx, o.effect("add"), item)
			if err != nil {
				result = "failed"
			}
			shown = append(shown, result)
			if err := rerun(ctx, fmt.Sprint("turn-", i)); effect.MustReturn(err) {
				return "", err
			}
		}
		return strings.Join(shown, ", "), nil
	}))
	r.submit("k", 0)
	r.wantResult("k", "add tea, failed, add milk, add tea")
	o.want(t, "add tea, add milk, add tea")
}

func TestAssumeDoneGoesOnAfterAnUnknownOutcome(t *testing.T) {
	r := newRig(t)
	ping := effect.Effect[string, string]{Name: "ping", AssumeDone: true, Call: func(context.Context, string, string) (string, error) {
		r.calls.Add(1)
		return "", errors.New("no answer")
	}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		out, err := effect.Tool(ctx, ping, "ann")
		return "[" + out + "]", errors.Join(err, rerun(ctx, "settle"))
	}))
	r.submit("k", 0)
	r.wantResult("k", "[]")
	wantEqual(t, "the calls", r.calls.Load(), 1)
}

func addRow(ctx context.Context, tx pgx.Tx) (n int, err error) {
	return n, tx.QueryRow(ctx, `INSERT INTO rows VALUES ($1) RETURNING 7`, semel.FromContext(ctx).Key).Scan(&n)
}

func TestTransactCommitsOnceAndBeforeTheTaskEnds(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, refused := effect.Transact(ctx, "bad", func(ctx context.Context, tx pgx.Tx) (int, error) {
			_, _ = addRow(ctx, tx)
			return r.charge.Do(ctx, "inside", 1)
		})
		if refused == nil || !strings.Contains(refused.Error(), "refused inside effect.Transact") {
			t.Errorf("a call inside a transaction gives %v", refused)
		}
		n, err := effect.Transact(ctx, "note", addRow)
		if err == nil {
			_, err = await.Signal[verdict](ctx, "approval", 0)
		}
		return fmt.Sprint(n), err
	}))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	r.WantRows(`SELECT key FROM rows`, "k")
	r.signal("k", "approval", yes, tasks.Delivered)
	r.wantResult("k", "7")
	r.WantRows(`SELECT key FROM rows`, "k")
	wantEqual(t, "the calls", r.calls.Load(), 0)
}

func TestTransactOfARunThatHasLostItsLeaseCommitsNothing(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, err := effect.Transact(ctx, fmt.Sprint("run-", r.runs.Load()), func(ctx context.Context, tx pgx.Tx) (int, error) {
			if r.runs.Load() == 1 {
				r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid(), due_at = now()`)
			}
			return addRow(context.WithoutCancel(ctx), tx)
		})
		return "noted", err
	}, retrying))
	r.submit("k", 0)
	r.wantResult("k", "noted")
	r.WantRows(`SELECT key FROM rows`, "k")
}

func TestRedriveTriesAReturnedFailureAgain(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"mail ann"}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		sent, err := o.effect("mail").Do(ctx, "mail", "ann")
		if err != nil {
			_, _ = o.effect("page").Do(ctx, "page", "on call")
			return "", err
		}
		return sent, nil
	}))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Dead)
	r.operate(admin.Redrive, "k")
	r.wantStopped("k", tasks.Held, "effect page (page)") // The task ends on another path.
	o.want(t, "page on call, mail ann")
}

func TestRejectionKeepsItsCauseWhenTheFallbackFails(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"second 500"}}
	declined := errors.New("declined")
	card := effect.Effect[string, string]{Name: "card", Call: func(context.Context, string, string) (string, error) {
		return "", semel.Permanent(declined)
	}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		paid, err := card.Do(ctx, "pay", "500")
		if errors.Is(err, declined) {
			return o.effect("second").Do(ctx, "pay", "500")
		}
		return paid, err
	}, retrying))
	r.submit("k", 0)
	r.wantResult("k", "second 500")
}

func TestTaskDoesNotOweWhatAnotherDidUnderItsKey(t *testing.T) {
	r, o := newRig(t), new(outside)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Key == "click" {
			return o.effect("note").Do(semel.WithKey(ctx, "order"), "note", "hurry")
		}
		if _, err := await.Signal[verdict](ctx, "approval", 0); err != nil {
			return "", err
		}
		return o.effect("ship").Do(ctx, "ship", "tea")
	}))
	r.submit("order", 0)
	r.waitPhase("order", tasks.Waiting)
	r.submit("click", 0)
	r.wantResult("click", "note hurry")
	r.signal("order", "approval", yes, tasks.Delivered)
	r.wantResult("order", "ship tea")
}

func TestUndoMayMakeCallsOfItsOwn(t *testing.T) {
	r, o := newRig(t), new(outside)
	r.charge.Undo = func(ctx context.Context, _ string, _, _ int) error {
		_, err := o.effect("mail").Do(ctx, "sorry", "sorry")
		return err
	}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, err := r.charge.Do(ctx, "pay", 5)
		return "", errors.Join(err, semel.Abandon(errors.New("sold out")))
	}))
	r.submit("k", 0)
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`)
	o.want(t, "mail sorry")
}

func TestTasksThatShareCallsShareTheFallback(t *testing.T) {
	for _, handsOff := range []bool{true, false} {
		t.Run(fmt.Sprint("by a handoff: ", handsOff), func(t *testing.T) {
			r, o := newRig(t), &outside{failOnce: []string{"first 500"}}
			r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
				switch {
				case task.Data == 0 && handsOff:
					task.Handoff("next", "tasks.job", 1)
				case task.Data == 0:
					task.Emit("next", "tasks.job", 1)
				}
				if !handsOff {
					ctx = semel.WithKey(ctx, "order")
				}
				paid, err := o.effect("first").Do(ctx, "pay", "500")
				if errors.Is(err, errBusy) {
					return o.effect("second").Do(ctx, "pay", "500")
				}
				return paid, err
			}))
			r.submit("k", 0)
			r.waitCount(2, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
			o.want(t, "second 500")
		})
	}
}

func TestTaskDoesNotRetryASharedCallWhileAnotherMayYetFallBack(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"first 500"}}
	failed, goOn := make(chan struct{}), make(chan struct{})
	noteFailure := sync.OnceFunc(func() { close(failed) })
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		ctx = semel.WithKey(ctx, "order")
		paid, err := o.effect("first").Do(ctx, "pay", "500")
		if !errors.Is(err, errBusy) {
			return paid, err
		}
		noteFailure()
		select {
		case <-goOn:
		case <-ctx.Done():
		}
		return o.effect("second").Do(ctx, "pay", "500")
	}))
	r.submit("a", 0)
	testenv.Receive(t, "the failure", failed)
	r.submit("b", 0)
	r.waitCount(1, `SELECT count(DISTINCT key) FROM (SELECT key FROM semel.task_attempts UNION SELECT key FROM semel.task_keys WHERE outcome = 'done') ran`)
	close(goOn)
	r.waitCount(2, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	o.want(t, "second 500")
}

func TestHandoffWithOtherInputDoesNotRetryACallThatHasAFallback(t *testing.T) {
	r, o := newRig(t), &outside{failOnce: []string{"first try 0"}}
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			task.Handoff("next", "tasks.job", 1)
		}
		paid, err := o.effect("first").Do(ctx, "pay", fmt.Sprint("try ", task.Data))
		if errors.Is(err, errBusy) {
			return o.effect("second").Do(ctx, "pay", "500")
		}
		return paid, err
	}))
	r.submit("k", 0)
	r.waitCount(2, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	o.want(t, "second 500")
}

func TestConsumersThatMerelyShareAKeyDoNotShareACall(t *testing.T) {
	for ending, key := range map[string]string{"shared_call": "", "done": "the order"} {
		t.Run(ending, func(t *testing.T) {
			r, o := newRig(t), new(outside)
			notify := func(ctx context.Context, _ *job) (string, error) {
				if key != "" {
					ctx = semel.WithKey(ctx, key)
				}
				return o.effect("mail").Do(ctx, "customer", "ann")
			}
			for _, name := range []string{"billing", "shipping"} {
				r.run(r.worker(notify, func(cfg *consumer.Config) { cfg.Name = name }))
			}
			r.submit("order-17", 0)
			r.waitCount(2, `SELECT count(*) FROM semel.task_keys k LEFT JOIN semel.task_pending p USING (id) WHERE outcome = 'done' OR p.state = 'held'`)
			r.WantRows(`SELECT coalesce(outcome, reason) FROM semel.task_keys LEFT JOIN semel.task_pending USING (id) ORDER BY 1`, "done", ending)
			o.want(t, "mail ann")
		})
	}
}
