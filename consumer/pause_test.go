package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/schema/pause"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

// pause returns once Postgres has it. A worker that is already running may take pause.HeededWithin more.
func (r *rig) pause(what admin.PauseRequest) (resume func()) {
	r.t.Helper()
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(r.t, err)
	what.Actor, what.Force = "test", true
	_, err = operator.Pause(r.ctx(), what)
	must(r.t, err)
	return func() {
		r.t.Helper()
		_, err := operator.Resume(r.ctx(), what)
		must(r.t, err)
	}
}

// pauseHeeded also waits for as long as the promise allows.
func (r *rig) pauseHeeded(what admin.PauseRequest) (resume func()) {
	r.t.Helper()
	resume = r.pause(what)
	time.Sleep(pause.HeededWithin)
	return resume
}

var (
	wholeConsumer = admin.PauseRequest{Consumer: "orders"}
	scopeAcme     = admin.PauseRequest{Consumer: "orders", Scope: "acme"}
)

func TestAPausedScopeWaitsWhileOthersGoOn(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		resume := r.pause(scopeAcme)
		r.orderIn("acme", orderIDs(100)...)
		must(t, consumer.Submit(semel.WithScope(r.ctx(), "acme"), r.JS, placeOrder, "late", order{}, outbox.Expires(tomorrow())))
		r.orderIn("other", "a", "b")
		stop := r.run(m.placing(r.worker(), anything))
		r.waitOutcomes("a done, b done")
		r.waitAcked()
		stop()

		ctx, skipped := skippable()
		skipped.Store(true)
		r.runIn(ctx, m.placing(r.worker(), anything))
		r.orderIn("other", "c")
		r.waitOutcomes("a done, b done, c done")
		resume()
		r.waitCount(104, `SELECT count(*) FROM semel.task_keys WHERE finished_at IS NOT NULL`)
		r.wantCount(103, `SELECT count(*) FROM orders WHERE attempt = 1`)
		r.WantRows(`SELECT key FROM semel.task_keys WHERE outcome = 'expired'`, "late")
	})
}

func TestAPausedConsumerRunsNoFreshDueOrWokenTask(t *testing.T) {
	r := newRig(t)
	var paused atomic.Bool
	think := func(ctx context.Context, task *longTask) (err error) {
		switch {
		case paused.Load():
			t.Errorf("the task %s ran in the pause", task.Key)
		case task.Key == "woken":
			_, err = await.Signal[bool](ctx, "go", time.Hour)
		case task.Key == "due":
			err = await.Sleep(ctx, "nap", time.Hour)
		}
		return err
	}
	r.order("woken", "due")
	metrics := sdkmetric.NewManualReader()
	r.run(r.longWorker(think, func(cfg *consumer.Config) {
		cfg.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics))
	}))
	r.run(r.longWorker(think))
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	resume := r.pauseHeeded(wholeConsumer)
	paused.Store(true)

	r.order(orderIDs(100)...)
	r.Exec(`UPDATE semel.journal_waits SET deadline = now() WHERE key = 'due'; UPDATE semel.task_pending SET due_at = now() WHERE key = 'due'`)
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(t, err)
	_, err = client.Signal(r.ctx(), nil, "woken", "go", true)
	must(t, err)
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE key IN ('woken', 'due') AND due_at < now() - interval '1500 ms'`)
	wantEqual(t, "the gauge", pausesGauge(t, metrics), "map[consumer:1 effect:0 scope:0 subject:0]")
	state, err := client.State(r.ctx(), "woken")
	must(t, err)
	wantEqual(t, "the state says that it is paused", state.Paused, true)

	paused.Store(false)
	resume()
	r.wantOnce(102)
	r.wantNoAttemptSpent()
}

func pausesGauge(t *testing.T, reader *sdkmetric.ManualReader) string {
	var all metricdata.ResourceMetrics
	must(t, reader.Collect(t.Context(), &all))
	byKind := map[string]int64{}
	for _, m := range all.ScopeMetrics[0].Metrics {
		if gauge, ok := m.Data.(metricdata.Gauge[int64]); ok && m.Name == "semel.pauses" {
			for _, point := range gauge.DataPoints {
				kind, _ := point.Attributes.Value("semel.kind")
				byKind[kind.AsString()] = point.Value
			}
		}
	}
	return fmt.Sprint(byKind)
}

func TestARunningTaskMakesNoNewCallInAPause(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		what   admin.PauseRequest
		reason string
	}{
		"consumer":             {wholeConsumer, "paused"},
		"scope":                {scopeAcme, "paused"},
		"subject":              {admin.PauseRequest{Consumer: "orders", Subject: "tasks.*.place"}, "paused"},
		"effect":               {admin.PauseRequest{Consumer: "orders", Effect: "charge"}, "effect_paused"},
		"effect of every copy": {admin.PauseRequest{Effect: "charge"}, "effect_paused"},
	} {
		t.Run(name, func(t *testing.T) {
			r, bank, model := newRig(t), new(longBank), newGate()
			var runs, asked atomic.Int32
			r.orderIn("acme", "o1")
			r.run(r.longWorker(func(ctx context.Context, _ *longTask) error {
				runs.Add(1)
				_, err := effect.Memo(ctx, "plan", func(ctx context.Context) (int32, error) { return asked.Add(1), model.pass(ctx, nil, nil) })
				if err != nil {
					return err
				}
				if _, err := bank.blind().Do(ctx, "card", 1); err != nil && (!errors.Is(err, effect.ErrPaused) || !effect.MustReturn(err)) {
					t.Errorf("the call gave %v", err)
				}
				return nil // A handler cannot swallow the pause.
			}, attemptsOf(1)))
			model.waitEntered(t, 1)
			resume := r.pauseHeeded(c.what)
			model.open()
			r.wantParked("o1", "retrying", c.reason, "semel resume")
			r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE due_at < now() - interval '1 s'`)
			wantEqual(t, "calls in the pause", bank.calls.Load(), 0)

			resume()
			r.wantOnce(1)
			r.wantNoAttemptSpent()
			wantEqual(t, "runs, memos and calls", fmt.Sprint(runs.Load(), asked.Load(), bank.calls.Load()), "2 1 1")
		})
	}
}

func TestTasksThatAWorkerAlreadyHasDoNotStartInAPause(t *testing.T) {
	inOrderedModes(t, func(t *testing.T, r *rig, m mode) {
		var paused atomic.Bool
		slow := newGate()
		r.order(numbered("a", 0, 12)...)
		r.run(m.placing(r.worker(byAccount), func(ctx context.Context, task *orderTask) error {
			if paused.Load() {
				t.Errorf("the task %s started in the pause", task.Key)
			}
			if task.Key == "a-3" {
				return slow.pass(ctx, nil, nil)
			}
			return nil
		}))
		slow.waitEntered(t, 1)
		resume := r.pauseHeeded(wholeConsumer)
		paused.Store(true)
		slow.open()
		r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE NOT behind AND token IS NULL AND due_at < now() - interval '1 s'`)
		r.order(numbered("a", 12, 20)...)
		paused.Store(false)
		resume()
		r.waitPlaced("a", upTo(20))
		r.wantNoAttemptSpent()
	}, each, group, pipelined, long)
}

func TestAPausedSubjectKeepsTheOrderOfItsKeys(t *testing.T) {
	r := newOrderedRig(t)
	resume := r.pause(admin.PauseRequest{Consumer: "orders", Subject: "tasks.orders.urgent"})
	r.order("a-1")
	r.submit("tasks.orders.urgent", "a-2", order{ID: "a-2"})
	r.order("a-3", "b-1")
	w := r.worker(byAccount)
	consumer.Handle(w, "tasks.orders.*", func(ctx context.Context, tx pgx.Tx, task *orderTask) (int, error) {
		return 0, place(ctx, tx, task)
	}, consumer.GroupCommit(64))
	r.run(w)
	r.waitOutcomes("a-1 done, b-1 done")
	r.order("b-2")
	r.waitOutcomes("a-1 done, b-1 done, b-2 done")
	resume()
	r.waitPlaced("a", "1 2 3")
}

func TestAPausedScopeDoesNotHoldUpTheLineOfALimit(t *testing.T) {
	r := newRig(t)
	q := &quota{Limit: effect.Limit{Name: "exports", AtOnce: 1}}
	r.Exec(`INSERT INTO semel.journal_permits VALUES ('exports', '', gen_random_uuid(), now() + '1 hour')`)
	r.orderIn("acme", orderIDs(60)...)
	r.orderIn("other", "o60")
	r.run(r.longWorker(q.call, concurrencyOf(3)))
	r.waitCount(61, inLine)
	resume := r.pause(scopeAcme)
	r.Exec(`DELETE FROM semel.journal_permits`)
	wantEqual(t, "the first call", q.waitServed(t, 1)[0], 60)
	resume()
	r.wantOnce(61)
}

func TestAPausedEffectIsNotCalledWithoutAWorkerEither(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	resume := r.pause(admin.PauseRequest{Effect: "charge"})
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "script"})
	must(t, err)
	charge := func() error {
		_, err := bank.blind().Do(ledger.Context(semel.WithKey(r.ctx(), "k")), "card", 1)
		return err
	}
	wantError(t, charge(), "an operator has paused the effect charge")
	resume()
	testenv.Eventually(t, "the call is made", func() bool { return charge() == nil })
	wantEqual(t, "calls", bank.calls.Load(), 1)
}

func TestAPauseOutlastsARename(t *testing.T) {
	r := newRig(t)
	r.order("a")
	stop := r.run(each.placing(r.worker(), anything))
	r.wantOnce(1)
	r.pause(scopeAcme)
	stop()
	r.orderIn("acme", "b")
	r.order("c")
	r.run(each.placing(r.worker(func(cfg *consumer.Config) { cfg.Name, cfg.FormerName = "purchases", "orders" }), anything))
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'b' AND state = 'queued'`)
	r.waitCount(2, `SELECT count(*) FROM orders`)
}
