// Package task takes a task from its arrival to its result. It knows Postgres
// and no broker; its callers turn results into acks or responses.
// Start reading at drive.go, and go on to claim.go and decision.go.
package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/semaphore"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
	"github.com/semel/semel/internal/telemetry"
)

// Config is the union of what the public packages let users set; they document
// the fields.
type Config struct {
	Pool         *pgxpool.Pool
	Schema, Name string
	// Listed is set for a worker. It checks the schema's version when it starts, and no
	// migration runs while it is listed, so its transactions are spared that check.
	Listed bool

	Lease, IdleTimeout, Retention, NoHandlerGrace time.Duration
	MinBackoff, MaxBackoff                        time.Duration
	MaxAttempts, Concurrency                      int
	Isolation                                     pgx.TxIsoLevel

	OnBegin func(ctx context.Context, tx pgx.Tx) error
	OnDead  func(ctx context.Context, tx pgx.Tx, a *Arrival, d Decision) error
	OnEnd   func(ctx context.Context, tx pgx.Tx, a *Arrival, end End) error
	// Undo takes the place of a task's handler once the task is abandoned.
	Undo func(ctx context.Context, run *Run) error

	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Relay is the outbox relay in the engine's process.
type Relay interface {
	// MaxPayload is the broker's limit on a message.
	MaxPayload() int
	// Reserve gives places in the worker's log to those of a commit's messages that it can
	// publish at once. The function that it returns must be called with the commit's error.
	Reserve(rows []*message.Outgoing) (done func(commit error))
}

// Engine runs the tasks of one consumer.
type Engine struct {
	Config
	DB        *pg.DB
	Telemetry *telemetry.Telemetry
	Ledger    *journal.Ledger
	// Relay, if set, is handed outgoing messages as they commit.
	Relay Relay

	// shortEffects refuses the effects and memos of short handlers.
	shortEffects *journal.Run
	// spare is where idle goroutines wait for the user's code.
	spare    chan func()
	chainFor time.Duration
	suspects *semaphore.Weighted
	leases   leases
	chores   chores
	progress *progress.Store

	leasing, finishing pg.Gatherer[*task]
}

// New fills in the defaults and checks the settings.
func New(cfg Config) (*Engine, error) {
	if cfg.Pool == nil {
		return nil, errors.New("semel: Config.Pool is required")
	}
	if err := text.CheckName("Config.Name", cfg.Name); err != nil {
		return nil, err
	}
	cfg.Lease = cmp.Or(cfg.Lease, schema.DefaultLease)
	cfg.IdleTimeout = cmp.Or(cfg.IdleTimeout, cfg.Lease)
	cfg.Retention = cmp.Or(cfg.Retention, schema.DefaultRetention)
	cfg.NoHandlerGrace = cmp.Or(cfg.NoHandlerGrace, time.Hour)
	cfg.MinBackoff = cmp.Or(cfg.MinBackoff, time.Second)
	cfg.MaxBackoff = cmp.Or(cfg.MaxBackoff, max(5*time.Minute, cfg.MinBackoff))
	cfg.MaxAttempts = cmp.Or(cfg.MaxAttempts, 10)
	for _, d := range []*time.Duration{&cfg.Lease, &cfg.NoHandlerGrace, &cfg.Retention} {
		*d = min(*d, pace.Longest)
	}
	cfg.Concurrency = min(cmp.Or(cfg.Concurrency, 32), 1<<30) // So that sums of it cannot overflow.
	cfg.Logger = redact.Logger(cfg.Logger).With("consumer", cfg.Name)
	if err := cfg.check(); err != nil {
		return nil, err
	}
	open := schema.Open
	if cfg.Listed {
		open = pg.New
	}
	db, err := open(cfg.Pool, cfg.Schema)
	if err != nil {
		return nil, err
	}
	db.Logger = cfg.Logger
	tel, err := telemetry.New(cfg.Name, cfg.TracerProvider, cfg.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("semel: set up metrics: %w", err)
	}
	e := &Engine{
		Config: cfg, DB: db, Telemetry: tel,
		chainFor: cfg.chainFor(),
		spare:    make(chan func()),
		suspects: semaphore.NewWeighted(allSuspects),
	}
	e.Ledger = &journal.Ledger{Host: e, DB: db, Telemetry: tel, Logger: cfg.Logger, Consumer: cfg.Name, LeaseLength: cfg.Lease, Lanes: cfg.Concurrency}
	e.Ledger.Pauses = pause.NewView(db, cfg.Name)
	e.progress = &progress.Store{DB: db, Telemetry: tel, Logger: cfg.Logger, Borrow: e.Borrow, LeaseLength: cfg.Lease}
	e.shortEffects = e.Ledger.ClosedRun(errTxOpen)
	return e, nil
}

func (c *Config) check() error {
	for name, negative := range map[string]bool{
		"IdleTimeout": c.IdleTimeout < 0, "Retention": c.Retention < 0, "NoHandlerGrace": c.NoHandlerGrace < 0,
		"MinBackoff": c.MinBackoff < 0, "MaxAttempts": c.MaxAttempts < 0, "Concurrency": c.Concurrency < 0,
	} {
		if negative {
			return fmt.Errorf("semel: Config.%s is negative", name)
		}
	}
	switch c.Isolation {
	case "", pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable:
	default:
		return fmt.Errorf("semel: Config.Isolation is %q; use read committed, repeatable read or serializable", c.Isolation)
	}
	switch {
	case c.Lease < schema.MinLease:
		return fmt.Errorf("semel: Config.Lease is %s, and the least is %s", c.Lease, schema.MinLease)
	case c.MaxBackoff < c.MinBackoff:
		return fmt.Errorf("semel: Config.MaxBackoff is %s, less than MinBackoff at %s", c.MaxBackoff, c.MinBackoff)
	}
	return nil
}
