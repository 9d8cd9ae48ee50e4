// Package gateway is `semel mcp`: it stands between any MCP client and a server
// that cannot be changed, and makes the server's tools safe to retry.
//
// Each call of a tool that writes is a record of the effect ledger, so operators
// see and resolve it like any other. decide.go has the rules, and serve.go a
// request's life. stdio.go and http.go pass all other messages through.
package gateway

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/upkeep"
	"github.com/semel/semel/migrations"
)

const (
	// DefaultLease is how long after its gateway has died a call counts as running.
	DefaultLease = 5 * time.Second
	// roundTrip bounds one exchange with Postgres.
	roundTrip = 5 * time.Second
	// crossing is how long after an answer its client's cancellation may still
	// have been sent before the answer arrived.
	crossing = 10 * time.Second
	// maxCalls bounds the writes that run or wait at once.
	maxCalls = 4096
)

// Config is what both transports need.
type Config struct {
	Pool   *pgxpool.Pool
	Schema string
	Rules  Rules
	Lease  time.Duration
	Logger *slog.Logger
	// MeterProvider may be nil.
	MeterProvider metric.MeterProvider
}

// gateway guards the tools of one upstream.
type gateway struct {
	Config
	name    string
	db      *pg.DB
	upkeep  func(context.Context)
	catalog catalog

	telemetry *telemetry.Telemetry

	migrated atomic.Bool

	mu sync.Mutex
	// calls is the requests being served that write, or are not yet known to read.
	calls map[*call]struct{}
	// flights has a channel for each call that this copy is making. It is closed
	// when the ledger has the outcome.
	flights map[pg.ID]chan struct{}
}

// newGateway does not need Postgres to be up: reads work without it.
func newGateway(ctx context.Context, cfg Config, name string) (*gateway, error) {
	effects, err := effect.NewLedger(effect.Config{
		Pool: cfg.Pool, Schema: cfg.Schema, Name: name, Retention: retention, Logger: cfg.Logger, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	run := journal.FromContext(effects.Context(ctx))
	g := &gateway{
		Config: cfg, name: name, db: run.DB, upkeep: run.Caller.Upkeep, telemetry: run.Telemetry,
		calls: map[*call]struct{}{}, flights: map[pg.ID]chan struct{}{},
	}
	if _, err := upkeep.Observe(g.db, g.telemetry); err != nil { // The gauges last as long as the process.
		return nil, err
	}
	switch err := g.migrate(ctx); {
	case pg.Misconfigured(err):
		return nil, err
	case err != nil:
		g.Logger.Warn("semel: tools that write are refused until Postgres answers; set DATABASE_URL, or start `semel dev`", "error", err)
	}
	return g, nil
}

func (g *gateway) migrate(ctx context.Context) error {
	if g.migrated.Load() {
		return nil
	}
	pinging, cancel := bounded(ctx)
	defer cancel()
	if err := g.Pool.Ping(pinging); err != nil {
		return err
	}
	migrating, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	if err := migrations.Up(migrating, g.Pool, g.Schema); err != nil {
		return err
	}
	g.migrated.Store(true)
	return nil
}

// bounded is for a round trip to Postgres, which a client's leaving must not cut short.
func bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), roundTrip)
}

// track lets a cancellation find a call, until it is released.
func (g *gateway) track(c *call) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.calls[c] = struct{}{}
}

func (g *gateway) overloaded() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.calls) > maxCalls
}

func (g *gateway) release(c *call) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.calls, c)
	close(c.ended)
}

// serving returns the calls that match.
func (g *gateway) serving(match func(*call) bool) (found []*call) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for c := range g.calls {
		if match(c) {
			found = append(found, c)
		}
	}
	return found
}

// absorbCancellation notes that a client has stopped waiting, and reports
// whether to keep that from the upstream. A write that is cut short has an
// unknown outcome, so it goes on. It may be running in another copy.
func (g *gateway) absorbCancellation(ctx context.Context, from origin, notification object) bool {
	handle := g.handle(from, notification.child("params")["requestId"])
	here := g.serving(func(c *call) bool { return c.request.Handle == handle })
	for _, c := range here {
		c.cancelled.Store(true)
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	found, err := cancelToolRequest(ctx, g.db, handle, crossing)
	return len(here) > 0 || found || err != nil
}
