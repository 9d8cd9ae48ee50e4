package main

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/tasks"
)

// rig is the throwaway servers and the worker.
type rig struct {
	servers *devservers.Stack
	pool    *pgxpool.Pool
	js      jetstream.JetStream
	client  *tasks.Client
	semel   string
	// started counts the tasks, which are numbered.
	started int
	closers []func() error
}

func (r *rig) open(ctx context.Context) (err error) {
	options := devservers.Options{Postgres: devservers.PostgresOptions{Own: true}}
	options.Postgres.Quick, options.NATS.Quick = testing.Testing(), testing.Testing() // The test reads no figures.
	if r.servers, err = devservers.Start(ctx, options); err != nil {
		return err
	}
	r.closers = append(r.closers, r.servers.Close)
	if r.pool, err = pgxpool.New(ctx, r.servers.Postgres.URL()); err != nil {
		return err
	}
	r.onClose(r.pool.Close)
	conn, err := nats.Connect(r.servers.NATS.URL(), nats.Timeout(time.Minute))
	if err != nil {
		return err
	}
	r.onClose(conn.Close)
	if r.js, err = jetstream.New(conn); err != nil {
		return err
	}
	if r.client, err = tasks.New(tasks.Config{Pool: r.pool}); err != nil {
		return err
	}
	_, err = r.js.CreateStream(ctx, jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}})
	if err := errors.Join(err, migrations.Up(ctx, r.pool, "")); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if _, err := r.start(r.servers.Postgres.URL(), self); err != nil || r.semel != "" {
		return err
	}
	return r.buildSemel(ctx)
}

func (r *rig) buildSemel(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "semel-bench-")
	if err != nil {
		return err
	}
	r.semel, r.closers = filepath.Join(dir, "semel"), append(r.closers, func() error { return os.RemoveAll(dir) })
	root, err := process.Run(ctx, process.Options{Path: "go", Args: []string{"list", "-m", "-f", "{{.Dir}}", "github.com/semel/semel"}})
	if err == nil {
		_, err = process.Run(ctx, process.Options{Path: "go", Args: []string{"build", "-ldflags=-w", "-o", r.semel, "./cmd/semel"}, Dir: strings.TrimSpace(root)})
	}
	return err
}

func (r *rig) onClose(do func()) {
	r.closers = append(r.closers, func() error { do(); return nil })
}

func (r *rig) close() (err error) {
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

var token = rand.Text()

func (r *rig) start(databaseURL, path string, args ...string) (*process.Process, error) {
	p, err := process.Start(process.Options{Path: path, Args: args, Hide: "SEMEL_", Env: []string{
		workerVariable + "=1", "SEMEL_TOKEN=" + token, "DATABASE_URL=" + databaseURL + "&pool_max_conns=8", "NATS_URL=" + r.servers.NATS.URL(),
	}})
	if err == nil {
		r.onClose(p.Kill)
	}
	return p, err
}

var address = regexp.MustCompile(`http://\S+ `)

func (r *rig) startServer(ctx context.Context, databaseURL string) (p *process.Process, url string, err error) {
	if p, err = r.start(databaseURL, r.semel, "serve", "--listen", "127.0.0.1:0", "--subjects", "tasks.>"); err != nil {
		return nil, "", err
	}
	err = until(ctx, func() (bool, error) { return address.MatchString(p.Stdout()), p.Alive() })
	return p, strings.TrimSpace(address.FindString(p.Stdout())), err
}

func until(ctx context.Context, done func() (bool, error)) error {
	for pace.Sleep(ctx, 50*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
	return ctx.Err()
}
