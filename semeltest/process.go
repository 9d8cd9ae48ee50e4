package semeltest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/probe"
)

const lease = time.Second

// process is one start of the workers, and stands for an operating system's
// process. After a crash the servers see what they would after SIGKILL: every
// connection is gone, with no rollback, nak or goodbye. Its goroutines stay at
// the next step that they reach, so that no deferred function runs either,
// until the test is over.
type process struct {
	workers []*consumer.Worker
	failed  chan error
	cancel  context.CancelFunc
	running sync.WaitGroup
	closers []func()
	calls   atomic.Int64 // effects' calls in flight
	buried  chan struct{}
	once    sync.Once

	mu    sync.Mutex
	conns []net.Conn
	dead  bool
}

func (e *Env) start() *process {
	e.t.Helper()
	p := &process{failed: make(chan error, len(e.workers)), buried: make(chan struct{})}
	ctx := probe.WithClock(context.Background(), e.skips.since)
	ctx, cancel := context.WithCancel(probe.With(probe.WithMeddler(ctx, e.meddler()), p.observer(e.crash)))
	p.cancel, e.closers = cancel, append(e.closers, p.stop)
	for _, spec := range e.workers {
		cfg, err := p.connect(e)
		e.must("connect worker "+spec.name, err)
		cfg.Name = spec.name
		w, err := spec.build(cfg)
		e.must("build worker "+spec.name, err)
		p.workers = append(p.workers, w)
	}
	for i, w := range p.workers {
		p.running.Go(func() {
			if err := w.Run(ctx); err != nil {
				p.failed <- fmt.Errorf("worker %s: %w", e.workers[i].name, err)
			}
		})
	}
	return p
}

func (p *process) connect(e *Env) (cfg consumer.Config, err error) {
	cfg = consumer.Config{
		Stream: "TASKS", Lease: lease, IdleTimeout: time.Minute, DrainTimeout: lease,
		MinBackoff: 5 * time.Millisecond, MaxBackoff: 50 * time.Millisecond, NoHandlerGrace: lease,
		Logger: slog.New(slog.NewTextHandler(&e.log, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	poolConfig, err := pgxpool.ParseConfig(e.DatabaseURL)
	if err != nil {
		return cfg, err
	}
	poolConfig.MaxConns = 8
	poolConfig.ConnConfig.DialFunc = func(_ context.Context, network, address string) (net.Conn, error) { return p.Dial(network, address) }
	if cfg.Pool, err = pgxpool.NewWithConfig(context.Background(), poolConfig); err != nil {
		return cfg, err
	}
	p.closers = append(p.closers, cfg.Pool.Close)
	conn, err := nats.Connect(e.NATSURL, nats.SetCustomDialer(p), nats.Timeout(time.Minute))
	if err != nil {
		return cfg, err
	}
	p.closers = append(p.closers, conn.Close)
	cfg.JetStream, err = jetstream.New(conn)
	return cfg, err
}

var errCrashed = errors.New("the drill has crashed this worker")

// Dial opens a connection that a crash closes.
func (p *process) Dial(network, address string) (net.Conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dead {
		return nil, errCrashed
	}
	conn, err := net.DialTimeout(network, address, 10*time.Second)
	if err == nil {
		p.conns = append(p.conns, conn)
	}
	return conn, err
}

func (p *process) observer(wire *tripwire) func(probe.Event) {
	return func(event probe.Event) {
		p.mu.Lock()
		if !p.dead && wire.trips(event) {
			p.dead = true
			for _, conn := range p.conns {
				_ = conn.Close() // Some are closed already.
			}
			p.cancel()
		}
		switch {
		case event.Step == probe.AfterCall:
			p.calls.Add(-1)
		case event.Step == probe.BeforeCall && !p.dead:
			p.calls.Add(1)
		}
		dead := p.dead
		if p.mu.Unlock(); dead {
			<-p.buried
		}
	}
}

func (p *process) crashed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.dead
}

// awaitCalls waits for the calls that other tasks had under way at the crash.
func (p *process) awaitCalls(ctx context.Context) {
	for p.calls.Load() > 0 {
		if !pace.Sleep(ctx, time.Millisecond) {
			return
		}
	}
}

// stop drains live workers, and lets the goroutines of dead ones run out.
func (p *process) stop() {
	p.once.Do(func() {
		p.cancel()
		close(p.buried)
		p.running.Wait()
		for _, closer := range p.closers {
			closer()
		}
	})
}

// logBuffer keeps the workers' warnings, to show with a failure.
type logBuffer struct {
	mu    sync.Mutex
	lines []string
}

const logLines = 10

// Write takes one line.
func (l *logBuffer) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines[max(0, len(l.lines)-logLines+1):], string(line))
	return len(line), nil
}

func (l *logBuffer) tail() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.lines) == 0 {
		return ""
	}
	return "\nThe workers' last warnings:\n  " + strings.Join(l.lines, "  ")
}
