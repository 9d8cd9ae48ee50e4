// Command crasher is a worker that a task kills. It exits with status 7 when
// that task runs, and with 0 once the task is dead.
package main

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
)

func main() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	js := must(jetstream.New(must(nats.Connect(os.Getenv("NATS_URL")))))
	w := must(consumer.New(consumer.Config{
		Pool: pool, JetStream: js, Stream: "TASKS", Name: "crashed", Lease: time.Second, Concurrency: 1, MaxAttempts: 1,
		OnDead: func(context.Context, pgx.Tx, consumer.DeadTask) error { stop(); return nil },
	}))
	consumer.HandleLong(w, "tasks.crashed.long", func(context.Context, *consumer.LongTask[[]byte]) (string, error) {
		os.Exit(7)
		return "", nil
	})
	must(0, w.Run(ctx))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
