package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
)

const (
	// lease is how soon a dead worker's tasks and messages are taken over.
	lease = 2 * time.Second
	// usualRetention outlasts any fault, and has a long run purge most of what it stores.
	usualRetention = 3 * time.Minute

	tasksStream = "TASKS"
)

// consumerSpec is one of the consumers that each worker process runs.
type consumerSpec struct {
	name string
	// stream is empty for that of most tasks.
	stream   string
	register func(*consumer.Worker)
	// configure, if set, switches on the features that the consumer is there to test.
	configure func(*consumer.Config)
	// beside, if set, runs for as long as the consumer, and shares its pool.
	beside func(context.Context, consumer.Config) error
}

func (c consumerSpec) reads() string { return cmp.Or(c.stream, tasksStream) }

func consumers(s workerSettings) []consumerSpec {
	provider := newProviderClient(s.Provider)
	all := append(newHandlers(provider).consumers(), orderedConsumer())
	if len(s.Scenarios) > 0 {
		all = append(all, deskConsumer(s, provider))
	}
	if slices.Contains(s.Scenarios, tickets.name) {
		all = append(all, ticketsConsumer(provider))
	}
	if slices.Contains(s.Scenarios, bursts.name) {
		all = append(all, tenantsConsumer(provider))
	}
	return all
}

func (r *rig) consumers() []consumerSpec { return consumers(r.workers[0].settings) }

type workerSettings struct {
	Postgres, NATS, Provider, Log string
	Scenarios                     []string
}

func serveWorker(ctx context.Context, s workerSettings) error {
	log, err := os.OpenFile(s.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	logger := slog.New(slog.NewTextHandler(log, nil)).With("pid", os.Getpid())
	js, err := connect(s.NATS)
	if err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(probe.With(probe.WithMeddler(ctx, probe.Meddler{Hurries: true}), obey()))
	for _, c := range consumers(s) {
		pool, err := pgxpool.New(ctx, s.Postgres+"&pool_max_conns=4") // The default of pgx, on up to four cores.
		if err != nil {
			return err
		}
		// All else has its default: only the times are short.
		cfg := consumer.Config{
			Pool: pool, JetStream: js, Stream: c.reads(), Name: c.name, Logger: logger,
			Lease: lease, MinBackoff: 50 * time.Millisecond, MaxBackoff: time.Second, Retention: usualRetention, KeepSent: usualRetention,
		}
		if c.configure != nil {
			c.configure(&cfg)
		}
		w, err := consumer.New(cfg)
		if err != nil {
			return err
		}
		c.register(w)
		running.Go(func() error { return w.Run(ctx) })
		if c.beside != nil {
			running.Go(func() error { return c.beside(ctx, cfg) })
		}
	}
	return running.Wait()
}

func connect(url string, options ...jetstream.JetStreamOpt) (jetstream.JetStream, error) {
	conn, err := nats.Connect(url, nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.ReconnectWait(100*time.Millisecond))
	if err != nil {
		return nil, err
	}
	return jetstream.New(conn, options...)
}

// obey lets the test choose the moment of a signal. A line of input names a
// step; the first goroutine to reach it prints a line, and stays there until
// the next line of input.
func obey() func(probe.Event) {
	type trap struct {
		step    probe.Step
		release chan struct{}
	}
	var armed atomic.Pointer[trap]
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			t := &trap{probe.Step(lines.Text()), make(chan struct{})}
			armed.Store(t)
			lines.Scan()
			close(t.release)
		}
	}()
	return func(e probe.Event) {
		if t := armed.Load(); t != nil && t.step == e.Step && armed.CompareAndSwap(t, nil) {
			fmt.Println(e.Identity.Key)
			<-t.release
		}
	}
}
