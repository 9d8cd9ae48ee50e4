// Package consumer runs tasks from a JetStream stream, each once.
//
// A task's key, its handler's writes, its result and its outgoing messages
// commit in one Postgres transaction, and only then is the message acked. A
// duplicate gets the first result. A task that cannot finish now is parked:
// copied to Postgres, acked, and run again when it is due.
//
// Make a [Worker] with [New] or [Connect], give it handlers with [Handle], [HandlePipelined], [HandleBatch]
// and [HandleLong], and call [Worker.Run]. [Submit] sends it a task.
package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/history"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/upkeep"
)

// Worker is one copy of a consumer. Any number may run, in any number of
// processes.
type Worker struct {
	cfg Config
	// ownsServers is set if Connect made the connections.
	ownsServers bool

	// A task passes through these in their order, and settle.go then acks it.
	feed      *broker.Feed
	scheduler *queue.Scheduler // nil until Run has reached Postgres
	engine    *task.Engine
	relay     *relay.Relay

	taken    *history.Taken
	watch    *recovery.Watch
	postgres pace.Health
	outage   outage
	ready    atomic.Bool

	mu           sync.Mutex
	routes       []*queue.Route
	contentRules []task.ContentRule
	invalid      []error // from registering handlers
	started      bool
}

// New checks the settings and returns a Worker. It does not connect.
func New(cfg Config) (*Worker, error) {
	w := new(Worker)
	var onDead func(context.Context, pgx.Tx, *task.Arrival, task.Decision) error
	if cfg.OnDead != nil {
		onDead = func(ctx context.Context, tx pgx.Tx, a *task.Arrival, d task.Decision) error {
			return cfg.OnDead(ctx, tx, DeadTask{Identity: a.Identity, Message: Message(a.Message), Reason: string(d.Reason), Err: d.Err})
		}
	}
	var err error
	w.engine, err = task.New(task.Config{
		Pool: cfg.Pool, Schema: cfg.Schema, Name: cfg.Name, Listed: true, Lease: cfg.Lease, IdleTimeout: cfg.IdleTimeout, Retention: cfg.Retention,
		NoHandlerGrace: cfg.NoHandlerGrace, MinBackoff: cfg.MinBackoff, MaxBackoff: cfg.MaxBackoff, MaxAttempts: cfg.MaxAttempts,
		Concurrency: cfg.Concurrency, Isolation: cfg.Isolation, OnBegin: cfg.OnBegin, OnDead: onDead, OnEnd: cfg.onEnd(),
		Undo:   func(ctx context.Context, _ *task.Run) error { return effect.Abandon(ctx, cfg.Effects...) },
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	e := w.engine
	e.Ledger.AttemptsPerStep, e.Ledger.Effects = cfg.AttemptsPerStep, cfg.Effects
	w.relay, err = relay.New(relay.Config{
		DB: e.DB, JetStream: cfg.JetStream, Lease: e.Lease, KeepSent: cfg.KeepSent, InWorker: true, Logger: e.Logger, Telemetry: e.Telemetry,
	})
	if err != nil {
		return nil, err
	}
	e.Relay = w.relay // If it never runs, it reserves nothing.

	cfg.Durable, cfg.DrainTimeout = cmp.Or(cfg.Durable, cfg.Name), cmp.Or(cfg.DrainTimeout, 20*time.Second)
	ackWait := e.Lease
	if cfg.OrderingKey != nil { // A message that a dead copy has pulled holds up every ordering key.
		ackWait = min(ackWait, queue.BriefLease)
	}
	w.feed, err = broker.NewFeed(broker.FeedConfig{
		JetStream: cfg.JetStream, Stream: cfg.Stream, Durable: cfg.Durable, Owner: cfg.Name, FormerOwner: cfg.FormerName,
		Subjects: cfg.Subjects, Handled: w.patterns, Lease: ackWait, KeepLease: cfg.OrderingKey != nil,
		MaxBytes: func() int { return queue.MaxBytes + w.relay.MaxPayload() }, Logger: e.Logger,
	})
	if err = cmp.Or(err, cfg.check()); err != nil {
		return nil, err
	}
	w.cfg = cfg
	w.watch = w.newWatch()
	e.Ledger.Watch = w.watch
	w.postgres.Name, w.postgres.Logger = "Postgres", e.Logger
	return w, nil
}

// Run consumes, retries, relays and purges until ctx ends. It then stops taking
// tasks, lets the running ones finish, publishes their messages and returns nil.
// It may be called once.
//
// Run waits out outages of Postgres and NATS, at the start too, and spends no
// attempts on them. It returns an error for what waiting cannot mend: a bad
// handler, a schema that is not migrated, a missing stream, an unsafe durable,
// a new name that would run old tasks again, or a NATS connection that has closed for good.
func (w *Worker) Run(ctx context.Context) error {
	unfit := w.seal()
	if !errors.Is(unfit, errRunTwice) {
		defer w.Close()
	}
	if unfit != nil {
		return unfit
	}
	link := pace.NewGroup(ctx)
	defer link.Stop()
	link.Go(w.feed.WatchLink)
	if connected, err := w.connect(ctx); !connected {
		return err
	}
	stopGauges, err := upkeep.Observe(w.engine.DB, w.engine.Telemetry)
	if err != nil {
		return fmt.Errorf("semel: set up metrics: %w", err)
	}
	defer stopGauges()

	// The intake stops first, then the handlers, and last what supports them.
	intake, support := pace.NewGroup(ctx), pace.NewGroup(context.WithoutCancel(ctx))
	w.scheduler.Start(ctx, intake, support)
	intake.Go(w.watchPostgres)
	intake.Go(w.watchStalled)
	intake.Go(w.purge)
	intake.Go(w.keepReporting)
	intake.Go(w.sendTicks)
	support.Go(w.runRelay)
	support.Go(w.feed.Heartbeat)
	support.Go(w.announce)
	support.Go(w.watchForLoss)

	w.ready.Store(true)
	err = w.feed.Run(ctx, w.scheduler)
	w.ready.Store(false)

	w.scheduler.Close()
	intake.Stop()
	err = errors.Join(err, w.scheduler.Drain(w.cfg.DrainTimeout))
	support.Stop()
	w.report(ctx)
	if conn := w.cfg.JetStream.Conn(); conn.IsConnected() {
		_ = conn.FlushTimeout(2 * time.Second) // An ack that is lost only brings a duplicate.
	}
	return err
}

func (w *Worker) schedulerConfig() queue.Config {
	cfg := queue.Config{
		Engine: w.engine, Feed: w.feed, Routes: w.routes, RouteOf: w.routeOf, Process: w.process, Copied: w.watch.Worked,
		Postgres: &w.postgres, PostgresFailed: w.postgresFailed, Fair: w.cfg.Fair, PassDead: w.cfg.PassDead, ReadAhead: w.cfg.ReadAhead,
	}
	if w.cfg.OrderingKey != nil {
		cfg.OrderingKey = func(m schema.Message) (string, error) { return w.cfg.OrderingKey(Message(m)) }
	}
	if w.cfg.Priority != nil {
		cfg.Priority = func(m schema.Message) int { return w.cfg.Priority(Message(m)) }
	}
	return cfg
}

// Health returns nil while the worker is running and can reach both servers,
// and otherwise what is wrong. It asks neither, so it is cheap to call.
func (w *Worker) Health() error {
	err := errors.Join(w.postgres.Err(), w.feed.Unreachable(), w.engine.Stalled())
	switch {
	case err != nil:
		return err
	case !w.ready.Load():
		return errors.New("semel: the worker is not running")
	case w.feed.Unanswered() != nil:
		return w.feed.Unanswered()
	case w.scheduler.Health() != nil:
		return w.scheduler.Health()
	case !w.cfg.DisableRelay:
		return w.relay.Health()
	}
	return nil
}
