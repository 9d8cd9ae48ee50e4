package await_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestProgramThatForgetsTheScopeIsRefused(t *testing.T) {
	r := newRig(t)
	w := r.worker(approval)
	consumer.HandleSignals(w, "tasks.signal")
	r.run(w)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	must(t, consumer.Submit(semel.WithScope(ctx, "acme"), r.JS, "tasks.job", "k", 0))
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)

	tx := r.begin(pgx.ReadCommitted)
	_, signalled := r.tasks.Signal(ctx, tx, "k", "approval", yes)
	_, sent := r.tasks.Send(ctx, tx, "k", "chat", "1", "hello")
	_, cancelled := r.tasks.Cancel(ctx, tx, "k", "withdrawn")
	_, asked := r.tasks.State(ctx, "k")
	for _, err := range []error{signalled, sent, cancelled, asked} {
		if !errors.Is(err, tasks.ErrNoScope) || strings.Contains(err.Error(), "acme") {
			t.Errorf("got %v, want a refusal that names no tenant", err)
		}
	}
	must(t, tx.Commit(ctx))
	_, err := consumer.SubmitAndWait[tasks.Receipt](ctx, r.JS, "tasks.signal", "forgotten", []byte(`{"key":"k","cancel":"no"}`))
	if !errors.Is(err, semel.ErrParked) || !strings.Contains(err.Error(), "no scope was given") {
		t.Errorf("a message with no scope got %v", err)
	}
	wantEqual(t, "receipts", r.Count(`SELECT count(*) FROM semel.task_receipts`), 0)

	receipt, err := r.tasks.Signal(semel.WithScope(ctx, ""), nil, "k", "other", yes)
	must(t, err)
	wantEqual(t, "the receipt when the empty scope is meant", receipt.Status, tasks.Stored)
	receipt, err = consumer.SubmitAndWait[tasks.Receipt](ctx, r.JS, "tasks.signal", "meant", []byte(`{"key":"k","signal":"third","payload":1,"empty_scope":true}`))
	must(t, err)
	wantEqual(t, "the same for a message", receipt.Status, tasks.Stored)

	r.submit("k", 0)
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	r.signal("k", "approval", yes, tasks.Delivered)
}

func TestKeyIsNotDoneWhileAConsumerOfItsSubjectIsBehind(t *testing.T) {
	r := newRig(t)
	jobs := func() *consumer.Worker {
		return r.worker(func(context.Context, *job) (string, error) { return "worked", nil })
	}
	stop := r.run(jobs())
	r.submit("before the audit", 0)
	r.wantResult("before the audit", "worked")
	stop()
	audit := r.bare("audit")
	consumer.Handle(audit, "tasks.>", func(context.Context, pgx.Tx, *consumer.Task[int]) (string, error) { return "seen", nil })
	r.run(audit)
	r.submit("k", 0)
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE key = 'k' AND outcome = 'done'`)
	want := func(summary string) {
		t.Helper()
		state, err := r.tasks.State(t.Context(), "k")
		must(t, err)
		wantEqual(t, "the state", fmt.Sprint(state.Phase, state.Behind, state.Unfinished), summary)
	}
	want("queued[jobs] true")

	r.Exec(`UPDATE semel.task_consumers SET seen_at = now() - interval '2 hours' WHERE name = 'jobs'`)
	want("done[jobs] false")
	r.Exec(`UPDATE semel.task_consumers SET seen_at = now(), filter = '{tasks.other}' WHERE name = 'jobs'`)
	want("done[] false")
	r.Exec(`UPDATE semel.task_consumers SET filter = '{tasks.job}' WHERE name = 'jobs'`)

	r.run(jobs())
	r.wantResult("k", "worked")
	want("done[] false")
}
