package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func longWaiting(g *gate) longHandler {
	return func(ctx context.Context, _ *longTask) error { return g.pass(ctx, nil, nil) }
}

func longNothing(context.Context, *longTask) error { return nil }

func TestLongTaskCommitsOnceWithItsKey(t *testing.T) {
	r := newRig(t)
	var runs atomic.Int32
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		if runs.Add(1) > 1 {
			return nil
		}
		tx, err := task.Tx(ctx)
		if err != nil {
			return err
		}
		return errors.Join(place(ctx, tx, &task.Task), errBroken)
	}))
	for range 2 {
		got, err := r.ask("o1", order{ID: "o1"})
		must(t, err)
		wantEqual(t, "the result", got, receipt{ID: "o1", Attempt: 2})
	}
	r.wantOnce(1)
	r.wantCount(1, `SELECT count(*) FROM orders WHERE attempt = 2`)
}

func TestLongFrozenWorkerCommitsAndCallsNothingAfterATakeover(t *testing.T) {
	t.Parallel()
	for _, step := range []probe.Step{probe.AfterClaim, probe.BeforeIntent, probe.AfterOutcome} {
		t.Run(string(step), func(t *testing.T) {
			r, g, stale := newRig(t), newGate(), new(longBank)
			r.order("o1")
			wake := r.longFreeze(step, longCalling(stale.blind(), "a"))
			before := stale.calls.Load()
			r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
				return errors.Join(longWaiting(g)(ctx, task), longCalling(new(longBank).blind(), "a")(ctx, task))
			}, leaseOf(testenv.Timeout)))
			g.waitEntered(t, 1)
			token := testenv.Value[string](r.Env, `SELECT token::text FROM semel.task_pending`)
			wake()
			wantEqual(t, "calls after the takeover", stale.calls.Load()-before, 0)
			r.wantCount(0, `SELECT count(*) FROM orders`)
			r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'running' AND token = $1::uuid`, token)
			g.open()
			r.wantOnce(1)
		})
	}
}

func TestLongStaleFailureDoesNotReopenAFinishedTask(t *testing.T) {
	r := newRig(t)
	r.order("o1")
	wake := r.longFreeze(probe.AfterClaim, func(context.Context, *longTask) error { return semel.Permanent(errBroken) })
	r.run(r.longWorker(longNothing, leaseOf(time.Second)))
	r.waitCount(1, `SELECT count(*) FROM orders`)
	wake()
	r.wantOnce(1)
	r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
}

func TestLongHandlerIsCancelledWhenItsLeaseIsTaken(t *testing.T) {
	r, g := newRig(t), newGate()
	causes := make(chan error, 100)
	r.run(r.longWorker(func(ctx context.Context, _ *longTask) error {
		err := g.pass(ctx, nil, nil)
		causes <- context.Cause(ctx)
		return err
	}, leaseOf(time.Second)))
	r.order("o1")
	g.waitEntered(t, 1)
	r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid()`)
	wantError(t, testenv.Receive(t, "the handler ends", causes), "lease was lost")
	g.open()
	r.wantOnce(1)
	r.wantNoAttemptSpent()
}

func TestLongCommitWhoseReplyIsLostIsNotRepeated(t *testing.T) {
	r, g := newRig(t), newGate()
	proxy, proxied := r.postgresProxy()
	fault := proxy.DropCommitReply(wirefault.Match{Marker: "INSERT INTO orders", Times: 1})
	g.open()
	r.run(r.longWorker(longWaiting(g), proxied))
	r.order("o1")
	r.wantOnce(1)
	wantEqual(t, "commits with no reply", fault.Committed(), 1)
	wantEqual(t, "runs", g.entered.Load(), 1)
}

func TestLongUnclassifiedTimeoutIsHeld(t *testing.T) {
	r := newRig(t)
	held := map[string]error{
		"deadline":       context.DeadlineExceeded,
		"lost its type":  errors.New("charge: " + context.DeadlineExceeded.Error()),
		"cut off":        fmt.Errorf("charge: %w", io.ErrUnexpectedEOF),
		"http":           &url.Error{Op: "Post", Err: errLongLost},
		"marked unknown": semel.Unknown(errBroken),
	}
	retried := map[string]error{
		"ordinary":        errBroken,
		"marked definite": semel.Definite(context.DeadlineExceeded),
		"never connected": &url.Error{Op: "Post", Err: &net.OpError{Op: "dial", Err: errBroken}},
	}
	var redriven atomic.Bool
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		switch {
		case task.Attempt > 1 || redriven.Load():
			return nil
		case task.Key == "in a memo":
			_, err := effect.Memo(ctx, "plan", func(context.Context) (int, error) { return 0, context.DeadlineExceeded })
			return err
		case held[task.Key] != nil:
			return held[task.Key]
		}
		return retried[task.Key]
	}))
	r.order("in a memo")
	for key := range retried {
		r.order(key)
	}
	for key := range held {
		r.order(key)
		r.wantParked(key, "held", "unclassified", "semel.Definite")
	}
	r.wantOnce(len(retried) + 1)
	redriven.Store(true)
	r.longOperate(admin.Redrive, "deadline")
	r.wantOnce(len(retried) + 2)
}

func TestLongEffectsAreRefusedInATransactionAndAfterTheHandler(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	contexts := make(chan context.Context, 100)
	w := r.longWorker(func(ctx context.Context, task *longTask) error {
		if task.Key == "returned" {
			contexts <- context.WithoutCancel(ctx)
			return semel.Permanent(errBroken)
		}
		_, err := task.Tx(ctx)
		return errors.Join(err, longCalling(bank.blind(), "a")(ctx, task))
	})
	consumer.Handle(w, "tasks.short", func(ctx context.Context, _ pgx.Tx, _ *orderTask) (string, error) {
		return bank.blind().Do(ctx, "a", 1)
	})
	r.run(w)
	r.order("long", "returned")
	r.submit("tasks.short", "short", order{})
	r.wantParked("long", "dead", "permanent", "transaction is open")
	r.wantParked("short", "dead", "permanent", "transaction is open")
	r.waitParked("returned", "dead")
	_, err := bank.blind().Do(<-contexts, "a", 1)
	wantError(t, err, "already returned")
	wantEqual(t, "calls", bank.calls.Load(), 0)
}
