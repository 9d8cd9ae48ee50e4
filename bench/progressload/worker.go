package main

import (
	"context"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/progress"
)

const (
	workerVariable = "PROGRESSLOAD_WORKER"
	eventEvery     = 20 * time.Millisecond
)

// word is an event. At is when it was due, in Unix microseconds, so a worker that falls behind shows in its delay.
type word struct {
	At   int64  `json:"at"`
	Text string `json:"text"`
}

func work(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	conn, err := nats.Connect(os.Getenv("NATS_URL"))
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	w, err := consumer.New(consumer.Config{Pool: pool, JetStream: js, Stream: "TASKS", Name: "talker", Concurrency: 256})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, "tasks.talk", talk)
	return w.Run(ctx)
}

// talk waits to be told how many events to write.
func talk(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
	events, err := await.Signal[int](ctx, "go", time.Hour)
	start := time.Now()
	for i := 0; i < events && err == nil; i++ {
		due := start.Add(time.Duration(i) * eventEvery)
		time.Sleep(time.Until(due))
		err = progress.Write(ctx, "text", word{At: due.UnixMicro(), Text: "a token "})
	}
	return events, err
}
