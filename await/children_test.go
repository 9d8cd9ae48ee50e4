package await_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestOneLaneRunsChildrenThreeDeep(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			return "leaf", nil
		}
		below, err := await.Start[string](ctx, "down", "tasks.job", task.Data-1).Result(ctx)
		return fmt.Sprint(task.Data, " ", below), err
	}, func(cfg *consumer.Config) { cfg.Concurrency = 1 }))
	r.submit("k", 3)
	r.wantResult("k", "3 2 1 leaf")
	wantEqual(t, "work left under the root", r.waitPhase("k", tasks.Done).Unfinished, false)
}

// fanOut starts as many children as its payload says, and adds up their results.
func fanOut(ctx context.Context, task *job) (string, error) {
	children := make([]*await.Child[int], task.Data)
	for i := range children {
		children[i] = await.Start[int](ctx, fmt.Sprint("part-", i), "tasks.part", i)
	}
	results, err := await.All(ctx, children...)
	sum := 0
	for _, n := range results {
		sum += n
	}
	if failed, ok := errors.AsType[*await.ChildError](err); ok {
		return failed.Name + " is " + failed.Outcome, nil
	}
	return fmt.Sprint(sum), err
}

func TestChildrenThatEndTogetherWakeTheirParentOnce(t *testing.T) {
	const children = 100
	r := newRig(t)
	var barrier sync.WaitGroup
	barrier.Add(children + 1)
	w := r.worker(fanOut, func(cfg *consumer.Config) { cfg.Concurrency, cfg.Lease = 2*children, time.Minute })
	consumer.HandleLong(w, "tasks.part", func(_ context.Context, task *job) (int, error) {
		barrier.Done()
		barrier.Wait()
		return task.Data, nil
	})
	r.run(w)
	r.submit("k", children)
	wantEqual(t, "children waited for", len(r.waitPhase("k", tasks.Waiting).Waits[0].Children), children)
	barrier.Done()
	r.wantResult("k", "4950")
	wantEqual(t, "the parent's runs", r.runs.Load(), 2)
}

func TestChildrenInOneGroupAnswerTheirParent(t *testing.T) {
	r := newRig(t)
	w := r.worker(fanOut)
	consumer.Handle(w, "tasks.part", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) { return task.Data, nil }, consumer.GroupCommit(64))
	r.run(w)
	r.submit("k", 40)
	r.wantResult("k", "780")
	wantEqual(t, "endings", r.Count(`SELECT count(*) FROM endings WHERE outcome = 'done'`), 41)
}

func TestChildThatIsGivenUpAnswersWithAnError(t *testing.T) {
	t.Parallel()
	broken := errors.New("broken")
	for name, c := range map[string]struct {
		err     error
		outcome string
		noHook  bool
	}{
		"dead": {broken, "dead", false}, "abandoned": {semel.Abandon(broken), "abandoned", false},
		"discarded by a worker": {semel.Unknown(broken), "discarded", false}, "discarded at once": {semel.Unknown(broken), "discarded", true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			w := r.worker(fanOut, func(cfg *consumer.Config) {
				if c.noHook {
					cfg.OnEnd = nil
				}
			})
			consumer.HandleLong(w, "tasks.part", func(context.Context, *job) (int, error) { return 0, c.err })
			r.run(w)
			r.submit("k", 1)
			r.waitCount(1, `SELECT count(*) FROM semel.journal_answers`)
			child := testenv.Value[string](r.Env, `SELECT child FROM semel.journal_answers`)
			if c.outcome == "discarded" {
				r.waitPhase(child, tasks.Held)
				wantEqual(t, "the parent waits for", r.waitPhase("k", tasks.Waiting).Waits[0].Children[0], child)
				r.operate(admin.Discard, child)
			}
			r.wantResult("k", "part-0 is "+c.outcome)
			if !c.noHook {
				wantEqual(t, "the child's endings", r.endings(child), c.outcome)
			}
		})
	}
}

func TestChildThatIsGivenUpBeforeItRunsAnswersWithAnError(t *testing.T) {
	t.Parallel()
	for action, subject := range map[admin.Action]string{admin.Discard: "tasks.unhandled", admin.Drop: "nowhere"} {
		t.Run(string(action), func(t *testing.T) {
			r := newRig(t)
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				_, err := await.Start[int](ctx, "part", subject, 0).Result(ctx)
				if failed, ok := errors.AsType[*await.ChildError](err); ok {
					return failed.Outcome, nil
				}
				return "", err
			}, func(cfg *consumer.Config) { cfg.Subjects = []string{"tasks.>"} }))
			r.submit("k", 0)
			r.waitPhase("k", tasks.Waiting)
			child := testenv.Value[string](r.Env, `SELECT child FROM semel.journal_answers`)
			r.operate(action, child)
			r.wantResult("k", "discarded")

			r.submit(child, 0) // Another copy of its message.
			r.waitCount(2, `SELECT count(*) FROM endings`)
			wantEqual(t, "the copy's ending", r.endings(child), "cancelled")
		})
	}
}

func TestChildThatDiesWithNoHandlerIsCancelledByItsDiscard(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, err := await.Start[int](ctx, "part", "tasks.unhandled", 0).Result(ctx)
		if failed, ok := errors.AsType[*await.ChildError](err); ok {
			return failed.Outcome, nil
		}
		return "", err
	}, func(cfg *consumer.Config) { cfg.Subjects, cfg.NoHandlerGrace = []string{"tasks.>"}, time.Millisecond }))
	r.submit("k", 0)
	r.wantResult("k", "dead")
	child := testenv.Value[string](r.Env, `SELECT child FROM semel.journal_answers`)
	r.operate(admin.Discard, child)
	r.submit(child, 0)
	r.waitCount(1, `SELECT count(*) FROM endings WHERE outcome = 'cancelled'`)
}

func TestRedriveDoesNotChangeAChildsAnswer(t *testing.T) {
	r := newRig(t)
	w := r.worker(func(ctx context.Context, task *job) (string, error) {
		outcome, err := fanOut(ctx, task)
		if err == nil {
			_, err = await.Signal[verdict](ctx, "go on", 0)
		}
		return outcome, err
	})
	consumer.HandleLong(w, "tasks.part", func(context.Context, *job) (int, error) {
		if r.calls.Add(1) == 1 {
			return 0, errors.New("broken")
		}
		return 7, nil
	})
	r.run(w)
	r.submit("k", 1)
	r.waitCount(1, `SELECT count(*) FROM semel.journal_answers WHERE state = 'dead'`)
	r.operate(admin.Redrive, testenv.Value[string](r.Env, `SELECT child FROM semel.journal_answers WHERE kind = 'child'`))
	r.waitCount(1, `SELECT count(*) FROM endings WHERE outcome = 'done'`)
	_, err := r.tasks.Signal(t.Context(), nil, "k", "go on", yes)
	must(t, err)
	r.wantResult("k", "part-0 is dead")
}

// A child's key is derived from its parent's, so an earlier parent with the same key may have used it.
func TestChildWhoseKeyIsTakenAnswersItsParent(t *testing.T) {
	t.Parallel()
	child := semel.Identity{Key: "k"}.Child("jobs", "start\npart-0")
	for name, c := range map[string]struct {
		payload int
		first   error
		stands  tasks.Phase
		want    string
	}{
		"done":                    {0, nil, tasks.Done, "42"},
		"dead":                    {0, semel.Permanent(errors.New("no")), tasks.Dead, "part-0 is dead"},
		"other content":           {7, nil, tasks.Done, "part-0 is dead"},
		"dead with other content": {7, semel.Permanent(errors.New("no")), tasks.Dead, "part-0 is dead"},
	} {
		for _, mode := range []string{"short", "long"} {
			t.Run(name+", "+mode, func(t *testing.T) {
				r := newRig(t)
				w := r.worker(fanOut)
				if mode == "long" {
					consumer.HandleLong(w, "tasks.part", func(context.Context, *job) (int, error) { return 42, c.first })
				} else {
					consumer.Handle(w, "tasks.part", func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) { return 42, c.first })
				}
				r.run(w)
				must(t, consumer.Submit(semel.WithKey(t.Context(), "k"), r.JS, "tasks.part", child.Key, c.payload))
				r.waitPhase(child.Key, c.stands)
				r.submit("k", 1)
				r.wantResult("k", c.want)
			})
		}
	}
}

func TestWaitOutlastsTheRetention(t *testing.T) {
	r := newRig(t)
	w := r.worker(func(ctx context.Context, task *job) (string, error) {
		first, err := effect.Memo(ctx, "run", func(context.Context) (int32, error) { return r.runs.Load(), nil })
		_, chargeErr := r.charge.Do(ctx, "fee", 1)
		sum, sumErr := fanOut(ctx, task)
		_, signalErr := await.Signal[verdict](ctx, "approval", 0)
		return fmt.Sprint(first, " ", sum), errors.Join(err, chargeErr, sumErr, signalErr)
	}, func(cfg *consumer.Config) { cfg.Retention = time.Second })
	consumer.HandleLong(w, "tasks.part", func(_ context.Context, task *job) (int, error) { return task.Data + 1, nil })
	r.run(w)
	r.submit("k", 2)
	r.signal("never comes", "approval", yes, tasks.Stored)
	r.waitCount(1, `SELECT count(*) FROM semel.journal_waits WHERE kind = 'signal'`)
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys`) // The children's keys have been purged.
	r.waitCount(0, `SELECT count(*) FROM semel.journal_answers WHERE key = 'never comes'`)
	r.signal("k", "approval", yes, tasks.Delivered)
	r.waitCount(1, `SELECT count(*) FROM endings WHERE key = 'k' AND outcome = 'done'`)
	wantEqual(t, "calls and endings", fmt.Sprint(r.calls.Load(), r.Count(`SELECT count(*) FROM endings`)), "1 3")
	r.waitCount(0, `SELECT (SELECT count(*) FROM semel.journal_waits) + (SELECT count(*) FROM semel.journal_answers) + (SELECT count(*) FROM semel.task_receipts)`)
}

func TestMemoUnderAnotherKeyIsKeptUntilItsTaskEnds(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		_, err := effect.Memo(semel.WithKey(ctx, "for-"+task.Key), "plan", func(context.Context) (int32, error) { return r.calls.Add(1), nil })
		if err != nil || task.Data == 0 {
			return "", err
		}
		return approval(ctx, task)
	}, func(cfg *consumer.Config) { cfg.Retention = time.Second }))
	r.submit("k", 1)
	r.waitPhase("k", tasks.Waiting)
	r.submit("later", 0)
	r.waitCount(1, `SELECT count(*) FROM endings`)
	r.waitCount(0, `SELECT count(*) FROM semel.journal_memos WHERE key = 'for-later'`)
	r.signal("k", "approval", yes, tasks.Delivered)
	r.waitCount(2, `SELECT count(*) FROM endings`)
	wantEqual(t, "memos made", r.calls.Load(), 2)
	r.waitCount(0, `SELECT (SELECT count(*) FROM semel.journal_memos) + (SELECT count(*) FROM semel.journal_memo_callers)`)
}

func TestNameThatIsUsedForTwoMessagesMakesTheTaskDead(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		await.Start[int](ctx, "part", "tasks.part", 1)
		await.Start[int](ctx, "part", "tasks.part", 2)
		return "", nil
	}))
	r.submit("k", 0)
	wantEqual(t, "reason", r.waitPhase("k", tasks.Dead).Reason, "bad_message")
	wantEqual(t, "endings", r.endings("k"), "dead")
}

func TestParkedTaskWithAChildsKeyAnswersTheParent(t *testing.T) {
	r := newRig(t)
	w := r.worker(fanOut)
	consumer.HandleLong(w, "tasks.part", func(ctx context.Context, _ *job) (int, error) {
		_, err := await.Signal[verdict](ctx, "go", 0)
		return 42, err
	})
	r.run(w)
	child := semel.Identity{Key: "k"}.Child("jobs", "start\npart-0").Key
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.part", child, 0))
	r.waitPhase(child, tasks.Waiting)
	r.submit("k", 1)
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0`)
	r.signal(child, "go", yes, tasks.Delivered)
	r.waitPhase("k", tasks.Done)
}
