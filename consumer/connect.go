package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/migrations"
)

// Setup tells [Connect] where the servers are, and what to create on them.
type Setup struct {
	// DatabaseURL is Postgres's. The default is $DATABASE_URL. The pool has up to 16
	// connections, unless the URL sets pool_max_conns.
	DatabaseURL string
	// NATSURL is the broker's. The default is $NATS_URL.
	NATSURL string
	// NATSOptions are for credentials and TLS. The connection reconnects for ever, unless they say otherwise.
	NATSOptions []nats.Option
	// Streams are created if they do not exist, and never changed.
	Streams []jetstream.StreamConfig
	// SQL is run at every start, in one transaction and by one copy at a time. It is for
	// statements such as CREATE TABLE IF NOT EXISTS.
	SQL string
}

// setupWait bounds each step of Connect but the migration, which has its own bound.
const setupWait = 30 * time.Second

// Connect is [New] for a program that has no connections of its own. It connects to both
// servers, brings Semel's tables up to date as [migrations.Up] does, and creates what setup
// names. Any number of copies may call it at once. It fails if a server is away.
//
// Leave out cfg.Pool and cfg.JetStream. [Worker.Run] closes both connections when it returns.
func Connect(ctx context.Context, setup Setup, cfg Config) (_ *Worker, err error) {
	if cfg.Pool != nil || cfg.JetStream != nil {
		return nil, errors.New("semel: Connect makes Config.Pool and Config.JetStream; to give your own, use New")
	}
	cfg.Pool, err = setup.openPool(ctx)
	if err != nil {
		return nil, fmt.Errorf("semel: connect to Postgres: %w", err)
	}
	defer func() {
		if err != nil {
			disconnect(cfg)
		}
	}()
	cfg.JetStream, err = setup.openJetStream(cfg.Name)
	if err != nil {
		return nil, fmt.Errorf("semel: connect to NATS: %w", err)
	}
	w, err := New(cfg) // Before anything is created for settings that are wrong.
	if err != nil {
		return nil, err
	}
	if err := migrations.Up(ctx, cfg.Pool, cfg.Schema); err != nil {
		return nil, err
	}
	if err := setup.runSQL(ctx, w.engine.DB); err != nil {
		return nil, fmt.Errorf("semel: run Setup.SQL: %w", err)
	}
	for _, stream := range setup.Streams {
		if err := createStream(ctx, cfg.JetStream, stream); err != nil {
			return nil, fmt.Errorf("semel: create stream %s: %w", stream.Name, err)
		}
	}
	w.ownsServers = true
	return w, nil
}

// Pool is the worker's Config.Pool.
func (w *Worker) Pool() *pgxpool.Pool { return w.cfg.Pool }

// JetStream is the worker's Config.JetStream.
func (w *Worker) JetStream() jetstream.JetStream { return w.cfg.JetStream }

// Close closes the connections that [Connect] made, for a worker that will not be run.
// It does nothing for one from [New].
func (w *Worker) Close() {
	if w.ownsServers {
		disconnect(w.cfg)
	}
}

func disconnect(cfg Config) {
	if cfg.JetStream != nil {
		cfg.JetStream.Conn().Close()
	}
	closed := make(chan struct{})
	go func() { cfg.Pool.Close(); close(closed) }()
	select {
	case <-closed:
	case <-time.After(5 * time.Second): // A handler that was left behind may never return its connection.
	}
}

func serverURL(given, field, variable string) (string, error) {
	url := cmp.Or(given, os.Getenv(variable))
	if url == "" {
		return "", fmt.Errorf("neither Setup.%s nor $%s is set; `semel dev` runs a server and prints its URL", field, variable)
	}
	return url, nil
}

func (s *Setup) openPool(ctx context.Context) (*pgxpool.Pool, error) {
	url, err := serverURL(s.DatabaseURL, "DatabaseURL", "DATABASE_URL")
	if err != nil {
		return nil, err
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = 16 // Half the default Concurrency. pgx's own default can be as low as 4.
	}
	// The pool must outlive ctx, whose end only begins the drain.
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, setupWait)
	defer cancel()
	if err := pool.Ping(ctx); err != nil {
		pool.Close()
		return nil, err
	}
	return pool, nil
}

func (s *Setup) openJetStream(name string) (jetstream.JetStream, error) {
	url, err := serverURL(s.NATSURL, "NATSURL", "NATS_URL")
	if err != nil {
		return nil, err
	}
	conn, err := nats.Connect(url, append([]nats.Option{nats.Name(name), nats.MaxReconnects(-1)}, s.NATSOptions...)...)
	if err != nil {
		return nil, err
	}
	return jetstream.New(conn) // It fails only on options.
}

func (s *Setup) runSQL(ctx context.Context, db *pg.DB) error {
	if s.SQL == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, setupWait)
	defer cancel()
	b := db.NewBatch()
	b.Pgx.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	b.Lock("setup") // Without it, IF NOT EXISTS fails when two copies get there at once.
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	if _, err := tx.Pgx().Exec(ctx, s.SQL); err != nil {
		return err
	}
	return tx.Commit(ctx, db.NewBatch())
}

// createStream asks first, so that a role which may not create streams can use one that exists.
func createStream(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	ctx, cancel := context.WithTimeout(ctx, setupWait)
	defer cancel()
	_, err := js.Stream(ctx, config.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		_, err = js.CreateStream(ctx, config)
	}
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return nil
	}
	return err
}
