// Package worker holds the contenders' side of the benchmark: one file for each
// way of doing the job.
package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/bench/internal/job"
)

// Kind names an implementation of the job.
type Kind string

// The implementations.
const (
	Baseline      Kind = "baseline"
	Tuned         Kind = "tuned"
	Unprotected   Kind = "unprotected"
	NATS          Kind = "nats"
	Watermill     Kind = "watermill"
	DBOS          Kind = "dbos"
	DBOSLong      Kind = "dbos-long"
	River         Kind = "river"
	SemelEach     Kind = "semel-each"
	SemelPipeline Kind = "semel-pipeline"
	SemelGroup    Kind = "semel-group"
	SemelBatch    Kind = "semel-batch"
	SemelLong     Kind = "semel-long"
)

// Spec says which worker to run, and how.
type Spec struct {
	Kind Kind
	// Concurrency is the number of tasks in hand at once. Zero leaves Semel at
	// its default; the others need a value.
	Concurrency int
	// Hot makes every task update its product's row in stock as well.
	Hot bool
	// Group is the size of Semel's groups, if not that of examples/orders.
	Group int
	// Accounts, if set, has Semel keep order, and is how many ordering keys its orders have.
	Accounts int
	// Stumbles makes every task fail once, and delays and orders its event.
	Stumbles bool
	// Stress adds the handlers of the loads that only Semel is put under.
	Stress bool
	// Pool, if set, is the pool's size.
	Pool int32
	// Turns, if set, makes a long task an agent's loop of that many turns.
	Turns int
	// PerSecond, if set, limits a long task's call. CallTime makes it that slow, and
	// gives it twice that as its timeout.
	PerSecond float64
	CallTime  time.Duration
}

// maxConns bounds the pool in the widest sweeps, where more sessions only slow Postgres.
const maxConns = 80

// process is what every implementation starts from.
type process struct {
	Spec
	pool *pgxpool.Pool
	js   jetstream.JetStream
	log  *slog.Logger
}

// Run does the job until ctx ends. A worker stops at its first unexpected
// error, since a run that had one would not be a measurement.
func Run(ctx context.Context, spec Spec, databaseURL, natsURL string) error {
	config, err := pgxpool.ParseConfig(databaseURL)
	if err != nil {
		return err
	}
	config.MaxConns = 16 // as in examples/orders
	if spec.Concurrency > 0 {
		// The spare connections are for relays and housekeeping.
		config.MaxConns = int32(min(spec.Concurrency+4, maxConns))
	}
	config.MaxConns = cmp.Or(spec.Pool, config.MaxConns)
	if spec.Kind == River {
		// A run ends before autovacuum first analyses river_job, and plans made for
		// the empty table scan it. JIT would react to the penalty for a scan.
		config.ConnConfig.RuntimeParams["enable_seqscan"] = "off"
		config.ConnConfig.RuntimeParams["jit"] = "off"
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	defer pool.Close()
	if spec.Concurrency > 0 {
		if err := fill(ctx, pool); err != nil {
			return err
		}
	}
	conn, err := nats.Connect(natsURL)
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	p := &process{Spec: spec, pool: pool, js: js, log: log}

	run, ok := map[Kind]func(context.Context) error{
		Baseline: p.baseline, Tuned: p.tuned, Unprotected: p.unprotected, NATS: p.natsAlone,
		Watermill: p.watermill, DBOS: p.dbos, DBOSLong: p.dbosLong, River: p.river,
		SemelEach: p.semel, SemelPipeline: p.semel, SemelGroup: p.semel, SemelBatch: p.semel, SemelLong: p.semel,
	}[spec.Kind]
	if !ok {
		return fmt.Errorf("no worker of kind %q", spec.Kind)
	}
	if err := run(ctx); err != nil && !errors.Is(err, ctx.Err()) {
		return err
	}
	return nil
}

// fill opens all of a pool's connections, so that none is opened on the clock.
func fill(ctx context.Context, pool *pgxpool.Pool) error {
	for range pool.Config().MaxConns {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return err
		}
		defer conn.Release()
	}
	return nil
}

// place makes the business write.
func (p *process) place(ctx context.Context, tx pgx.Tx, order job.Order) error {
	if err := order.Check(); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, job.InsertOrder, order.ID, order.SKU, order.Quantity, order.Cents); err != nil {
		return err
	}
	if !p.Hot {
		return nil
	}
	_, err := tx.Exec(ctx, job.UpdateStock, order.SKU, order.Quantity)
	return err
}

// announce publishes an order's event and waits for the stream to store it.
func (p *process) announce(ctx context.Context, orderID string, opts ...jetstream.PublishOpt) error {
	event, err := json.Marshal(job.Placed{ID: orderID})
	if err != nil {
		return err
	}
	_, err = p.js.Publish(ctx, job.EventSubject, event, opts...)
	return err
}
