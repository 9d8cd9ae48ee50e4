package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/examples/internal/payments"
)

// approvalAbove is the most cents that are paid without asking anyone.
const approvalAbove = 50_000

// Refund is the task.
type Refund struct {
	ID       string `json:"refund_id"`
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
}

// hasID reports whether the refund has an id that a text column can hold.
func (r Refund) hasID() bool { return r.ID != "" && !strings.ContainsRune(r.ID, 0) }

// Check is a child task.
type Check struct {
	RefundID string `json:"refund_id"`
	Name     string `json:"name"`
}

// Verdict is the payload of the signal "approval".
type Verdict struct {
	Approved bool `json:"approved"`
}

// Event is the payload of both events.
type Event struct {
	RefundID string `json:"refund_id"`
}

// Outcome is how a refund ended.
type Outcome string

const (
	paid      Outcome = "paid"
	denied    Outcome = "denied"
	expired   Outcome = "expired"
	cancelled Outcome = "cancelled"
)

// Closed is the task's result.
type Closed struct {
	RefundID string  `json:"refund_id"`
	Outcome  Outcome `json:"outcome"`
}

type refunder struct {
	payment         effect.Effect[payments.Request, payments.Payment]
	approvalTimeout time.Duration
}

// refund is run from the top after each wait, and after a crash. Every step has a
// name, and one that has been taken gives what it gave the first time.
func (r refunder) refund(ctx context.Context, task *consumer.LongTask[Refund]) (Closed, error) {
	refund := task.Data
	if !refund.hasID() || refund.Customer == "" || refund.Cents < 1 {
		return Closed{}, semel.Permanent(errors.New("a refund needs a refund_id, a customer and at least 1 cent"))
	}
	// A step that must wait returns await.ErrWaiting, which parks the task.
	if err := runChecks(ctx, refund); err != nil {
		return Closed{}, err
	}
	outcome, err := r.decide(ctx, refund)
	if err != nil {
		return Closed{}, err
	}
	if outcome == paid {
		if _, err := r.payment.Do(ctx, "payment", payments.Request{Customer: refund.Customer, Cents: refund.Cents}); err != nil {
			return Closed{}, err
		}
	}
	tx, err := task.Tx(ctx)
	if err != nil {
		return Closed{}, err
	}
	task.Emit("closed", "events.refunds.closed", Event{refund.ID})
	return Closed{refund.ID, outcome}, record(ctx, tx, refund.ID, outcome)
}

func runChecks(ctx context.Context, refund Refund) error {
	var checks []*await.Child[struct{}]
	for _, name := range []string{"fraud", "history", "policy"} {
		checks = append(checks, await.Start[struct{}](ctx, name, checkSubject, Check{refund.ID, name}))
	}
	_, err := await.All(ctx, checks...)
	return err
}

// check is an ordinary short handler. Its commit is what tells the parent.
func check(ctx context.Context, tx pgx.Tx, task *consumer.Task[Check]) (struct{}, error) {
	_, err := tx.Exec(ctx, `INSERT INTO checks (refund_id, name) VALUES ($1, $2)`, task.Data.RefundID, task.Data.Name)
	return struct{}{}, err
}

// decide says what is to become of a refund that has passed its checks.
func (r refunder) decide(ctx context.Context, refund Refund) (Outcome, error) {
	if refund.Cents <= approvalAbove {
		return paid, nil
	}
	// task.Emit would send the question with the commit, which is after the answer.
	if err := await.Emit(ctx, "ask", "events.refunds.approval_needed", Event{refund.ID}); err != nil {
		return "", err
	}
	verdict, err := await.Signal[Verdict](ctx, "approval", r.approvalTimeout)
	switch {
	case errors.Is(err, await.ErrTimeout):
		return expired, nil
	case err != nil:
		return "", err
	case !verdict.Approved:
		return denied, nil
	}
	return paid, nil
}

// recordCancel is the worker's OnEnd. A cancelled task's handler never commits, and
// is never run at all if the cancel came first, so its row is written here.
//
// The row says that the refund was called off, not that no money has moved. The
// worker has by now settled a payment that was in flight, and logged it if it stands.
func recordCancel(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) error {
	if task.Outcome != "cancelled" || task.Message.Subject != requestSubject {
		return nil
	}
	// The payload may be one that the handler refused. An error here would keep the
	// task from ever ending, so whatever id can be read will do.
	var refund Refund
	_ = json.Unmarshal(bytes.TrimPrefix(task.Message.Payload, []byte("\ufeff")), &refund)
	if !refund.hasID() {
		return nil
	}
	slog.Info("a refund is cancelled; the provider has no undo, so its payment stands if it was already in flight",
		"key", task.Identity.Key)
	return record(ctx, tx, refund.ID, cancelled)
}

func record(ctx context.Context, tx pgx.Tx, refundID string, outcome Outcome) error {
	_, err := tx.Exec(ctx, `INSERT INTO refunds (refund_id, outcome) VALUES ($1, $2)`, refundID, outcome)
	return err
}
