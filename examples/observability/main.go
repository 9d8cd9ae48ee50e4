// Command observability is a worker that serves Prometheus metrics and health
// checks, and sends traces over OTLP if OTEL_EXPORTER_OTLP_ENDPOINT is set.
//
// It takes tasks.visits.record, {"page":"/pricing"}, inserts a row in visits and
// emits events.visits.recorded. It reads DATABASE_URL and NATS_URL, and defaults
// to the servers of `semel dev`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/migrations"
)

type visit struct {
	Page string `json:"page"`
}

func record(ctx context.Context, tx pgx.Tx, task *consumer.Task[visit]) (visit, error) {
	if task.Data.Page == "" {
		return visit{}, semel.Permanent(errors.New("the visit names no page"))
	}
	_, err := tx.Exec(ctx, `INSERT INTO visits (page) VALUES ($1)`, task.Data.Page)
	task.Emit("recorded", "events.visits.recorded", task.Data)
	return task.Data, err
}

func main() {
	listen := flag.String("listen", "127.0.0.1:9464", "address of /metrics, /healthz and /readyz")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *listen)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listen string) error {
	pool, err := pgxpool.New(ctx, app.DatabaseURL())
	if err != nil {
		return err
	}
	defer pool.Close()
	conn, err := nats.Connect(app.NATSURL(), nats.MaxReconnects(-1))
	if err != nil {
		return fmt.Errorf("connect to NATS: %w", err)
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	if err := prepare(ctx, pool, js); err != nil {
		return err
	}

	tel, err := newTelemetry(ctx)
	if err != nil {
		return err
	}
	defer tel.flush()
	worker, err := consumer.New(consumer.Config{
		Pool: pool, JetStream: js, Stream: "TASKS", Name: "visits",
		TracerProvider: tel.traces, MeterProvider: tel.metrics,
	})
	if err != nil {
		return err
	}
	consumer.Handle(worker, "tasks.visits.record", record)

	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", listen)
	if err != nil {
		return err
	}
	// The endpoints outlive ctx, so that a drain can be watched.
	server := tel.server(worker.Health)
	defer server.Close()
	go server.Serve(listener) //nolint:errcheck // It returns when it is closed.
	fmt.Printf("serving http://%s/metrics\n", listener.Addr())
	return worker.Run(ctx)
}

// prepare makes the tables and the streams that are missing.
func prepare(ctx context.Context, pool *pgxpool.Pool, js jetstream.JetStream) error {
	if err := migrations.Up(ctx, pool, ""); err != nil {
		return err
	}
	// The lock lets copies start at the same moment.
	if _, err := pool.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtext('visits')); CREATE TABLE IF NOT EXISTS visits (page text NOT NULL)`); err != nil {
		return fmt.Errorf("create the table visits: %w", err)
	}
	for name, subjects := range map[string]string{"TASKS": "tasks.>", "EVENTS": "events.>"} {
		_, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subjects}})
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return fmt.Errorf("create the stream %s: %w", name, err)
		}
	}
	return nil
}
