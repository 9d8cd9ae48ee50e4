//go:build slow || deployment

package consumer_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestLongLeaseIsRenewedAtEveryIsolationLevel(t *testing.T) {
	t.Parallel()
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		t.Run(string(level), func(t *testing.T) {
			const lease = 6 * time.Second // long enough for a loaded machine to renew it in time
			r, thinking, writing := newRig(t), newGate(), newGate()
			handler := func(ctx context.Context, task *longTask) error {
				if err := thinking.pass(ctx, nil, nil); err != nil {
					return err
				}
				_, err := task.Tx(ctx)
				return errors.Join(err, writing.pass(ctx, nil, nil))
			}
			for range 2 {
				r.run(r.longWorker(handler, leaseOf(lease), func(cfg *consumer.Config) { cfg.Isolation = level }))
			}
			r.order("o1", "o1")
			outlastLease := func(g *gate) {
				g.waitEntered(t, 1)
				end := testenv.Value[time.Time](r.Env, `SELECT due_at + interval '0.7 s' FROM semel.task_pending`)
				r.waitCount(1, `SELECT (clock_timestamp() > $1)::int`, end)
				g.open()
			}
			outlastLease(thinking)
			outlastLease(writing)
			r.wantOnce(1)
			wantEqual(t, "runs", thinking.entered.Load(), 1)
		})
	}
}

func TestLongOutageSpendsNoAttemptAndLosesNoAnswer(t *testing.T) {
	t.Parallel()
	for _, step := range []probe.Step{probe.AfterClaim, probe.BeforeMemo, probe.BeforeIntent, probe.AfterCall, probe.AfterOutcome, probe.BeforeCommit} {
		t.Run(string(step), func(t *testing.T) {
			r, bank := newRig(t), new(longBank)
			proxy, proxied := r.postgresProxy()
			var struck atomic.Bool
			cut := make(chan *wirefault.Fault, 1)
			r.runIn(probe.With(context.Background(), func(e probe.Event) {
				if e.Step == step && !struck.Swap(true) {
					cut <- proxy.Cut()
				}
			}), r.longWorker(func(ctx context.Context, task *longTask) error {
				if _, err := effect.Memo(ctx, "plan", func(context.Context) (int, error) { return 1, nil }); err != nil {
					return errors.New(err.Error()) // Agents pass errors on as text.
				}
				return longCalling(bank.withLookup(), "a")(ctx, task)
			}, proxied, attemptsOf(1), leaseOf(time.Second)))
			r.order("o1")
			fault := testenv.Receive(t, "the outage", cut)
			testenv.Eventually(t, "the worker has tried several times", func() bool { return fault.Fired() > 20 })
			fault.Stop()
			r.wantOnce(1)
			wantEqual(t, "calls", bank.calls.Load(), 1)
			r.wantNoAttemptSpent()
		})
	}
}
