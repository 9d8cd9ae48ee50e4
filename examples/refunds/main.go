// Command refunds is a worker whose tasks wait. A refund starts three checks and
// waits for them all. A large one then waits for a person's approval, for up to
// three days. It is paid once, and can be cancelled until it has closed.
//
//	go run ./cmd/semel dev
//	go run ./examples/refunds
//	go run ./cmd/semel submit tasks.refunds.request --key r1 '{"refund_id":"r1","customer":"c1","cents":90000}'
//	go run ./cmd/semel state r1
//	go run ./cmd/semel signal r1 approval '{"approved":true}'    # or: cancel r1
//
// PROVIDER_URL names the provider. Without it, a flaky stand-in is started.
package main

import (
	"context"
	"errors"
	"flag"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/examples/internal/payments"
)

// The tables have no unique constraint, so that a duplicate would show.
const tables = `
	CREATE TABLE IF NOT EXISTS checks (refund_id text NOT NULL, name text NOT NULL);
	CREATE TABLE IF NOT EXISTS refunds (refund_id text NOT NULL, outcome text NOT NULL);`

const (
	requestSubject = "tasks.refunds.request"
	checkSubject   = "tasks.refunds.check"
	// signalSubject takes signals and cancels from programs that have only NATS.
	signalSubject = "tasks.refunds.signal"
)

type settings struct{ lease, approvalTimeout time.Duration }

func main() {
	var s settings
	flag.DurationVar(&s.lease, "lease", 30*time.Second, "how soon a dead copy's work is taken over")
	flag.DurationVar(&s.approvalTimeout, "approval-timeout", 72*time.Hour, "how long a large refund waits for its approval")
	app.Main(s.run)
}

func (s *settings) run(ctx context.Context) error {
	if s.approvalTimeout <= 0 {
		return errors.New("-approval-timeout must be above zero")
	}
	servers, err := app.Connect(ctx, tables+payments.Refunds.Tables())
	if err != nil {
		return err
	}
	defer servers.Close()
	provider, err := payments.Open(payments.Refunds, servers.Pool)
	if err != nil {
		return err
	}
	defer provider.Close()

	// There is no Undo, because the provider has none. So a cancel stops a payment
	// only if the call has not begun. One that is in flight or made stands.
	payment := effect.Effect[payments.Request, payments.Payment]{
		Name:    "refund",
		Call:    provider.Pay,
		Lookup:  provider.LookUp,
		Timeout: 5 * time.Second,
		Settle:  5 * time.Second,
		// With a provider this flaky, a short run of unknowns is no sign of an outage.
		PauseAfter: 50,
	}
	w, err := consumer.New(consumer.Config{
		Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "refunds", Lease: s.lease,
		Effects: []effect.Declared{payment}, OnEnd: recordCancel,
		MaxAttempts: 200, MinBackoff: 100 * time.Millisecond, MaxBackoff: 2 * time.Second,
	})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, requestSubject, refunder{payment, s.approvalTimeout}.refund)
	consumer.Handle(w, checkSubject, check)
	consumer.HandleSignals(w, signalSubject)
	return w.Run(ctx)
}
