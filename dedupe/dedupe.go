// Package dedupe is Semel's inbox without a broker: it lets a Postgres
// transaction commit once for each key.
//
// [Do] runs a function once and replays its result. [Inbox.Claim] does only the
// bookkeeping, inside a transaction of yours, so that an existing worker can
// adopt the inbox before it moves to package consumer. Both take the key and
// the scope from the context; see [semel.WithKey].
package dedupe

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/task"
)

// Config configures an [Inbox].
type Config struct {
	// Pool is required.
	Pool *pgxpool.Pool
	// Name is the consumer whose keys these are. It is required. A worker with
	// the same name shares them; changing it forgets them all.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string
	// Retention is how long a key is kept after it was last seen. The default
	// is 7 days. Purging happens in the background while the inbox is in use.
	// Of the inboxes with one name, the shortest setting wins. Once a worker has
	// that name, its setting applies while it is in use, and then the longer of the two.
	Retention time.Duration
	// Isolation is the level of Do's transactions. The default is the database's.
	Isolation pgx.TxIsoLevel
	// IdleTimeout is how long Do's function may leave its transaction idle
	// before Postgres ends it. The default is 30 seconds.
	IdleTimeout time.Duration
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Inbox remembers one consumer's keys. It is safe for concurrent use.
type Inbox struct{ engine *task.Engine }

// New returns an Inbox. It does not connect.
func New(cfg Config) (*Inbox, error) {
	e, err := task.New(task.Config{
		Pool: cfg.Pool, Name: cfg.Name, Schema: cfg.Schema, Retention: cfg.Retention, Isolation: cfg.Isolation,
		IdleTimeout: cfg.IdleTimeout, Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return nil, err
	}
	return &Inbox{engine: e}, nil
}

// Claim records the key of ctx in tx, and reports whether it is fresh. If it
// is, do the work in tx. Either way, commit tx before you ack.
//
// Claim waits for a transaction that has claimed the same key and not yet
// ended. Its error wraps [semel.ErrConflict] if the key is known with another
// fingerprint, and [semel.ErrRunning] or [semel.ErrParked] if a worker has the
// task and has not finished it. After those errors tx is still usable.
//
// Above READ COMMITTED, the loser of a race gets Postgres's serialisation
// failure. Run the transaction again, as after any other.
func (in *Inbox) Claim(ctx context.Context, tx pgx.Tx, fingerprint Fingerprint) (fresh bool, err error) {
	arrival, err := newArrival(ctx, fingerprint)
	if err != nil {
		return false, err
	}
	claimed := in.engine.ClaimIn(ctx, tx, arrival)
	if claimed.Outcome == task.Duplicate {
		return false, nil
	}
	return claimed.Outcome == task.Done, claimed.ErrorFor(arrival.Identity.Key)
}

// Do calls fn unless the key of ctx is done, and commits fn's writes together
// with the key and the result. It returns the stored result, so a duplicate gets
// the same one as the first call; it waits for a call that is still running.
//
// If fn returns an error, nothing is stored and the key stays free. A panic in
// fn is logged, and returned as such an error.
//
// After a deadlock, a serialisation failure or a lost connection, Do may call fn
// again in a new transaction. The result is stored as JSON, unless it is a
// []byte, and may be 8 MiB. One that JSON would not give back whole is refused, and
// nothing commits. The errors about the key are those of [Inbox.Claim], and
// [semel.ErrGivenUp].
func Do[T any](ctx context.Context, in *Inbox, fingerprint Fingerprint, fn func(ctx context.Context, tx pgx.Tx) (T, error)) (T, error) {
	var result T
	arrival, err := newArrival(ctx, fingerprint)
	if err != nil {
		return result, err
	}
	served := in.engine.Serve(ctx, &task.Handler{Route: "dedupe.Do", Short: func(ctx context.Context, tx pgx.Tx, run *task.Run) error {
		value, err := fn(ctx, tx)
		if err != nil {
			return err
		}
		encoded, err := encodeResult(value)
		if err != nil {
			return semel.Permanent(fmt.Errorf("semel: encode the result: %w", err))
		}
		return run.SetResult(encoded)
	}}, arrival, -1)
	if err := served.ErrorFor(arrival.Identity.Key); err != nil || len(served.Value) == 0 {
		return result, err
	}
	result, err = loadResult[T](served.Value)
	if err != nil {
		return result, fmt.Errorf("semel: key %q is done, but its result does not decode: %w", arrival.Identity.Key, err)
	}
	return result, nil
}

func encodeResult[T any](value T) ([]byte, error) {
	if raw, ok := any(&value).(*[]byte); ok {
		return *raw, nil
	}
	return canon.Store(value)
}

func loadResult[T any](stored []byte) (result T, err error) {
	if raw, ok := any(&result).(*[]byte); ok {
		*raw = stored
		return result, nil
	}
	return canon.Load[T](stored)
}

func newArrival(ctx context.Context, fingerprint Fingerprint) (task.Arrival, error) {
	id := semel.FromContext(ctx)
	if err := id.Validate(); err != nil {
		return task.Arrival{}, semel.Permanent(fmt.Errorf("semel: the context needs a key from semel.WithKey: %w", err))
	}
	task := task.Arrival{Identity: id}
	if fingerprint.sum != "" {
		task.Fingerprint = []byte(fingerprint.sum)
	}
	return task, nil
}
