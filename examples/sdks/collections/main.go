// Collections is an Eino agent on GORM that collects overdue invoices. A schedule finds them. For
// each, the agent writes a note, mails the customer and charges their card, and a large charge
// waits for a person. The model, the mailer and the bank are stand-ins, so it needs no account.
//
//	semel dev   # and export what it prints
//	go run -C examples/sdks ./collections
//
// It logs the command that approves a charge. Kill it whenever you like, or run several.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/tasks"
)

const samples = `INSERT INTO invoices (id, cents) VALUES (1, 4200), (2, 90000), (3, 1500) ON CONFLICT DO NOTHING`

func main() {
	cron := flag.String("cron", "@every 10s", "when to look for overdue invoices")
	lease := flag.Duration("lease", 5*time.Second, "how soon a dead copy's tasks are taken over")
	flag.Parse()
	if err := run(*cron, *lease); err != nil {
		log.Fatal(err)
	}
}

func run(cron string, lease time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	w, err := consumer.Connect(ctx, consumer.Setup{
		SQL:     tables + providerTables + samples,
		Streams: []jetstream.StreamConfig{{Name: "TASKS", Subjects: []string{"tasks.>"}}},
	}, consumer.Config{Stream: "TASKS", Name: "collections", Lease: lease, AttemptsPerStep: true})
	if err != nil {
		return err
	}
	defer w.Close()
	model := new(scriptedModel)
	model.replies.Store(int64(os.Getpid())) // No two copies choose the same words.
	handle(w, model, providers{pool: w.Pool(), delay: 50 * time.Millisecond})
	client, err := tasks.New(tasks.Config{Pool: w.Pool()})
	if err != nil {
		return err
	}
	if _, err := client.SetSchedule(ctx, nil, tasks.Schedule{Name: "overdue", Cron: cron, Subject: findSubject, Payload: struct{}{}}); err != nil {
		return err
	}
	return w.Run(ctx)
}
