package httpkey

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

// Config configures a [Middleware]. Pool, Name, and Scope or Trust are required.
type Config struct {
	// Pool is the database that migrations.Up has prepared.
	Pool *pgxpool.Pool
	// Name is the service's name in the inbox. All copies of a service share
	// it, and a new name forgets every key.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string

	// Scope returns the tenant or user that a request is from, as your
	// authentication has found it. It must be the same on a retry, so it is not
	// a token that expires. Callers who share a scope can read each other's
	// responses by sending the same request. An error is answered with 403.
	Scope func(*http.Request) (string, error)
	// Trust reports whether a request is from one of your own services. Only
	// then are Semel-Scope, Semel-Root and Semel-Parent believed, in place of
	// Scope. By default no caller is trusted.
	Trust func(*http.Request) bool

	// Key, if set, gives each request its key in place of the Idempotency-Key
	// header: see [KeyFromHeader], [KeyFromBody] and [CloudEventKey]. It gets the
	// body without any compression, and must not read r.Body. An error is shown to
	// the caller, with status 400. An empty key, or [semel.ErrNoKey], means that
	// the request has none. With Key only a status below 400 is stored, since a
	// webhook's sender can only send the same key again.
	Key func(r *http.Request, body []byte) (string, error)

	// Optional passes a request with no key to the handler, unprotected and
	// with no [Tx]. By default it is answered with 400.
	Optional bool
	// MakeKey gives such a request a random key, and returns it in the
	// Idempotency-Key header. That protects all work downstream, but not
	// against a caller who repeats the request without it.
	MakeKey bool
	// Fields names the members of a JSON body that make two requests the same,
	// as dotted paths. By default the whole body counts.
	Fields []string
	// Headers names request headers that must match too. By default none does.
	Headers []string

	// Wait is how long a repeat waits for a first request that is still
	// running. After that, by default at once, it is answered with 409.
	Wait time.Duration
	// Timeout ends the handler's context, which a client's hanging up does not.
	// It also bounds the wait for the request's body, on a server with no
	// ReadTimeout. The default is 5 minutes.
	Timeout time.Duration
	// Lease is how long a key stays busy after its server has died, and how
	// long its transaction may sit idle. The default is 30 seconds.
	Lease time.Duration
	// Retention is how long a response is replayed after it was last asked for.
	// The default is 7 days, and the least is 24 hours.
	Retention time.Duration
	// MaxRequestBytes bounds a request's body, which is held in memory. A larger
	// one is answered with 413. The default is 1 MiB.
	MaxRequestBytes int
	// MaxResponseBytes bounds a response's headers and body. A larger one is
	// rolled back, and a 500 is stored in its place. The default is 1 MiB, and
	// the most is 4 MiB.
	MaxResponseBytes int
	// MaxBytesInFlight bounds the memory that all requests together hold in the
	// middleware. Beyond it they are answered with 503, the largest first. The
	// default is 256 MiB, and the least is 64 MiB.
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
