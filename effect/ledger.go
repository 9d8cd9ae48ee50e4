package effect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/engine"
	"github.com/semel/semel/internal/ledger"
)

// Config configures a [Ledger].
type Config struct {
	// Pool is required.
	Pool *pgxpool.Pool
	// Name is the consumer that owns the program's memos and calls. It is required.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string
	// Retention is how long a settled record is kept after its last change. The
	// default is 7 days. After that, the same key and label call again.
	Retention time.Duration
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Ledger lets a program with no worker use effects and memos. Handlers do not
// need one. It is safe for concurrent use.
type Ledger struct{ engine *engine.Engine }

// NewLedger returns a Ledger. It does not connect.
func NewLedger(cfg Config) (*Ledger, error) {
	e, err := engine.New(engine.Config{
		Pool: cfg.Pool, Name: cfg.Name, Schema: cfg.Schema, Retention: cfg.Retention,
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	return &Ledger{engine: e}, nil
}

// Context returns a context under which effects and memos work, once it also has
// a key from [semel.WithKey]. It stands for one run of the operation: make a new
// one for each attempt.
func (l *Ledger) Context(ctx context.Context) context.Context {
	return ledger.NewContext(ctx, l.engine.Ledger.NewRun(ledger.Caller{Upkeep: l.engine.UpkeepInBackground}))
}

func runFrom(ctx context.Context) (*ledger.Run, semel.Identity, error) {
	run, id := ledger.FromContext(ctx), semel.FromContext(ctx)
	if run == nil {
		return nil, id, semel.Permanent(errors.New("semel: effects and memos need a long handler's context, or one from Ledger.Context"))
	}
	if err := run.Usable(); err != nil {
		return nil, id, err
	}
	if err := id.Validate(); err != nil {
		return nil, id, semel.Permanent(fmt.Errorf("semel: the context needs a key from semel.WithKey: %w", err))
	}
	if run.Caller.Upkeep != nil {
		run.Caller.Upkeep(ctx)
	}
	return run, id, nil
}
