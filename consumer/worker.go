// Package consumer runs tasks from a JetStream stream, each once.
//
// A task's key, its handler's writes, its result and its outgoing messages
// commit in one Postgres transaction, and only then is the message acked. A
// duplicate gets the first result. A task that cannot finish now is parked:
// copied to Postgres, acked, and run again when it is due.
//
// Make a [Worker] with [New], give it handlers with [Handle], [HandleBatch] and
// [HandleLong], and call [Worker.Run]. [Submit] sends it a task.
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
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/upkeep"
)

// Worker is one copy of a consumer. Any number may run, in any number of
// processes.
type Worker struct {
	cfg    Config
	engine *task.Engine
	relay  *relay.Relay
	watch  *recovery.Watch

	mu      sync.Mutex
	routes  []*route
	invalid []error // from registering handlers
	started bool

	unrouted       route // for tasks that are parked without a handler
	lanes          lanes
	queue          *queueing // nil unless the consumer has one
	held           held
	due            pace.Alarm
	outage         outage
	postgres, nats pace.Health
	ready          atomic.Bool

	// pulls and acks fail while NATS is in reach, but does not answer them.
	pulls, acks pace.Health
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
		Pool: cfg.Pool, Schema: cfg.Schema, Name: cfg.Name, Lease: cfg.Lease, IdleTimeout: cfg.IdleTimeout, Retention: cfg.Retention,
		NoHandlerGrace: cfg.NoHandlerGrace, MinBackoff: cfg.MinBackoff, MaxBackoff: cfg.MaxBackoff, MaxAttempts: cfg.MaxAttempts,
		Concurrency: cfg.Concurrency, Isolation: cfg.Isolation, OnBegin: cfg.OnBegin, OnDead: onDead, OnEnd: cfg.onEnd(),
		Undo:   func(ctx context.Context, _ *task.Run) error { return effect.Abandon(ctx, cfg.Effects...) },
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	e := w.engine
	e.Ledger.Strict, e.Ledger.AttemptsPerStep = cfg.Strict, cfg.AttemptsPerStep
	w.relay, err = relay.New(relay.Config{
		DB: e.DB, JetStream: cfg.JetStream, Lease: e.Lease, KeepSent: cfg.KeepSent, Logger: e.Logger, Telemetry: e.Telemetry,
	})
	if err != nil {
		return nil, err
	}
	e.Relay = w.relay // If it never runs, it reserves nothing.

	cfg.Durable, cfg.DrainTimeout = cmp.Or(cfg.Durable, cfg.Name), cmp.Or(cfg.DrainTimeout, 20*time.Second)
	if err := errors.Join(checkJetStreamName("Stream", cfg.Stream), checkJetStreamName("Durable", cfg.Durable)); err != nil {
		return nil, err
	}
	if err := cfg.checkQueue(); err != nil {
		return nil, err
	}
	if cfg.DrainTimeout < 0 {
		return nil, errors.New("semel: Config.DrainTimeout is negative")
	}
	for _, pattern := range cfg.Subjects {
		if err := subject.CheckPattern(pattern); err != nil {
			return nil, fmt.Errorf("semel: Config.Subjects: %w", err)
		}
	}
	w.cfg = cfg
	w.watch = w.newWatch()
	e.Ledger.Watch = w.watch
	w.unrouted.handler, w.unrouted.size = &task.Handler{Route: "(none)"}, 1
	w.postgres.Name, w.postgres.Logger = "Postgres", e.Logger
	w.nats.Name, w.nats.Logger = "the feed from NATS", e.Logger
	w.pulls.Name, w.pulls.Logger = "pulling from NATS", e.Logger
	w.acks.Name, w.acks.Logger = "acking to NATS", e.Logger
	return w, nil
}

// Run consumes, retries, relays and purges until ctx ends. It then stops taking
// tasks, lets the running ones finish, publishes their messages and returns nil.
// It may be called once.
//
// Run waits out outages of Postgres and NATS, at the start too, and spends no
// attempts on them. It returns an error for what waiting cannot mend: a bad
// handler, a schema that is not migrated, a missing stream, an unsafe durable,
// or a NATS connection that has closed for good.
func (w *Worker) Run(ctx context.Context) error {
	if err := w.seal(); err != nil {
		return err
	}
	var link sync.WaitGroup
	defer link.Wait()
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	link.Go(func() { w.watchLink(watching) })

	feed, err := w.start(ctx)
	if err != nil || feed == nil {
		return err
	}
	stopGauges, err := upkeep.Observe(w.engine.DB, w.engine.Telemetry)
	if err != nil {
		return fmt.Errorf("semel: set up metrics: %w", err)
	}
	defer stopGauges()
	defer w.engine.Listen(w.due.Ring)()

	// Intake stops first, then the handlers, and last what serves them.
	intake, stopIntake := context.WithCancel(ctx)
	handlers, stopHandlers := context.WithCancel(context.WithoutCancel(ctx))
	support, stopSupport := context.WithCancel(context.WithoutCancel(ctx))
	var intakeLoops, supportLoops sync.WaitGroup
	w.lanes.open(w.engine.Concurrency, append(w.routes, &w.unrouted), func(r *route, batch []*delivery) { w.processWatched(handlers, r, batch) })
	if !w.cfg.DisableRelay {
		supportLoops.Go(func() { _ = w.relay.Run(support) }) // It fails only if run twice.
	}
	supportLoops.Go(func() { w.held.heartbeat(support) })
	supportLoops.Go(func() { upkeep.AnnounceWorker(support, w.engine.DB, w.cfg.Name, w.engine.Logger) })
	supportLoops.Go(func() { w.watchForLoss(support) })
	intakeLoops.Go(func() { w.takeDue(intake) })
	intakeLoops.Go(func() { w.watchPostgres(intake) })
	intakeLoops.Go(func() { w.purge(intake) })
	intakeLoops.Go(func() { upkeep.WatchStalled(intake, w.engine.DB, w.engine.Lease, w.engine.Logger) })
	intakeLoops.Go(func() { w.report(intake) })
	w.queue.start(intake, support, &intakeLoops, &supportLoops)
	w.ready.Store(true)

	err = feed.run(intake)

	w.ready.Store(false)
	stopIntake()
	for _, d := range w.lanes.close() {
		w.giveBack(d)
	}
	intakeLoops.Wait()
	if !w.lanes.wait(w.cfg.DrainTimeout) {
		stopHandlers()
		if !w.lanes.wait(cancelGrace) {
			err = errors.Join(err, errors.New("semel: some handlers did not return after their context ended"))
		}
	}
	stopHandlers()
	stopSupport()
	supportLoops.Wait()
	if w.postgres.Err() == nil {
		_ = w.engine.Report(context.WithoutCancel(ctx)) // The counts are for the console only.
	}
	if conn := w.cfg.JetStream.Conn(); conn.IsConnected() {
		_ = conn.FlushTimeout(2 * time.Second) // An ack that is lost only brings a duplicate.
	}
	return err
}

// cancelGrace is how long Run waits for handlers that it has cancelled.
const cancelGrace = 10 * time.Second

// start waits for both servers. It returns no feed if ctx ends first.
func (w *Worker) start(ctx context.Context) (*feed, error) {
	f := &feed{w: w}
	for pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second); ; {
		err := w.register(ctx)
		if err == nil {
			w.queue, err = w.openQueue(ctx)
		}
		if pg.Misconfigured(err) {
			return nil, fmt.Errorf("semel: start consumer %s: %w", w.cfg.Name, err)
		}
		if ctx.Err() == nil && w.postgres.Set(err) == nil {
			if err = f.bind(ctx); errors.As(err, new(*refusal)) {
				return nil, fmt.Errorf("semel: start consumer %s: %w", w.cfg.Name, err)
			}
			if ctx.Err() == nil && w.nats.Set(err) == nil {
				return f, nil
			}
		}
		if !pause.Wait(ctx) {
			return nil, nil
		}
	}
}

// Health returns nil while the worker is running and can reach both servers,
// and otherwise what is wrong. It asks neither, so it is cheap to call.
func (w *Worker) Health() error {
	err := errors.Join(w.postgres.Err(), w.nats.Err(), w.engine.Stalled())
	switch {
	case err != nil:
		return err
	case !w.ready.Load():
		return errors.New("semel: the worker is not running")
	case w.pulls.Err() != nil || w.acks.Err() != nil:
		return errors.Join(w.pulls.Err(), w.acks.Err())
	case w.queue.health() != nil:
		return w.queue.health()
	case !w.cfg.DisableRelay:
		return w.relay.Health()
	}
	return nil
}
