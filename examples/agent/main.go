// Command agent runs three agents, and opens one ticket for them to work on.
//
// An orchestrator fans the ticket out, one case for each order. Support hands a
// case to billing, which refunds and hands it back, and support emails the
// customer. One case takes a bridge that loses its key, reaches billing twice,
// and is held the second time. The model is a scripted stand-in.
//
//	go run ./cmd/semel dev
//	go run ./examples/agent
//	go run ./cmd/semel ui
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/examples/internal/app"
)

const tables = `CREATE TABLE IF NOT EXISTS closed_cases (order_id text NOT NULL, refund_id text NOT NULL);`

func main() {
	ticket := flag.String("ticket", "", "the ticket's id; one that was used before is a duplicate (default: a new one)")
	lease := flag.Duration("lease", 30*time.Second, "how soon a dead copy's work is taken over")
	app.Main(func(ctx context.Context) error { return run(ctx, cmp.Or(*ticket, semel.NewKey()[:6]), *lease) })
}

func run(ctx context.Context, id string, lease time.Duration) error {
	servers, err := app.Connect(ctx, tables+serviceTables)
	if err != nil {
		return err
	}
	defer servers.Close()
	js, outside := servers.JetStream, newServices(servers.Pool)

	// Each agent is a consumer of its own, and could be a program of its own.
	workers := map[string]*consumer.Worker{}
	for name, effects := range map[string][]effect.Declared{"orchestrator": nil, "support": {outside.email}, "billing": {outside.refund}} {
		workers[name], err = consumer.New(consumer.Config{
			Pool: servers.Pool, JetStream: js, Stream: "TASKS", Name: name, Lease: lease, Effects: effects, Concurrency: 4,
		})
		if err != nil {
			return err
		}
	}
	consumer.Handle(workers["orchestrator"], ticketSubject, orchestrate)
	consumer.HandleLong(workers["support"], supportSubject, supportAgent(standIn{}, outside, js).handle)
	consumer.HandleLong(workers["billing"], billingSubject, billingAgent(standIn{}, outside).handle)

	fmt.Printf("Opening ticket %s, with a double click. The model is a scripted stand-in. Ctrl-C stops.\n", id)
	ticket := Ticket{Cases: []Case{
		{Customer: "customer@example.com", Order: id + "-lamp", Cents: 4900},
		{Customer: "customer@example.com", Order: id + "-desk", Cents: 21900},
		{Customer: "customer@example.com", Order: id + "-rug", Cents: 8900, Legacy: true},
	}}
	for range 2 {
		// The key is made where the intent starts, and names it.
		if err := consumer.Submit(ctx, js, ticketSubject, semel.DeriveKey("ticket", id), ticket); err != nil {
			return err
		}
	}

	group, ctx := errgroup.WithContext(ctx)
	for _, w := range workers {
		group.Go(func() error { return w.Run(ctx) })
	}
	return group.Wait()
}
