// Command chat is an agent that a browser can watch. A conversation is one task, which
// reads a mailbox and streams a model's answers as progress.
//
//	go run ./cmd/semel dev
//	go run ./examples/chat    # and open http://127.0.0.1:8090
//
// To see a crash, run the page and the worker apart. Kill the worker while it speaks,
// and start it again:
//
//	go run ./examples/chat -role web
//	go run ./examples/chat -role worker
package main

import (
	"context"
	"errors"
	"flag"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/examples/internal/app"
)

// The table has no unique constraint, so that a duplicate would show.
const tables = `CREATE TABLE IF NOT EXISTS chat_lines (
	visitor text NOT NULL, chat text NOT NULL, place integer NOT NULL, who text NOT NULL, text text NOT NULL);`

const chatSubject = "tasks.chat.start"

type settings struct {
	role, listen string
	lease        time.Duration
	model        model
}

func main() {
	var s settings
	flag.StringVar(&s.role, "role", "both", "web, worker or both")
	flag.StringVar(&s.listen, "listen", "127.0.0.1:8090", "address of the page")
	flag.DurationVar(&s.lease, "lease", 5*time.Second, "how soon a dead copy's conversations are taken over")
	flag.DurationVar(&s.model.pace, "pace", 80*time.Millisecond, "how long the model takes for a word")
	flag.StringVar(&s.model.stallAt, "stall-at", "", "a `word` before which the model hangs, to give you time for a kill")
	app.Main(s.run)
}

func (s *settings) run(ctx context.Context) error {
	if s.role != "web" && s.role != "worker" && s.role != "both" {
		return errors.New("-role must be web, worker or both")
	}
	servers, err := app.Connect(ctx, tables)
	if err != nil {
		return err
	}
	defer servers.Close()
	parts, ctx := errgroup.WithContext(ctx)
	if s.role != "worker" {
		parts.Go(func() error { return serve(ctx, servers, s.listen) })
	}
	if s.role != "web" {
		parts.Go(func() error { return s.work(ctx, servers) })
	}
	return parts.Wait()
}

func (s *settings) work(ctx context.Context, servers *app.Servers) error {
	w, err := consumer.New(consumer.Config{Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "chat", Lease: s.lease})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, chatSubject, agent{s.model}.converse)
	return w.Run(ctx)
}
