package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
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
	// started counts the tasks, which are numbered.
	started int
	closers []func() error
}

func (r *rig) open(ctx context.Context) (err error) {
	if r.servers, err = devservers.Start(ctx, devservers.Options{Postgres: devservers.PostgresOptions{Own: true}}); err != nil {
		return err
	}
	r.closers = append(r.closers, r.servers.Close)
	if r.pool, err = pgxpool.New(ctx, r.servers.Postgres.URL()); err != nil {
		return err
	}
	r.onClose(r.pool.Close)
	conn, err := nats.Connect(r.servers.NATS.URL())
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
	_, err = r.start("worker", r.servers.Postgres.URL())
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

func (r *rig) start(role, databaseURL string) (*process.Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p, err := process.Start(process.Options{Path: self, Env: []string{
		roleVariable + "=" + role, "DATABASE_URL=" + databaseURL + "&pool_max_conns=8", "NATS_URL=" + r.servers.NATS.URL(),
	}})
	if err == nil {
		r.onClose(p.Kill)
	}
	return p, err
}

func (r *rig) startServer(ctx context.Context, databaseURL string) (p *process.Process, url string, err error) {
	if p, err = r.start("server", databaseURL); err != nil {
		return nil, "", err
	}
	err = until(ctx, func() (bool, error) { return strings.HasSuffix(p.Stdout(), "\n"), p.Alive() })
	return p, "http://" + strings.TrimSpace(p.Stdout()), err
}

func until(ctx context.Context, done func() (bool, error)) error {
	for pace.Sleep(ctx, 50*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
	return ctx.Err()
}
