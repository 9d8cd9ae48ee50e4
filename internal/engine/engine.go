// Package engine is the one pipeline: claim, run, finish, commit. It knows
// Postgres and no broker; its callers turn outcomes into acks or responses.
// Start reading at pipeline.go.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/semaphore"

	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/text"
)

// The defaults and limits that all public packages share.
const (
	DefaultLease     = 30 * time.Second
	DefaultRetention = 7 * 24 * time.Hour
	MinLease         = 100 * time.Millisecond
	// MaxMessages is the most messages that one task sends.
	MaxMessages = 10_000
)

// Config is the union of what the public packages let users set; they document
// the fields.
type Config struct {
	Pool         *pgxpool.Pool
	Schema, Name string

	Lease, IdleTimeout, Retention, NoHandlerGrace time.Duration
	MinBackoff, MaxBackoff                        time.Duration
	MaxAttempts, Concurrency                      int
	Isolation                                     pgx.TxIsoLevel

	OnBegin func(ctx context.Context, tx pgx.Tx) error
	OnDead  func(ctx context.Context, tx pgx.Tx, t *Task) error

	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Relay is the outbox relay in the engine's process.
type Relay interface {
	// MaxPayload is the broker's limit on a message.
	MaxPayload() int
	// Reserve claims, before they are inserted, those rows that it can publish
	// at once. The function it returns must be called with whether they were
	// certainly committed.
	Reserve(rows []*store.Outgoing) (done func(committed bool))
}

// Engine runs the tasks of one consumer.
type Engine struct {
	Config
	Store     *store.Store
	Telemetry *telemetry.Telemetry
	Ledger    *ledger.Ledger
	// Relay, if set, is handed outgoing messages as they commit.
	Relay Relay

	shortEffects *ledger.Run
	// conns leaves one connection of the pool to renewals and the relay.
	conns    gate
	chainFor time.Duration
	suspects *semaphore.Weighted
	keeper   keeper
	chores   chores
}

// New fills in the defaults and checks the settings.
func New(cfg Config) (*Engine, error) {
	if cfg.Pool == nil {
		return nil, errors.New("semel: Config.Pool is required")
	}
	if err := text.CheckName("Config.Name", cfg.Name); err != nil {
		return nil, err
	}
	cfg.Lease = cmp.Or(cfg.Lease, DefaultLease)
	cfg.IdleTimeout = cmp.Or(cfg.IdleTimeout, cfg.Lease)
	cfg.Retention = cmp.Or(cfg.Retention, DefaultRetention)
	cfg.NoHandlerGrace = cmp.Or(cfg.NoHandlerGrace, time.Hour)
	cfg.MinBackoff = cmp.Or(cfg.MinBackoff, time.Second)
	cfg.MaxBackoff = cmp.Or(cfg.MaxBackoff, max(5*time.Minute, cfg.MinBackoff))
	cfg.MaxAttempts = cmp.Or(cfg.MaxAttempts, 10)
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 32)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default()).With("consumer", cfg.Name)
	if err := cfg.check(); err != nil {
		return nil, err
	}
	s, err := store.New(cfg.Pool, cfg.Schema)
	if err != nil {
		return nil, err
	}
	tel, err := telemetry.New(cfg.Name, cfg.TracerProvider, cfg.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("semel: set up metrics: %w", err)
	}
	e := &Engine{
		Config: cfg, Store: s, Telemetry: tel,
		conns:    gate{free: max(1, int(cfg.Pool.Stat().MaxConns())-1)},
		chainFor: cfg.chainFor(),
		suspects: semaphore.NewWeighted(wholeProcess),
	}
	e.Ledger = &ledger.Ledger{Host: e, Store: s, Telemetry: tel, Logger: cfg.Logger, Consumer: cfg.Name, LeaseLength: cfg.Lease}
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
	case c.Lease < MinLease:
		return fmt.Errorf("semel: Config.Lease is %s, and the least is %s", c.Lease, MinLease)
	case c.MaxBackoff < c.MinBackoff:
		return fmt.Errorf("semel: Config.MaxBackoff is %s, less than MinBackoff at %s", c.MaxBackoff, c.MinBackoff)
	}
	return nil
}

// Bounded limits one of Semel's own round trips, so that a server which has
// gone silent counts as an outage.
func (e *Engine) Bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, max(e.Lease, 10*time.Second))
}

// Detached is Bounded for a write that must not be cut short: cancelling it
// would destroy the connection and leave its outcome unknown.
func (e *Engine) Detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return e.Bounded(context.WithoutCancel(ctx))
}

// Borrow is Detached for a round trip on a handler's behalf. It queues with the
// handlers' transactions, so that a thousand effects cannot keep a renewal from
// its connection. If the wait is too long, the context has ended.
func (e *Engine) Borrow(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := e.Detached(ctx)
	if _, err := e.conns.enter(ctx, nil); err != nil {
		return ctx, cancel
	}
	return ctx, sync.OnceFunc(func() { cancel(); e.conns.leave() })
}
