package effect

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/task"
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
type Ledger struct{ engine *task.Engine }

// NewLedger returns a Ledger. It does not connect.
func NewLedger(cfg Config) (*Ledger, error) {
	e, err := task.New(task.Config{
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
// one for each attempt. A new call with the same input as an earlier one for its key is
// held for a person, unless that one was also made or replayed under this context.
func (l *Ledger) Context(ctx context.Context) context.Context {
	if err := journal.BeforeSending(ctx); err != nil { // ctx is that of a long handler whose run cannot go on.
		return journal.NewContext(ctx, l.engine.Ledger.ClosedRun(err))
	}
	return journal.NewContext(ctx, l.engine.Ledger.NewRun(journal.Caller{Upkeep: l.engine.UpkeepInBackground}))
}
