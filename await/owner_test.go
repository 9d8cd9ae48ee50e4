package await_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// payIfApproved pays what its message says, once somebody has approved.
func (r *rig) payIfApproved(ctx context.Context, task *job) (string, error) {
	v, err := await.Signal[verdict](ctx, "approval", time.Hour)
	if err != nil || !v.Approved {
		return "denied", err
	}
	r.calls.Add(int32(task.Data))
	return "paid", nil
}

// other runs a second consumer, which has one handler.
func (r *rig) other(name, subject string, handle handler) {
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: name, Alongside: []string{"jobs"}, Logger: testenv.Logger(r.t)})
	must(r.t, err)
	consumer.HandleLong(w, subject, handle)
	r.run(w)
}

// waitParked waits until a consumer's task waits for a signal that has not been given, or has ended.
func (r *rig) waitParked(name string) {
	r.t.Helper()
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys k WHERE consumer = $1 AND (outcome IS NOT NULL OR EXISTS (
		SELECT FROM semel.task_pending p, semel.journal_waits w, semel.journal_answers a
		WHERE p.id = k.id AND p.state = 'waiting' AND w.id = ANY (p.waits) AND a.id = ANY (w.answers) AND a.state = 'open'))`, name)
}

func (r *rig) approve(key, id string, want tasks.Receipt) {
	r.t.Helper()
	receipt, err := r.tasks.SignalWithID(r.t.Context(), nil, key, "approval", id, yes)
	must(r.t, err)
	wantEqual(r.t, "the receipt with the id "+id, receipt, want)
}

func (r *rig) waitDone(n int) {
	r.t.Helper()
	r.waitCount(n, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
}

func TestOwnerOfASignalIsTheMessageThatTookIt(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(r.payIfApproved))
	r.other("refunds", "tasks.refund", r.payIfApproved)
	r.submit("order-17", 500)
	r.waitParked("jobs")
	r.approve("order-17", "", tasks.Receipt{Status: tasks.Delivered})
	r.waitDone(1)

	must(t, consumer.Submit(t.Context(), r.JS, "tasks.refund", "order-17", 90_000))
	r.waitParked("refunds")
	wantEqual(t, "paid with nobody asked", r.calls.Load(), 500)
	r.approve("order-17", "", tasks.Receipt{Status: tasks.Duplicate, WaitOpen: true})
	r.approve("order-17", "refund", tasks.Receipt{Status: tasks.Delivered})
	r.approve("order-17", "refund", tasks.Receipt{Status: tasks.Duplicate})
	r.waitDone(2)

	r.other("audit", "tasks.job", r.payIfApproved) // It has the first message, and shares its signal.
	r.waitDone(3)
	wantEqual(t, "paid", r.calls.Load(), 91_000)
}

func TestOwnerOfASignalIsOneHop(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 1 {
			task.Handoff("on", "tasks.job", 10)
		}
		return r.payIfApproved(ctx, task)
	}))
	r.approve("k", "first", tasks.Receipt{Status: tasks.Stored})
	r.approve("k", "too early", tasks.Receipt{Status: tasks.Duplicate})
	r.submit("k", 1)
	r.waitDone(1)
	r.waitPhase("k", tasks.Waiting)
	r.approve("k", "first", tasks.Receipt{Status: tasks.Duplicate, WaitOpen: true})
	r.approve("k", "second", tasks.Receipt{Status: tasks.Delivered})
	r.waitDone(2)
	wantEqual(t, "paid", r.calls.Load(), 11)
}

func TestOwnerOfATimeoutIsTheMessageThatHadIt(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(approval))
	r.other("refunds", "tasks.refund", func(ctx context.Context, _ *job) (string, error) {
		winner, err := await.First(ctx, "a week", await.OnSignal[verdict]("approval", nil), await.After(7*24*time.Hour))
		return fmt.Sprint(winner), err
	})
	r.submit("k", 0)
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.refund", "k", 0))
	r.waitParked("jobs")
	r.waitParked("refunds")
	r.pass(time.Hour)
	r.waitDone(1)
	r.waitParked("refunds")
	r.approve("k", "", tasks.Receipt{Status: tasks.Late, WaitOpen: true})
	r.approve("k", "refund", tasks.Receipt{Status: tasks.Delivered})
	r.wantResult("k", "0")
}

func TestOwnerOfAnAnswerIsNotALaterTaskUnderTheKey(t *testing.T) {
	r := newRig(t)
	var quotes int
	r.other("quotes", "tasks.quote", func(context.Context, *job) (string, error) { quotes++; return fmt.Sprint(quotes), nil })
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		quote, err := await.Start[string](ctx, "quote", "tasks.quote", 0).Result(ctx)
		if err == nil {
			_, err = r.payIfApproved(ctx, task)
		}
		if err != nil {
			return "", err
		}
		tx, err := task.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, `INSERT INTO rows VALUES ($1)`, quote)
		}
		return quote, err
	}, func(cfg *consumer.Config) { cfg.Retention = time.Second }))
	r.approve("k", "", tasks.Receipt{Status: tasks.Stored})
	r.submit("k", 500)
	r.waitCount(1, `SELECT count(*) FROM rows`)
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys WHERE key = 'k'`)

	r.submit("k", 500)
	r.waitCount(1, `SELECT count(*) FROM semel.journal_waits WHERE kind = 'signal'`)
	r.waitParked("jobs")
	wantEqual(t, "paid with nobody asked", r.calls.Load(), 500)
	r.approve("k", "again", tasks.Receipt{Status: tasks.Delivered})
	r.waitCount(1, `SELECT count(*) FROM rows WHERE key = '2'`)
}
