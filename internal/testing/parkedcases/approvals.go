package parkedcases

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// Approvals is the consumer "approvals", whose tasks wait. Each starts its
// checks as children and waits for all of them, asks for the signal "approval"
// and waits three days for it, and then writes an order whose charge is the verdict.
type Approvals struct {
	// Stop stops the worker that Start last started.
	Stop func()
	// OnEnd is the hook of the workers that are started from now on.
	OnEnd func(context.Context, pgx.Tx, consumer.EndedTask) error

	lab    *Lab
	mended atomic.Bool
}

// Request is the payload of an approval.
type Request struct {
	Checks int
	// HoldLast makes the last check end as held, until Mend.
	HoldLast bool
}

// NeedsNoRemedy reports whether a reason is a step in the life of a task that waits or is cancelled.
// Park does not produce those: the tests that use [Approvals] go through them.
func NeedsNoRemedy(reason string) bool {
	return reason == "no_undo" || reason == "waiting" || reason == "woken" || reason == "discarding"
}

// Approvals starts a worker.
func (l *Lab) Approvals() *Approvals {
	a := &Approvals{lab: l}
	a.Start()
	return a
}

// Start starts another worker.
func (a *Approvals) Start() {
	config := a.lab.Config("approvals")
	config.OnEnd = a.OnEnd
	w, err := consumer.New(config)
	a.lab.must(err)
	consumer.HandleLong(w, "tasks.approvals.ask", askForApproval)
	consumer.HandleLong(w, "tasks.approvals.check", func(_ context.Context, task *consumer.LongTask[bool]) (string, error) {
		if task.Data && !a.mended.Load() {
			return "", fmt.Errorf("ask the bureau: %w", io.ErrUnexpectedEOF)
		}
		return "passed", nil
	})
	a.Stop = a.lab.Run(a.lab.t.Context(), w)
}

// Mend lets a held check pass when it is redriven.
func (a *Approvals) Mend() { a.mended.Store(true) }

type verdict struct {
	Approved bool `json:"approved"`
}

func askForApproval(ctx context.Context, task *consumer.LongTask[Request]) (string, error) {
	var checks []*await.Child[string]
	for i := range task.Data.Checks {
		hold := task.Data.HoldLast && i == task.Data.Checks-1
		checks = append(checks, await.Start[string](ctx, fmt.Sprint("check-", i), "tasks.approvals.check", hold))
	}
	if _, err := await.All(ctx, checks...); err != nil {
		return "", err
	}
	if err := await.Emit(ctx, "ask", "events.approval_needed", task.Key); err != nil {
		return "", err
	}
	given, err := await.Signal[verdict](ctx, "approval", 72*time.Hour)
	if err != nil {
		return "", err
	}
	tx, err := task.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, task.Key, fmt.Sprint(given.Approved))
	}
	return "decided", err
}

// Submit sends a request, and does not wait for it.
func (a *Approvals) Submit(scope, key string, r Request) {
	a.lab.t.Helper()
	payload, err := json.Marshal(r)
	a.lab.must(err)
	a.lab.must(consumer.Submit(semel.WithScope(a.lab.t.Context(), scope), a.lab.JS, "tasks.approvals.ask", key, payload))
}

// Ask sends a request, and returns once it waits for its approval or, with
// HoldLast, for its held check alone.
func (a *Approvals) Ask(scope, key string, r Request) {
	a.lab.t.Helper()
	a.Submit(scope, key, r)
	kind, open := "signal", 0
	if r.HoldLast {
		kind, open = "children", 1
	}
	a.await(key+" to wait", `SELECT EXISTS (SELECT FROM semel.task_pending p JOIN semel.journal_waits w ON w.id = ANY (p.waits)
			WHERE p.scope = $1 AND p.key = $2 AND p.state = 'waiting' AND w.kind = $3)
		AND (SELECT count(*) = $4 AND count(c.id) = $4 FROM semel.journal_answers a LEFT JOIN semel.task_pending c ON c.key = a.child AND c.state = 'held'
			WHERE a.scope = $1 AND a.key = $2 AND a.kind = 'child' AND a.state = 'open')
		AND NOT EXISTS (SELECT FROM semel.relay_unsent)`, scope, key, kind, open)
}

// AwaitEnd returns once a key's task has ended with this outcome.
func (a *Approvals) AwaitEnd(key, outcome string) {
	a.lab.t.Helper()
	a.await(key+" to be "+outcome, `SELECT EXISTS (SELECT FROM semel.task_keys WHERE key = $1 AND outcome = $2 AND finished_at IS NOT NULL)`, key, outcome)
}

// Verdicts is what a key's task has written: "true", "false", or nothing.
func (a *Approvals) Verdicts(key string) string {
	return testenv.Value[string](a.lab.Env, `SELECT coalesce(string_agg(charge, ','), '') FROM orders WHERE key = $1`, key)
}

func (a *Approvals) await(what, sql string, args ...any) {
	a.lab.t.Helper()
	testenv.Eventually(a.lab.t, what, func() bool { return testenv.Value[bool](a.lab.Env, sql, args...) })
}
