package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/wirefault"
)

// A rig is the servers and programs that all trials share.
type rig struct {
	servers  *devservers.Stack
	admin    *pgx.Conn
	js       jetstream.JetStream
	profiles string // where workers write CPU profiles, if anywhere
	dir      string // holds examples/orders, once it is built
	// delay is added to each round trip between a worker and Postgres.
	delay time.Duration
}

func newRig(ctx context.Context, profiles string, settings map[string]string) (_ *rig, err error) {
	r := &rig{profiles: profiles}
	// A server of our own: WAL is counted for the whole server, and others' work would be in the timings.
	options := devservers.Options{Postgres: devservers.PostgresOptions{Own: true, Settings: settings}}
	options.Postgres.Quick, options.NATS.Quick = testing.Testing(), testing.Testing() // The tests read no figures.
	if r.servers, err = devservers.Start(ctx, options); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, r.close())
		}
	}()
	if r.admin, err = pgx.Connect(ctx, r.servers.Postgres.URL()); err != nil {
		return nil, err
	}
	// The role has the name of Semel's schema, where "$user" would put the business tables.
	if _, err := r.admin.Exec(ctx, `ALTER ROLE CURRENT_USER SET search_path = public`); err != nil {
		return nil, err
	}
	conn, err := nats.Connect(r.servers.NATS.URL(), nats.Timeout(patience))
	if err != nil {
		return nil, err
	}
	r.js, err = jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
	return r, err
}

func (r *rig) close() error {
	var err error
	if r.js != nil {
		r.js.Conn().Close()
	}
	if r.admin != nil {
		err = r.admin.Close(context.Background())
	}
	return errors.Join(err, r.servers.Close(), os.RemoveAll(r.dir))
}

func (r *rig) freshStream(ctx context.Context, name, subjects string, fenced bool) (jetstream.Stream, error) {
	if err := r.js.DeleteStream(ctx, name); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, err
	}
	config := jetstream.StreamConfig{Name: name, Subjects: []string{subjects}}
	if fenced {
		config.AllowAtomicPublish, config.Metadata = true, map[string]string{broker.FenceKey: "10s"}
	}
	return r.js.CreateStream(ctx, config)
}

// reach returns the URL by which a worker reaches its database, which works until done is called.
func (r *rig) reach(databaseURL string) (workerURL string, done func(), err error) {
	if r.delay <= 0 {
		return databaseURL, func() {}, nil
	}
	u, err := url.Parse(databaseURL)
	if err != nil {
		return "", nil, err
	}
	proxy, err := wirefault.Start(u.Host)
	if err != nil {
		return "", nil, err
	}
	proxy.SetDistance(r.delay)
	u.Host = proxy.Addr()
	return u.String(), proxy.Close, nil
}

// start runs a contender's process.
func (r *rig) start(ctx context.Context, c *contender, databaseURL string) (*process.Process, error) {
	command := r.worker
	if c.mode != "" {
		command = r.example
	}
	path, args, err := command(ctx, c)
	if err != nil {
		return nil, err
	}
	return process.Start(process.Options{Path: path, Args: args, Env: []string{"DATABASE_URL=" + databaseURL, "NATS_URL=" + r.servers.NATS.URL()}})
}

func (r *rig) worker(_ context.Context, c *contender) (path string, args []string, err error) {
	spec, err := json.Marshal(c.Spec)
	if err != nil {
		return "", nil, err
	}
	args = []string{workerCommand, "-spec", string(spec)}
	if r.profiles != "" {
		if err := os.MkdirAll(r.profiles, 0o750); err != nil {
			return "", nil, err
		}
		args = append(args, "-cpuprofile", filepath.Join(r.profiles, c.name+".pprof"))
	}
	path, err = os.Executable()
	return path, args, err
}

// example builds examples/orders on first use, from this module, so that it has
// the same versions of pgx and nats.go as the other contenders.
func (r *rig) example(ctx context.Context, c *contender) (path string, args []string, err error) {
	if r.dir == "" {
		if r.dir, err = os.MkdirTemp("", "semel-bench-"); err != nil {
			return "", nil, err
		}
		build := process.Options{Path: "go", Args: []string{"build", "-ldflags=-w", "-o", r.dir, "github.com/semel/semel/examples/orders"}}
		if _, err := process.Run(ctx, build); err != nil {
			return "", nil, fmt.Errorf("build examples/orders (the benchmark must run in bench/): %w", err)
		}
	}
	return filepath.Join(r.dir, "orders"), []string{"-mode", c.mode}, nil
}
