// Package gateway is `semel mcp`: it stands between any MCP client and a server
// that cannot be changed, and makes the server's tools safe to retry.
//
// Each call of a tool that writes is sent and recorded by the journal, so operators
// see and resolve it like any other. decide.go has the rules, and serve.go a
// request's life. stdio.go and http.go pass all other messages through.
package gateway

import (
	"cmp"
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
	"github.com/semel/semel/internal/request"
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
)

// Config is what both transports need.
type Config struct {
	Pool   *pgxpool.Pool
	Schema string
	// Name is the consumer that the records belong to. The default is made from the upstream.
	Name  string
	Rules Rules
	Lease time.Duration
	// Patience is how long an HTTP client may leave an answer unread. The default is 30 seconds.
	Patience time.Duration
	Logger   *slog.Logger
	// MeterProvider may be nil.
	MeterProvider metric.MeterProvider
}

// gateway guards the tools of one upstream.
type gateway struct {
	Config
	// unnamed is set if Name is the default.
	unnamed bool
	journal *journal.Ledger
	upkeep  func(context.Context)
	catalog catalog

	migrated atomic.Bool
	outage   atomic.Pointer[outage]

	requests, working, answers *request.Budget
	overflow                   chan struct{}

	mu sync.Mutex
	// calls is the requests being served that write, or are not yet known to read.
	calls map[*call]struct{}
	// flights is the calls that this copy is making, by their references.
	flights map[pg.ID]*flight
}

// outage is the last failure of Postgres.
type outage struct {
	at  time.Time
	err error
}

// newGateway does not need Postgres to be up: reads work without it.
func newGateway(ctx context.Context, cfg Config, defaultName string) (*gateway, error) {
	g := &gateway{
		Config: cfg, unnamed: cfg.Name == "", calls: map[*call]struct{}{}, flights: map[pg.ID]*flight{},
		requests: request.NewBudget(maxRequests), working: request.NewBudget(maxWork), answers: request.NewBudget(maxAnswers),
		overflow: make(chan struct{}, 1),
	}
	g.Name = cmp.Or(cfg.Name, defaultName)
	effects, err := effect.NewLedger(effect.Config{
		Pool: cfg.Pool, Schema: cfg.Schema, Name: g.Name, Retention: retention, Logger: cfg.Logger, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	run := journal.FromContext(effects.Context(ctx))
	g.journal, g.upkeep = run.Ledger, run.Caller.Upkeep
	if _, err := upkeep.Observe(run.DB, run.Telemetry); err != nil { // The gauges last as long as the process.
		return nil, err
	}
	switch err := g.migrate(ctx); {
	case pg.Misconfigured(err):
		return nil, err
	case err != nil:
		g.Logger.Warn("semel: tools that write are refused until Postgres answers; set SEMEL_DATABASE_URL, or start `semel dev`", "error", err)
	}
	return g, nil
}

// reach fails if Postgres cannot take a call. One that has waited for its turn
// through a failure shares it, or the messages behind it would wait for each in turn.
func (g *gateway) reach(ctx context.Context, c *call) error {
	if last := g.outage.Load(); c.turn != nil && last != nil && last.at.After(c.arrived) {
		return last.err
	}
	err := g.migrate(ctx)
	if err != nil {
		g.outage.Store(&outage{time.Now(), err})
	}
	return err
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

func (g *gateway) release(c *call) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.calls, c)
	c.replied.Store(true)
	close(c.ended)
	c.cancel()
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

// abandon marks the calls that a cancellation names, and returns them. A write
// that is cut short has an unknown outcome, so it goes on.
func (g *gateway) abandon(handle pg.ID) []*call {
	calls := g.serving(func(c *call) bool { return c.handle == handle })
	for _, c := range calls {
		c.abandon()
	}
	return calls
}

func isRunning(c *call) bool { return !c.replied.Load() }

// noteCancellation records that a client has stopped waiting, and reports whether
// that may be for a write, which may be running in another copy.
func (g *gateway) noteCancellation(ctx context.Context, handle pg.ID) bool {
	ctx, cancel := bounded(ctx)
	defer cancel()
	found, err := cancelRequest(ctx, g.journal.DB, handle)
	return found || err != nil
}
