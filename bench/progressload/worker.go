package main

import (
	"context"
	"time"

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
	w, err := consumer.Connect(ctx, consumer.Setup{}, consumer.Config{Stream: "TASKS", Name: "talker", Concurrency: 256})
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
