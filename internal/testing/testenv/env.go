package testenv

import (
	"context"
	"errors"
	"flag"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
)

// Env is an empty database and a NATS server that belong to one test and end
// with it. Its methods fail the test on any error.
type Env struct {
	DatabaseURL string
	Pool        *pgxpool.Pool        // at most 10 connections
	Postgres    *devservers.Postgres // set by NewPrivate only
	NATS        *devservers.NATS
	Conn        *nats.Conn // reconnects for ever, quickly
	JS          jetstream.JetStream

	t testing.TB
}

// Option changes how the servers are started. Postgres options count only in
// NewPrivate.
type Option func(*devservers.Options)

// New returns an Env whose database is on the shared Postgres.
func New(t testing.TB, options ...Option) *Env {
	t.Helper()
	return newEnv(t, Database(t), apply(options).NATS)
}

// NewPrivate returns an Env with a Postgres of its own, which the test may crash.
func NewPrivate(t testing.TB, options ...Option) *Env {
	t.Helper()
	opts := apply(options)
	opts.Postgres.Own = true
	postgres, err := devservers.StartPostgres(t.Context(), opts.Postgres)
	check(t, "start Postgres", err)
	t.Cleanup(func() { check(t, "close Postgres", postgres.Close()) })
	env := newEnv(t, postgres.URL(), opts.NATS)
	env.Postgres = postgres
	return env
}

// Database returns the URL of an empty database on the shared Postgres.
func Database(t testing.TB) string {
	t.Helper()
	needMain(t)
	postgres, err := shared.postgres()
	check(t, "start Postgres", err)
	url, drop, err := postgres.NewDatabase(t.Context())
	check(t, "create a database", err)
	t.Cleanup(drop)
	return url
}

func apply(options []Option) (opts devservers.Options) {
	measuring := flag.Lookup("test.bench").Value.String() != ""
	opts.Postgres.Quick, opts.NATS.Quick = !measuring, !measuring
	for _, option := range options {
		option(&opts)
	}
	return opts
}

func newEnv(t testing.TB, databaseURL string, opts devservers.NATSOptions) *Env {
	t.Helper()
	broker, err := devservers.StartNATS(opts)
	check(t, "start NATS", err)
	t.Cleanup(func() { check(t, "close NATS", broker.Close()) })
	env := &Env{DatabaseURL: databaseURL, Pool: Pool(t, databaseURL), NATS: broker, t: t}
	var secure []nats.Option
	if opts.TLS != nil {
		secure = append(secure, nats.Secure(opts.TLS.Clone()))
	}
	env.Conn, env.JS = Connect(t, broker.URL(), secure...)
	return env
}

// Pool opens a pool of at most 10 connections that closes with the test.
func Pool(t testing.TB, url string) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(url)
	check(t, "parse the database URL", err)
	config.MaxConns = 10
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(t, "open a pool", err)
	t.Cleanup(func() {
		closed := make(chan struct{})
		go func() { pool.Close(); close(closed) }()
		select {
		case <-closed:
		case <-time.After(Timeout):
			t.Errorf("%d connections were never returned to the pool", pool.Stat().AcquiredConns())
		}
	})
	return pool
}

// Connect opens a NATS connection that reconnects for ever, quickly, and closes
// with the test.
func Connect(t testing.TB, url string, options ...nats.Option) (*nats.Conn, jetstream.JetStream) {
	t.Helper()
	conn, err := nats.Connect(url, append([]nats.Option{
		nats.MaxReconnects(-1), nats.ReconnectWait(20 * time.Millisecond), nats.ReconnectJitter(0, 0),
		nats.Timeout(10 * time.Second),
	}, options...)...)
	check(t, "connect to NATS", err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	check(t, "open JetStream", err)
	return conn, js
}

// Environ is what a process needs in its environment to find the servers.
func (e *Env) Environ() []string {
	return []string{"DATABASE_URL=" + e.DatabaseURL, "NATS_URL=" + e.NATS.URL()}
}

// Stream creates a stream with the default settings.
func (e *Env) Stream(name string, subjects ...string) jetstream.Stream {
	e.t.Helper()
	return e.StreamWith(jetstream.StreamConfig{Name: name, Subjects: subjects})
}

// StreamWith creates a stream, or updates the one of that name.
func (e *Env) StreamWith(config jetstream.StreamConfig) jetstream.Stream {
	e.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	stream, err := e.JS.CreateOrUpdateStream(ctx, config)
	check(e.t, "create stream "+config.Name, err)
	return stream
}

// Messages returns all that a stream holds, oldest first.
func (e *Env) Messages(name string) []*jetstream.RawStreamMsg {
	e.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	stream, err := e.JS.Stream(ctx, name)
	check(e.t, "find stream "+name, err)
	state := stream.CachedInfo().State
	var messages []*jetstream.RawStreamMsg
	for sequence := max(state.FirstSeq, 1); sequence <= state.LastSeq; sequence++ {
		message, err := stream.GetMsg(ctx, sequence)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			continue
		}
		check(e.t, "read stream "+name, err)
		messages = append(messages, message)
	}
	return messages
}

// Exec runs SQL. Without arguments it may be several statements.
func (e *Env) Exec(sql string, args ...any) {
	e.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	_, err := e.Pool.Exec(ctx, sql, args...)
	check(e.t, sql, err)
}

// Count runs a query that gives one integer.
func (e *Env) Count(sql string, args ...any) int {
	e.t.Helper()
	return Value[int](e, sql, args...)
}

// Value runs a query that gives one value.
func Value[T any](e *Env, sql string, args ...any) (value T) {
	e.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	check(e.t, sql, e.Pool.QueryRow(ctx, sql, args...).Scan(&value))
	return value
}

// bounded does not derive from the test's context, which has ended by the time
// that cleanups run.
func bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), Timeout)
}

func check(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
