package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/progress"
	"github.com/semel/semel/tasks/httptasks"
)

const (
	roleVariable = "PROGRESSLOAD_ROLE"
	eventEvery   = 20 * time.Millisecond
)

// word is an event. At is when it was written, in Unix microseconds.
type word struct {
	At   int64  `json:"at"`
	Text string `json:"text"`
}

func play(ctx context.Context, role string) error {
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
	if role == "server" {
		return serve(ctx, pool, js)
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
		time.Sleep(time.Until(start.Add(time.Duration(i) * eventEvery)))
		err = progress.Write(ctx, "text", word{At: time.Now().UnixMicro(), Text: "a token "})
	}
	return events, err
}

// serve prints its address.
func serve(ctx context.Context, pool *pgxpool.Pool, js jetstream.JetStream) error {
	handler, err := httptasks.New(httptasks.Config{
		Pool: pool, JetStream: js, Subjects: []string{"tasks.>"}, Scope: func(*http.Request) (string, error) { return "", nil },
	})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(listener.Addr())
	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
