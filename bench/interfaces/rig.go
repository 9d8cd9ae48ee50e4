package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/devservers"
)

// rig is throwaway servers, and a worker that answers each task with its payload.
type rig struct {
	pool    *pgxpool.Pool
	js      jetstream.JetStream
	ledger  *effect.Ledger
	closers []func() error
}

// open starts all that the rows need, and returns them.
func (r *rig) open(ctx context.Context) (rows []row, err error) {
	servers, err := devservers.Start(ctx, devservers.Options{Postgres: devservers.PostgresOptions{Own: true}})
	if err != nil {
		return nil, err
	}
	r.closers = append(r.closers, servers.Close)
	worker, err := consumer.Connect(ctx, consumer.Setup{
		DatabaseURL: servers.Postgres.URL(), NATSURL: servers.NATS.URL(),
		Streams: []jetstream.StreamConfig{{Name: "TASKS", Subjects: []string{"tasks.>"}}, {Name: "EVENTS", Subjects: []string{"events.>"}}},
		SQL:     `CREATE TABLE public.orders (id text NOT NULL, body bytea); CREATE INDEX ON public.orders (id)`,
	}, consumer.Config{Name: "worker", Stream: "TASKS", Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	consumer.Handle(worker, "tasks.echo", func(_ context.Context, _ pgx.Tx, task *consumer.Task[document]) (document, error) {
		return task.Data, nil
	})
	r.pool, r.js = worker.Pool(), worker.JetStream()
	r.serve(ctx, worker.Run)
	if r.ledger, err = effect.NewLedger(effect.Config{Pool: r.pool, Name: "ledger"}); err != nil {
		return nil, err
	}
	for _, more := range []func(context.Context) ([]row, error){r.inboxRows, r.httpRows, r.grpcRows, r.mcpRows, r.messageRows, r.taskRows} {
		added, err := more(ctx)
		if err != nil {
			return nil, err
		}
		rows = append(rows, added...)
	}
	return rows, nil
}

// serve runs a server until the rig is closed.
func (r *rig) serve(ctx context.Context, server func(context.Context) error) {
	ctx, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- server(ctx) }()
	r.closers = append(r.closers, func() error { stop(); return <-ended })
}

func (r *rig) close() (err error) {
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func noScope[T any](T) (string, error) { return "", nil }

// failure is the error of a call whose result does not matter.
func failure[T any](_ T, err error) error { return err }
