// Package demo runs plain workers beside Semel's, as real processes that it
// kills, and counts what each side lost or doubled.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
)

// MaxTasks is the most tasks in one act.
const MaxTasks = 100_000

const (
	schema       = "semel"
	tasksStream  = "TASKS"
	eventsStream = "EVENTS"
)

// ErrInterrupted means that the demo was stopped before it had counted.
var ErrInterrupted = errors.New("the demo was interrupted")

// Config configures Run.
type Config struct {
	// Executable, run with the argument WorkerCommand, must call Work.
	Executable, WorkerCommand string
	// Orders and Charges are the sizes of the first two acts.
	Orders, Charges int

	Out io.Writer
	// Terminal redraws the progress in place.
	Terminal, Color bool
	// Console, if set, is called at the end, and serves until ctx ends.
	Console func(ctx context.Context, pool *pgxpool.Pool, js jetstream.JetStream, schema string) error
}

// demo is one run.
type demo struct {
	Config
	screen    *screen
	job       job // all but a worker's side, act and provider
	pool      *pgxpool.Pool
	js        jetstream.JetStream
	providers [2]*provider.Server // by side
}

// Run plays the acts on throwaway servers, which it removes however it ends.
// It is an error if Semel lost or doubled anything.
func Run(ctx context.Context, config Config) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	d := &demo{Config: config, screen: &screen{out: config.Out, terminal: config.Terminal, color: config.Color, failed: cancel}}
	d.screen.say("Starting a throwaway Postgres and NATS.")
	servers, err := devservers.Start(ctx, devservers.Options{
		Postgres: devservers.PostgresOptions{Progress: func(message string) { d.screen.say("%s", message) }},
	})
	if err != nil {
		return interrupted(ctx, err)
	}
	defer func() { err = errors.Join(err, servers.Close()) }()

	for s := range d.providers {
		if d.providers[s], err = provider.Start(provider.Config{Plan: fateOf, Tools: []string{mailTool}}); err != nil {
			return err
		}
		defer d.providers[s].Close()
	}
	d.job = job{DatabaseURL: servers.Postgres.URL(), NATSURL: servers.NATS.URL()}
	if d.pool, d.js, err = d.job.connect(ctx); err != nil {
		return interrupted(ctx, err)
	}
	defer d.pool.Close()
	defer d.js.Conn().Close()

	results, err := d.play(ctx)
	if err != nil {
		return interrupted(ctx, err)
	}
	verdict := judge(results)
	if verdict == nil {
		d.screen.say("\n%s", d.screen.paint(green, "Semel lost nothing and doubled nothing."))
	}
	if d.Console == nil {
		return verdict
	}
	return errors.Join(verdict, d.exhibit(ctx))
}

func (d *demo) play(ctx context.Context) (all []result, err error) {
	if err := d.prepare(ctx); err != nil {
		return nil, err
	}
	for _, a := range []act{d.ordersAct(), d.chargesAct()} {
		results, err := d.perform(ctx, a)
		if err != nil {
			return nil, err
		}
		all = append(all, results...)
	}
	results, err := d.toolsAct(ctx)
	return append(all, results...), err
}

func (d *demo) prepare(ctx context.Context) error {
	if err := migrations.Up(ctx, d.pool, schema); err != nil {
		return err
	}
	if _, err := d.pool.Exec(ctx, ordersTable); err != nil {
		return err
	}
	for name, subject := range map[string]string{tasksStream: "tasks.>", eventsStream: "events.>"} {
		if _, err := d.js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subject}}); err != nil {
			return fmt.Errorf("create stream %s: %w", name, err)
		}
	}
	return nil
}

func (j job) connect(ctx context.Context) (*pgxpool.Pool, jetstream.JetStream, error) {
	config, err := pgxpool.ParseConfig(j.DatabaseURL)
	if err != nil {
		return nil, nil, err
	}
	config.MaxConns = concurrency + 2
	conn, err := nats.Connect(j.NATSURL)
	if err != nil {
		return nil, nil, err
	}
	js, err := jetstream.New(conn)
	var pool *pgxpool.Pool
	if err == nil {
		pool, err = pgxpool.NewWithConfig(ctx, config)
	}
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return pool, js, nil
}

// interrupted replaces the error of whichever step a Ctrl-C happened to cut short.
func interrupted(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", ErrInterrupted, context.Cause(ctx))
	}
	return err
}
