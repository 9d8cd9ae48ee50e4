package await_test

import (
	"context"
	"errors"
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
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// approval asks, and waits for an hour.
func approval(ctx context.Context, _ *job) (string, error) {
	if err := await.Emit(ctx, "ask", "events.asked", 1); err != nil {
		return "", err
	}
	v, err := await.Signal[verdict](ctx, "approval", time.Hour)
	if errors.Is(err, await.ErrTimeout) {
		return "expired", nil
	}
	return fmt.Sprint(v.Approved), err
}

func TestEachSignalGetsTheReceiptOfItsMoment(t *testing.T) {
	r := newRig(t)
	r.signal("early", "approval", yes, tasks.Stored)
	r.run(r.worker(approval))
	for _, key := range []string{"early", "during", "never"} {
		r.submit(key, 0)
	}
	r.wantResult("early", "true")
	r.signal("early", "other", yes, tasks.Late)

	state := r.waitPhase("during", tasks.Waiting)
	wantEqual(t, "what it waits for", fmt.Sprint(state.Waits[0].Signals, state.Unfinished, time.Until(state.Until).Round(time.Hour)), "[approval] true 1h0m0s")
	r.signal("during", "unawaited", yes, tasks.Stored)
	receipt, err := r.tasks.Signal(semel.WithScope(t.Context(), "other"), nil, "during", "approval", no)
	must(t, err)
	wantEqual(t, "in another scope", receipt.Status, tasks.Stored)
	r.signal("during", "approval", yes, tasks.Delivered)
	r.signal("during", "approval", yes, tasks.Duplicate)
	r.signal("during", "approval", no, tasks.Conflict)
	r.wantResult("during", "true")

	r.waitPhase("never", tasks.Waiting)
	r.pass(time.Hour)
	r.signal("never", "approval", yes, tasks.Late) // Whether or not the worker has noticed.
	r.wantResult("never", "expired")
	r.waitCount(0, `SELECT count(*) FROM semel.relay_unsent`)
	wantEqual(t, "questions", len(r.Messages("EVENTS")), 3)
}

func TestSignalBetweenTheLookAndTheParkingWakesTheTask(t *testing.T) {
	r := newRig(t)
	signal := sync.OnceFunc(func() {
		r.signal("k", "approval", yes, tasks.Delivered)
		r.waitCount(0, `SELECT count(*) FROM semel.journal_wakeups`) // Its wakeup is spent on a task that still runs.
	})
	r.runIn(probe.With(context.Background(), func(e probe.Event) {
		if e.Step == probe.BeforePark {
			signal()
		}
	}), r.worker(approval))
	r.submit("k", 0)
	r.wantResult("k", "true")
}

func TestSenderWithASnapshotOlderThanTheWaitMustTryAgain(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(approval))
	tx := r.begin(pgx.RepeatableRead)
	_, err := tx.Exec(t.Context(), `SELECT count(*) FROM rows`)
	must(t, err)
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	_, err = r.tasks.Signal(t.Context(), tx, "k", "approval", yes)
	wantEqual(t, "SQLSTATE", pg.Code(err), "40001")
	must(t, tx.Rollback(t.Context()))
	r.signal("k", "approval", yes, tasks.Delivered)
	r.wantResult("k", "true")
}

func TestSignalCountsOnlyIfItsTransactionCommits(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(approval, func(cfg *consumer.Config) { cfg.Concurrency = 1 }))
	for key, commits := range map[string]bool{"commits": true, "rolls back": false} {
		tx := r.begin(pgx.ReadCommitted)
		_, err := r.tasks.Signal(t.Context(), tx, key, "approval", yes)
		must(t, err)
		var seqscan string
		must(t, tx.QueryRow(t.Context(), `SHOW enable_seqscan`).Scan(&seqscan))
		wantEqual(t, "the sender's setting", seqscan, "on")

		r.submit(key, 0)
		r.waitPhase(key, tasks.Retrying) // The worker does not block on the sender.
		r.pass(time.Hour)
		if commits {
			must(t, tx.Commit(t.Context()))
			r.wantResult(key, "true")
		} else {
			must(t, tx.Rollback(t.Context()))
			r.wantResult(key, "expired")
		}
	}
}

func TestTimeoutStandsOnEveryLaterRun(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		outcome, err := approval(ctx, task)
		if err != nil {
			return "", err
		}
		if _, err := r.charge.Do(ctx, outcome, 1); err != nil {
			return "", err
		}
		_, err = await.Signal[verdict](ctx, "go on", 0)
		return outcome, err
	}))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	r.pass(time.Hour)
	r.waitCount(1, `SELECT count(*) FROM semel.journal_waits WHERE name = 'go on'`)
	r.waitPhase("k", tasks.Waiting)
	r.signal("k", "approval", yes, tasks.Late)
	r.signal("k", "go on", yes, tasks.Delivered)
	r.wantResult("k", "expired")
	wantEqual(t, "calls", r.calls.Load(), 1)
	wantEqual(t, "late signals in the timeline", r.Count(`SELECT count(*) FROM semel.task_receipts WHERE receipt = 'late'`), 1)
}

func TestDeadlineOutlivesLostRuns(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) { return "slept", await.Sleep(ctx, "nap", time.Hour) }))
	r.submit("k", 0)
	deadline := r.waitPhase("k", tasks.Waiting).Until
	for run := range int32(3) { // As a worker leaves it that dies after it has come to the wait.
		r.Exec(`UPDATE semel.task_pending SET state = 'running', token = gen_random_uuid(), due_at = now()`)
		wantEqual(t, "the deadline", r.waitPhase("k", tasks.Waiting).Until, deadline)
		wantEqual(t, "runs", r.runs.Load(), run+2)
	}
	r.pass(time.Hour - 300*time.Millisecond)
	r.wantResult("k", "slept")
	wantEqual(t, "runs", r.runs.Load(), 5)
}

func TestFirstKeepsItsWinnerAndClosesNoLoser(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		winner, err := await.First(ctx, "a day", await.OnSignal("approval", new(verdict)), await.After(48*time.Hour), await.After(24*time.Hour))
		if err != nil {
			return "", err
		}
		v, err := await.Signal[verdict](ctx, "approval", 48*time.Hour)
		return fmt.Sprint(winner, v.Approved), err
	}))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	r.pass(24 * time.Hour)
	r.waitCount(1, `SELECT count(*) FROM semel.journal_waits WHERE kind = 'signal'`)
	r.waitPhase("k", tasks.Waiting)
	r.signal("k", "approval", yes, tasks.Delivered)
	r.wantResult("k", "2 true")
}

func TestBranchesGetTheirOwnAnswers(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		var a, b verdict
		aWaits := make(chan struct{})
		err := await.Parallel(ctx, func(ctx context.Context) (err error) {
			defer close(aWaits)
			a, err = await.Signal[verdict](ctx, "a", 0)
			return err
		}, func(ctx context.Context) (err error) {
			<-aWaits
			if b, err = await.Signal[verdict](ctx, "b", 0); err == nil {
				_, err = r.charge.Do(ctx, "b", 1)
			}
			return err
		})
		_, _ = r.charge.Do(ctx, "after both", 2) // It swallows the branches' errors.
		return fmt.Sprint(a.Approved, b.Approved), err
	}))
	r.submit("k", 0)
	wantEqual(t, "open waits", len(r.waitPhase("k", tasks.Waiting).Waits), 2)
	r.signal("k", "b", no, tasks.Delivered)
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting' AND cardinality(waits) = 1`)
	wantEqual(t, "calls while a waits", r.calls.Load(), 1)
	r.signal("k", "a", yes, tasks.Delivered)
	r.wantResult("k", "true false")
	wantEqual(t, "calls", r.calls.Load(), 2)
}

func TestLoopThatSwallowsTheWaitStartsNothing(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		_, told := await.Signal[verdict](ctx, "approval", 0)
		plan, _ := effect.Memo(ctx, "plan", func(context.Context) (string, error) { return fmt.Sprint(told), nil })
		var plain sync.WaitGroup
		plain.Go(func() { _, _ = r.charge.Do(ctx, "tool", 1) })
		plain.Wait()
		_ = await.Emit(ctx, "note", "events.note", 1)
		if tx, err := task.Tx(ctx); err == nil {
			_, _ = tx.Exec(ctx, `INSERT INTO rows VALUES ('k')`)
		}
		return strings.Trim(plan, "<>"), nil
	}))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	wantEqual(t, "what it started", r.Count(`SELECT (SELECT count(*) FROM semel.journal_memos) + (SELECT count(*) FROM semel.journal_effects)
		+ (SELECT count(*) FROM rows) + (SELECT count(*) FROM semel.journal_waits WHERE kind = 'emit')`), 0)
	r.signal("k", "approval", yes, tasks.Delivered)
	r.wantResult("k", "nil")
	wantEqual(t, "calls", r.calls.Load(), 1)
}

func TestBadSignalLeavesTheTaskAbleToTakeARightOne(t *testing.T) {
	r := newRig(t)
	_, err := r.tasks.Signal(t.Context(), nil, "k", "approval", []byte(`{"approved":"yes"}`)) // Nothing yet says what is expected.
	must(t, err)
	r.run(r.worker(approval))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Waiting)
	wantEqual(t, "refusals in the timeline", r.Count(`SELECT count(*) FROM semel.task_receipts WHERE receipt = 'refused' AND detail LIKE '%approved%'`), 1)

	tx := r.begin(pgx.ReadCommitted)
	for _, bad := range []struct{ name, payload, cause string }{
		{"", `{}`, "its name"}, {"a\nb", `{}`, "its name"}, {"approval", `{`, "not JSON"}, {"approval", ``, "not JSON"},
		{"approval", `{"approved":1}`, `"approved" of the payload is a number`}, {"approval", `{"Approved":"yes"}`, "expects a boolean"}, {"approval", `[]`, "expects an object"},
		{"approval", `{"approve":true}`, `has "approve", and none of the members of the wait's type: "approved"`},
		{"approval", `null`, "is null"}, {"approval", `{}`, `is empty, and the task expects "approved"`},
		{"approval", `"` + strings.Repeat("x", 1<<20) + `"`, "the limit is"},
	} {
		_, err := r.tasks.Signal(t.Context(), tx, "k", bad.name, []byte(bad.payload))
		if !errors.Is(err, tasks.ErrBadSignal) || !strings.Contains(err.Error(), bad.cause) {
			t.Errorf("%q with %.20s: got %v, want %s", bad.name, bad.payload, err, bad.cause)
		}
	}
	receipt, err := r.tasks.Signal(t.Context(), tx, "k", "approval", []byte("\ufeff {\"approved\": true, \"by\": null}\r\n"))
	must(t, errors.Join(err, tx.Commit(t.Context())))
	wantEqual(t, "the receipt", receipt.Status, tasks.Delivered)
	r.wantResult("k", "true")
}

func TestSignalAndCancelOverNATS(t *testing.T) {
	r := newRig(t)
	w := r.worker(approval)
	consumer.HandleSignals(w, "tasks.signal")
	r.run(w)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	for key, message := range map[string]string{"a": `{"key":"a","signal":"approval","payload":{"approved":true}}`, "b": `{"key":"b","cancel":"no"}`} {
		r.submit(key, 0)
		r.waitPhase(key, tasks.Waiting)
		receipt, err := consumer.SubmitAndWait[tasks.Receipt](ctx, r.JS, "tasks.signal", "for "+key, []byte(message))
		must(t, err)
		wantEqual(t, "the receipt", receipt.Status, tasks.Delivered)
	}
	r.wantResult("a", "true")
	r.waitPhase("b", tasks.GivenUp)
	if _, err := consumer.SubmitAndWait[tasks.Receipt](ctx, r.JS, "tasks.signal", "bad", []byte(`{"key":"a"}`)); !errors.Is(err, semel.ErrParked) {
		t.Errorf("a message that asks for nothing: %v", err)
	}
}

func TestSignalWaitsForTheHopThatAKeyWasHandedTo(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(_ context.Context, task *job) (string, error) {
		task.Handoff("on", "tasks.next", 0)
		return "handed on", nil
	}))
	r.submit("k", 0)
	r.waitCount(1, `SELECT count(*) FROM endings`)
	r.waitPhase("k", tasks.Queued)
	r.signal("k", "approval", yes, tasks.Stored)

	next, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "next", Logger: testenv.Logger(t)})
	must(t, err)
	consumer.HandleLong(next, "tasks.next", approval)
	r.run(next)
	r.wantResult("k", "true")
	r.signal("k", "other", yes, tasks.Late)
}
