package consumer_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

const placeOrder = "tasks.orders.place"

type order struct {
	ID    string `json:"id"`
	Cents int    `json:"cents,omitempty"`
}

type receipt struct {
	ID      string `json:"id"`
	Attempt int    `json:"attempt"`
}

type (
	orderTask    = consumer.Task[order]
	orderHandler = func(context.Context, pgx.Tx, *orderTask) error
)

// place writes one row and emits one event.
func place(ctx context.Context, tx pgx.Tx, task *orderTask) error {
	_, err := tx.Exec(ctx, `INSERT INTO orders (id, scope, attempt) VALUES ($1, $2, $3)`, task.Data.ID, task.Scope, task.Attempt)
	task.Emit("placed", "events.placed", task.Data)
	return err
}

// placeThen is place, followed by next.
func placeThen(next orderHandler) orderHandler {
	return func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		if err := place(ctx, tx, task); err != nil {
			return err
		}
		return next(ctx, tx, task)
	}
}

// placeCounting is place, and counts its calls.
func placeCounting(calls *atomic.Int32) orderHandler {
	return placeThen(func(context.Context, pgx.Tx, *orderTask) error { calls.Add(1); return nil })
}

type mode string

const (
	each  mode = "each"
	group mode = "group"
	batch mode = "batch"
	// pipelined is for handlers that use no method of their transaction but Exec.
	pipelined mode = "pipelined"
)

var everyShortMode = []mode{each, group, batch, pipelined}

// inModes runs test on a new rig in each of the given modes, or in the three that lend a transaction.
func inModes(t *testing.T, test func(*testing.T, *rig, mode), only ...mode) {
	t.Parallel()
	if len(only) == 0 {
		only = []mode{each, group, batch}
	}
	for _, m := range only {
		t.Run(string(m), func(t *testing.T) { test(t, newRig(t), m) })
	}
}

// handle gives w a handler for placeOrder, which answers with a receipt.
func (m mode) handle(w *consumer.Worker, handler orderHandler, options ...consumer.Option) *consumer.Worker {
	one := func(ctx context.Context, tx pgx.Tx, task *orderTask) (receipt, error) {
		return receipt{ID: task.Data.ID, Attempt: task.Attempt}, handler(ctx, tx, task)
	}
	switch m {
	case each:
		consumer.Handle(w, placeOrder, one, options...)
	case group:
		consumer.Handle(w, placeOrder, one, append([]consumer.Option{consumer.GroupCommit(64)}, options...)...)
	case pipelined:
		consumer.HandlePipelined(w, placeOrder, func(ctx context.Context, writes *consumer.Writes, task *orderTask) (receipt, error) {
			return one(ctx, listingTx{writes: writes}, task)
		}, options...)
	case batch:
		consumer.HandleBatch(w, placeOrder, func(ctx context.Context, tx pgx.Tx, tasks []*orderTask) (_ []receipt, err error) {
			receipts := make([]receipt, len(tasks))
			for i := 0; i < len(tasks) && err == nil; i++ {
				receipts[i], err = one(ctx, tx, tasks[i])
			}
			return receipts, err
		}, options...)
	}
	return w
}

// together makes n messages that are in the stream share a batch, apart from the
// first: that one occupies the only lane until the others have arrived.
func (m mode) together(n int) func(*consumer.Config) {
	return func(cfg *consumer.Config) {
		if m == each {
			return
		}
		if m == pipelined { // OnBegin would turn its pipelines off. They fill while the first is away.
			cfg.Concurrency = 1
			return
		}
		var arrived atomic.Int32
		all, onBegin := make(chan struct{}), cfg.OnBegin
		cfg.Concurrency = 1
		cfg.Key = func(msg consumer.Message) (string, error) {
			if int(arrived.Add(1)) == n {
				close(all)
			}
			return msg.Get(semel.HeaderKey), nil
		}
		cfg.OnBegin = func(ctx context.Context, tx pgx.Tx) error {
			select {
			case <-all:
			case <-time.After(cfg.Lease): // After a crash, fewer may be left.
			}
			if onBegin == nil {
				return nil
			}
			return onBegin(ctx, tx)
		}
	}
}

func leaseOf(d time.Duration) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.Lease = d }
}

func attemptsOf(n int) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.MaxAttempts = n }
}

// gate stops handlers until it is opened or their context ends.
type gate struct {
	entered atomic.Int32
	opened  chan struct{}
	open    func()
}

func newGate() *gate {
	g := &gate{opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	return g
}

func (g *gate) pass(ctx context.Context, _ pgx.Tx, _ *orderTask) error {
	g.entered.Add(1)
	select {
	case <-g.opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g *gate) waitEntered(t *testing.T, n int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " handlers have started"), func() bool { return int(g.entered.Load()) >= n })
}

// order submits an order for each id, which is also its key.
func (r *rig) order(ids ...string) {
	r.t.Helper()
	for _, id := range ids {
		r.submit(placeOrder, id, order{ID: id})
	}
}

// orderIDs is o0, o1 and so on.
func orderIDs(n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = fmt.Sprint("o", i)
	}
	return ids
}

func (r *rig) ask(key string, o order) (receipt, error) {
	return consumer.SubmitAndWait[receipt](r.ctx(), r.JS, placeOrder, key, o)
}

// wantOnce waits for the work to end, and expects n orders, each with one row,
// one finished key and one event.
func (r *rig) wantOnce(n int) {
	r.t.Helper()
	r.waitIdle()
	r.wantCount(n, `SELECT count(*) FROM orders`)
	r.wantCount(n, `SELECT count(DISTINCT (scope, id)) FROM orders`)
	r.wantCount(n, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	events, keys := r.Messages("EVENTS"), map[string]bool{}
	for _, event := range events {
		keys[event.Header.Get(semel.HeaderKey)] = true
	}
	if len(events) != n || len(keys) != n {
		r.t.Errorf("got %d events with %d keys, want %d", len(events), len(keys), n)
	}
}

// wantNoAttemptSpent looks at every task but those with the given keys.
func (r *rig) wantNoAttemptSpent(except ...string) {
	r.t.Helper()
	r.wantCount(0, `SELECT count(*) FROM (SELECT key FROM semel.task_keys WHERE attempts > 1 UNION ALL SELECT key FROM semel.task_attempts WHERE attempt > 0) spent
		WHERE key <> ALL ($1)`, append([]string{}, except...))
}

// wantParked waits for the state, and checks the reason and the error's text.
func (r *rig) wantParked(key, state, reason, cause string) parked {
	r.t.Helper()
	p := r.waitParked(key, state)
	if p.Reason != reason || !strings.Contains(p.Error, cause) {
		r.t.Errorf("%q is %s for %s (%s), want %s (%s)", key, state, p.Reason, p.Error, reason, cause)
	}
	return p
}

// listen subscribes to a subject, and returns once the server knows.
func (r *rig) listen(subject string) chan *nats.Msg {
	r.t.Helper()
	messages := make(chan *nats.Msg, 4096)
	_, err := r.Conn.ChanSubscribe(subject, messages)
	must(r.t, err)
	must(r.t, r.Conn.Flush())
	return messages
}

func (r *rig) waitHealthy(w *consumer.Worker) {
	r.t.Helper()
	testenv.Eventually(r.t, "the worker is healthy", func() bool { return w.Health() == nil })
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}
