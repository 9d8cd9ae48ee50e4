// Package semeltest runs your handlers against a real, private Postgres and
// NATS.
//
// [New] starts the servers. A test declares its workers, submits tasks, calls
// [Env.Run], and looks at its tables and at what was emitted. [Drill] does the
// same over and over, crashing the workers at another step of the protocol
// each time. [UpgradeDrill] goes on from each step with a new version of them.
//
// Postgres comes from SEMEL_POSTGRES_URL, installed binaries, Docker or a
// download, whichever works first. NATS runs in the test's process.
package semeltest

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

// T is the part of [testing.TB] that this package uses.
type T interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Env is a database with Semel's tables in the default schema, and a NATS
// server with the streams TASKS (tasks.>) and EVENTS (events.>). Its methods
// fail the test on any error. Call them from the test's goroutine.
type Env struct {
	// Pool and JetStream are the test's own connections, which no crash cuts.
	Pool      *pgxpool.Pool
	JetStream jetstream.JetStream
	// DatabaseURL and NATSURL are for code that makes its own.
	DatabaseURL, NATSURL string
	// Timeout bounds each method. Default: one minute.
	Timeout time.Duration

	t        T
	closers  []func()
	log      logBuffer
	workers  []workerSpec
	upgrades []workerSpec
	// crash trips where a drill crashes the workers, and calls at the call that it fails.
	crash, calls *tripwire
	reruns       bool
	then         []func()
	skips        skips
	readers      map[address]reader

	newKeys  []string          // subjects on which a task may start a new operation
	reported map[string]bool   // lost keys
	copies   map[position]bool // duplicates that a drill made
}

type workerSpec struct {
	name  string
	build func(consumer.Config) (*consumer.Worker, error)
}

// New starts servers that belong to this test and end with it.
func New(t T) *Env {
	t.Helper()
	e := &Env{t: t, reported: map[string]bool{}}
	postgres := startPostgres(t)
	t.Cleanup(e.close)
	e.open(postgres.URL())
	return e
}

func startPostgres(t T) *devservers.Postgres {
	t.Helper()
	// The server itself is never crashed, so it need not wait for the disk. A password that
	// is given is hashed as usual, and so suits every client.
	options := devservers.PostgresOptions{Quick: true, Password: rand.Text(), Settings: map[string]string{"fsync": "off"}}
	postgres, err := devservers.StartPostgres(context.Background(), options)
	if err != nil {
		t.Fatalf("semeltest: %v", err)
	}
	t.Cleanup(func() {
		if err := postgres.Close(); err != nil {
			t.Errorf("semeltest: %v", err)
		}
	})
	return postgres
}

func (e *Env) open(databaseURL string) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	server, err := devservers.StartNATS(devservers.NATSOptions{Quick: true})
	e.must("start NATS", err)
	e.closers = append(e.closers, func() { _ = server.Close() }) // At worst a temporary directory stays.
	e.DatabaseURL, e.NATSURL, e.copies = databaseURL, server.URL(), map[position]bool{}

	e.Pool, err = pgxpool.New(ctx, databaseURL)
	e.must("connect to Postgres", err)
	e.closers = append(e.closers, e.Pool.Close)
	e.must("migrate", migrations.Up(ctx, e.Pool, ""))
	e.stopScheduleClock()

	conn, err := nats.Connect(e.NATSURL, nats.Timeout(time.Minute))
	e.must("connect to NATS", err)
	e.closers = append(e.closers, conn.Close)
	e.JetStream, err = jetstream.New(conn)
	e.must("connect to NATS", err)
	e.Stream("TASKS", "tasks.>")
	e.Stream("EVENTS", "events.>")
}

func (e *Env) close() {
	for _, closer := range slices.Backward(e.closers) {
		closer()
	}
	e.closers = nil
}

func (e *Env) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), cmp.Or(e.Timeout, time.Minute))
}

func (e *Env) must(what string, err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatalf("semeltest: %s: %v", what, err)
	}
}

// Stream creates a stream, or gives TASKS or EVENTS other subjects. It has the
// shortest duplicate window, so that the broker hides no duplicate.
func (e *Env) Stream(name string, subjects ...string) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	_, err := e.JetStream.CreateOrUpdateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: subjects, Duplicates: 100 * time.Millisecond})
	e.must("create stream "+name, err)
}

// Exec runs SQL. Without arguments it may be several statements.
func (e *Env) Exec(sql string, args ...any) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	_, err := e.Pool.Exec(ctx, sql, args...)
	e.must(sql, err)
}

// Count runs a query that gives one integer.
func (e *Env) Count(sql string, args ...any) (n int) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	e.must(sql, e.Pool.QueryRow(ctx, sql, args...).Scan(&n))
	return n
}

// Worker declares a worker for [Env.Run] to start. build is called at each
// start, as main would be. It gets a Config with the given Name, the stream
// TASKS, connections of its own, a short lease and short backoffs. It may
// change any field but Pool, JetStream and Schema.
func (e *Env) Worker(name string, build func(consumer.Config) (*consumer.Worker, error)) {
	e.workers = append(e.workers, workerSpec{name, build})
}

// Submit stores a task in its stream, as [consumer.Submit] does. For a scope,
// call that with [Env.JetStream].
func (e *Env) Submit(subject, key string, payload any, options ...outbox.Option) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	e.must("submit to "+subject, consumer.Submit(ctx, e.JetStream, subject, key, payload, options...))
}
