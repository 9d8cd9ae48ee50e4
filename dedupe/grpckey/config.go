package grpckey

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

// Config configures a [Server]. Pool, Name, and Scope or Trust are required.
type Config struct {
	// Pool is the database that migrations.Up has prepared.
	Pool *pgxpool.Pool
	// Name is the service's name in the inbox. All copies of a service share
	// it, and a new name forgets every key.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string

	// Scope returns the tenant or user that a call is from, as your
	// authentication has found it. It must be the same on a retry. Callers who
	// share a scope can read each other's responses by making the same call. An
	// error is answered with PermissionDenied.
	Scope func(context.Context) (string, error)
	// Trust reports whether a call is from one of your own services. Only then
	// are semel-scope, semel-root and semel-parent believed, in place of Scope.
	// By default no caller is trusted.
	Trust func(context.Context) bool

	// Skip reports whether a method ("/shop.Orders/Get") changes nothing, and so
	// needs no key. The health service, and methods whose idempotency_level is
	// NO_SIDE_EFFECTS, are always skipped.
	Skip func(fullMethod string) bool
	// Optional passes a call with no key to the handler, unprotected and with
	// no [Tx]. By default it is answered with InvalidArgument.
	Optional bool
	// MakeKey gives such a call a random key, and returns it in the
	// idempotency-key header.
	MakeKey bool
	// Fields names the fields of a request that make two calls the same, as
	// dotted paths of their names in the .proto file. By default all count.
	Fields []string

	// Wait is how long a repeat waits for a first call that is still running.
	// After that, by default at once, it is answered with Aborted.
	Wait time.Duration
	// Timeout ends the handler's context, which the client's deadline and its
	// cancelling do not. The default is 5 minutes.
	Timeout time.Duration
	// Lease is how long a key stays busy after its server has died, and how
	// long its transaction may sit idle. The default is 30 seconds.
	Lease time.Duration
	// Retention is how long a response is replayed after it was last asked for.
	// The default is 7 days, and the least is 24 hours.
	Retention time.Duration
	// MaxResponseBytes bounds a response and its metadata. A larger one is
	// rolled back, and Internal is stored in its place. The default is 1 MiB, and
	// the most is 4 MiB. grpc.MaxRecvMsgSize bounds the request.
	MaxResponseBytes int
	// MaxBytesInFlight bounds the memory that all calls together hold in the
	// interceptor. Beyond it they are answered with Unavailable, the largest first.
	// The default is 256 MiB, and the least is 64 MiB.
	MaxBytesInFlight int

	// Isolation is the level of the transaction from [Tx]. The default is the
	// database's.
	Isolation pgx.TxIsoLevel
	// OnBegin runs first in that transaction, for example to set the tenant
	// for row-level security.
	OnBegin func(ctx context.Context, tx pgx.Tx) error

	// Logger is told what the caller is not. The default is [slog.Default].
	Logger *slog.Logger
	// TracerProvider defaults to the global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to the global one.
	MeterProvider metric.MeterProvider
}
