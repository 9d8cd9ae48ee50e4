// Package app is the start-up that the examples share: signals, connections,
// tables and streams. Copy it along with an example.
package app

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/migrations"
)

// DatabaseURL is where Postgres is.
func DatabaseURL() string {
	return serverURL("DATABASE_URL", "postgres://app:"+composeSecret()+"@127.0.0.1:54329/semel?sslmode=disable")
}

// NATSURL is where NATS is.
func NATSURL() string { return serverURL("NATS_URL", "nats://"+composeSecret()+"@127.0.0.1:42229") }

func composeSecret() string { return os.Getenv("SEMEL_COMPOSE_SECRET") }

// serverURL is the variable's value, or else what this user's `semel dev` has left
// under that name, or else the address in docker-compose.yml.
func serverURL(variable, compose string) string {
	var dev []byte
	if config, err := os.UserConfigDir(); err == nil {
		dev, _ = os.ReadFile(filepath.Join(config, "semel", "dev", variable))
	}
	return cmp.Or(os.Getenv(variable), string(dev), compose)
}

// patience is how long a starting program waits for its servers. Once it runs,
// it waits for ever.
const patience = time.Minute

// Main parses the flags and calls run. The first SIGTERM or Ctrl-C ends run's
// context, which drains a worker, and the second ends the process.
func Main(run func(ctx context.Context) error) {
	if flag.Parse(); flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "unexpected argument %q\n", flag.Arg(0))
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	if err := run(ctx); err != nil && (ctx.Err() == nil || !errors.Is(err, context.Canceled)) {
		slog.Error(err.Error())
		os.Exit(1)
	}
}

// Servers is Postgres and NATS, ready for a worker.
type Servers struct {
	Pool      *pgxpool.Pool
	JetStream jetstream.JetStream
}

// Connect opens DATABASE_URL and NATS_URL, migrates, runs the given CREATE
// TABLE IF NOT EXISTS statements, and creates the streams TASKS and EVENTS if
// they are absent. Any number of processes may call it at once.
func Connect(ctx context.Context, tables string) (*Servers, error) {
	s := new(Servers)
	err := waitFor(ctx, "Postgres", "DATABASE_URL", func(ctx context.Context) error {
		if err := s.openPool(ctx); err != nil {
			return backoff.Permanent(err)
		}
		return s.createTables(ctx, tables)
	})
	if err == nil {
		err = waitFor(ctx, "NATS", "NATS_URL", s.createStreams)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	slog.Info("connected to Postgres and NATS")
	return s, nil
}

// Close closes both connections.
func (s *Servers) Close() {
	if s.JetStream != nil {
		s.JetStream.Conn().Close()
	}
	if s.Pool != nil {
		s.Pool.Close()
	}
}

// openPool reads the URL anew, since `semel dev` may have started since the last try.
func (s *Servers) openPool(ctx context.Context) error {
	s.Close()
	url := DatabaseURL()
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return fmt.Errorf("read DATABASE_URL: %w", err)
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = 16
	}
	s.Pool, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	return err
}

func (s *Servers) createTables(ctx context.Context, tables string) error {
	if err := migrations.Up(ctx, s.Pool, ""); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		// Without the lock, IF NOT EXISTS fails when two copies get there at once.
		_, err := tx.Exec(ctx, `SET LOCAL idle_in_transaction_session_timeout = '10s';
			SELECT pg_advisory_xact_lock(hashtext('semel examples'));`+tables)
		return err
	})
}

func (s *Servers) createStreams(ctx context.Context) error {
	if s.JetStream == nil {
		conn, err := nats.Connect(NATSURL(),
			nats.MaxReconnects(-1), nats.ReconnectWait(250*time.Millisecond))
		if err != nil {
			return err
		}
		if s.JetStream, err = jetstream.New(conn); err != nil {
			conn.Close()
			return err
		}
	}
	for name, subject := range map[string]string{"TASKS": "tasks.>", "EVENTS": "events.>"} {
		_, err := s.JetStream.Stream(ctx, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			_, err = s.JetStream.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subject}})
		}
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return fmt.Errorf("stream %s: %w", name, err)
		}
	}
	return nil
}

// waitFor repeats a step of the start-up while its server may just be away.
func waitFor(ctx context.Context, server, variable string, step func(context.Context) error) error {
	pace := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(100*time.Millisecond), backoff.WithMaxInterval(time.Second), backoff.WithMaxElapsedTime(patience))
	told := false
	err := backoff.RetryNotify(func() error {
		ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
		defer cancel()
		err := step(ctx)
		// `semel dev` listens a moment before it leaves its secret.
		if refused(err) && os.Getenv(variable) != "" {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(pace, ctx), func(err error, _ time.Duration) {
		if !told {
			slog.Warn(fmt.Sprintf("waiting for %s; set %s, or start `semel dev`", server, variable), "error", err)
		}
		told = true
	})
	if err != nil {
		return fmt.Errorf("set up %s (%s): %w", server, variable, err)
	}
	return nil
}

// refused reports whether a server has answered, and waiting will not change
// its answer: a wrong password, no such database, or no privilege.
func refused(err error) bool {
	if pg, ok := errors.AsType[*pgconn.PgError](err); ok {
		return slices.Contains([]string{"28000", "28P01", "3D000", "42501"}, pg.Code)
	}
	return errors.Is(err, nats.ErrAuthorization)
}
