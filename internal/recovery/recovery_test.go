package recovery_test

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
)

const held = `SELECT count(*) FROM semel.task_pending WHERE state = 'held'`

func TestRecoverBringsBackEveryRowAndRepeatsNoCharge(t *testing.T) {
	r := newRig(t)
	work := calling(r.bank.withLookup())
	stop := r.start(work)
	r.submit("tasks.short", "kept", 50)
	r.awaitOrders(50)
	stop()
	restore := r.backUp()
	stop = r.start(work)
	r.submit("tasks.short", "lost", 50)
	r.submit("tasks.long", "paid", 10)
	r.awaitOrders(110)
	stop()
	r.wantAlarm(false)
	r.submit("tasks.long", "not-yet-paid", 2)

	restore()
	r.wantAlarm(true) // No worker has run yet.
	if from := r.recover().From; from != 51 {
		t.Errorf("rewound to %d, want 51", from)
	}
	r.wantAlarm(false)
	r.start(work)
	r.awaitOrders(112)
	r.wantCharges(12)
	if r.Count(`SELECT count(*) FROM semel.journal_effects, semel.recovery_losses WHERE key LIKE 'not-yet%' AND deadline - interval '2 s' > noticed_at + interval '2.1 s'`) != 2 {
		t.Error("absence counted before a lost call's timeout and settle time had passed")
	}
}

func TestRunningWorkerLatchesTheAlarmAndStopsCalls(t *testing.T) {
	r := newRig(t)
	metrics := metric.NewManualReader()
	alarmGauge := func() int64 {
		var collected metricdata.ResourceMetrics
		_ = metrics.Collect(t.Context(), &collected)
		for _, m := range collected.ScopeMetrics[0].Metrics {
			if m.Name == "semel.postgres.lost" {
				return m.Data.(metricdata.Gauge[int64]).DataPoints[0].Value
			}
		}
		return -1
	}
	restore := r.backUp() // Not even the first beat survives.
	r.start(calling(r.bank.withLookup()), func(cfg *consumer.Config) {
		cfg.MeterProvider = metric.NewMeterProvider(metric.WithReader(metrics))
	})
	r.submit("tasks.long", "lost", 2)
	r.awaitOrders(2)
	restore()
	testenv.Eventually(t, "the gauge", func() bool { return alarmGauge() == 1 })

	r.submit("tasks.long", "new", 1)
	r.submit("tasks.short", "short", 1)
	r.await(1, `SELECT count(*) FROM semel.task_pending WHERE error LIKE '%semel recover%'`)
	r.awaitOrders(1)
	r.wantAlarm(true) // The beat has caught up by now.
	r.wantCharges(2)
	r.recover()
	r.awaitOrders(4)
	r.wantCharges(3)
	testenv.Eventually(t, "the gauge to fall", func() bool { return alarmGauge() == 0 })
}

func TestCallWithNoLookupIsHeldForOldWorkOnly(t *testing.T) {
	t.Parallel()
	for _, subject := range []string{"tasks.long", "tasks.parent"} {
		t.Run(subject, func(t *testing.T) {
			r := newRig(t)
			work := calling(r.bank.blind())
			r.lose(subject, 1, work)
			if subject == "tasks.parent" { // Only the child that the parent sends anew is left, and that is younger than the alarm.
				tasks, err := r.JS.Stream(t.Context(), "TASKS")
				check(t, err)
				check(t, tasks.DeleteMsg(t.Context(), 3))
			}
			r.recover()
			r.start(work)
			r.submit(subject, "new", 1)
			r.await(1, held+` AND reason = 'effect_unknown'`)
			r.awaitOrders(2)
			r.wantCharges(2)

			_, err := r.admin.Do(t.Context(), admin.Request{Action: admin.ResolveAbsent, Actor: "ada", Filter: admin.Filter{State: "unknown"}})
			check(t, err)
			r.awaitOrders(3)
			r.wantCharges(3)
		})
	}
}

func TestKeyWindowCountsFromTheSurvivingBeat(t *testing.T) {
	t.Parallel()
	for name, age := range map[string]string{"open": "1 min", "closed": "2 hours"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			charge := r.bank.blind()
			charge.KeyWindow = time.Hour
			r.lose("tasks.long", 1, calling(charge))
			r.Exec(`UPDATE semel.recovery_beats SET at = at - $1::text::interval`, age)
			r.recover()
			r.start(calling(charge))
			if name == "closed" {
				r.await(1, held)
				r.wantCharges(1)
				return
			}
			r.awaitOrders(2)
			if calls := r.bank.references(); len(calls) != 2 || calls[0] != calls[1] {
				t.Errorf("the references were %q, want one, sent twice", calls)
			}
		})
	}
}

func TestRunThatMakesANewMemoIsHeldBeforeItsNextCall(t *testing.T) {
	r := newRig(t)
	charge := r.bank.withLookup()
	work := func(ctx context.Context, _ *task) error {
		label, err := effect.Memo(ctx, "plan", func(context.Context) (string, error) { return rand.Text(), nil })
		if err == nil {
			_, err = charge.Do(ctx, label, 100)
		}
		return err
	}
	r.lose("tasks.long", 1, work)
	r.recover()
	r.start(work)
	r.await(1, held+` AND error LIKE '%memo plan was made anew%'`)
	r.wantCharges(1)
	ref := testenv.Value[string](r.Env, `SELECT id::text FROM semel.task_pending`)
	_, err := r.admin.Do(t.Context(), admin.Request{Action: admin.Redrive, Actor: "ada", Filter: admin.Filter{Refs: []string{ref}}})
	check(t, err)
	r.awaitOrders(2)
}

func TestDurableThatCannotBeResetIsMadeAgain(t *testing.T) {
	r := newRig(t)
	_, err := r.JS.CreateConsumer(t.Context(), "TASKS", jetstream.ConsumerConfig{Durable: "shop", DeliverPolicy: jetstream.DeliverNewPolicy})
	check(t, err)
	r.lose("tasks.short", 3, nil)
	r.recover()
	r.start(nil)
	r.awaitOrders(4)
}

func TestRecoverSaysWhatAWorkQueueCannotBringBack(t *testing.T) {
	r := newRig(t)
	check(t, r.JS.DeleteStream(t.Context(), "TASKS"))
	r.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: jetstream.WorkQueuePolicy})
	r.lose("tasks.short", 1, nil)
	if got := r.recover(); got.From != 0 || !strings.Contains(got.Shortfall, "sent again") {
		t.Errorf("recovered %+v", got)
	}
}

func TestCopiesThatBeatTogetherRaiseNoAlarmAndFallSilent(t *testing.T) {
	r := newRig(t)
	for range 3 {
		r.start(nil)
	}
	r.submit("tasks.short", "k", 100)
	r.awaitOrders(100)
	r.await(1, `SELECT count(*) FROM semel.recovery_beats WHERE at < now() - interval '3 s'`)
	r.wantAlarm(false)
}

func TestStartingAfreshOnBothServersIsNoLoss(t *testing.T) {
	r := newRig(t)
	r.lose("tasks.short", 1, nil)
	check(t, r.JS.DeleteStream(t.Context(), "TASKS"))
	r.Stream("TASKS", "tasks.>")
	r.start(nil)
	r.submit("tasks.short", "new", 1)
	r.awaitOrders(2)
	r.wantAlarm(false)
}

func TestAccountThatMayNotUseTheMirrorWorksWithoutIt(t *testing.T) {
	t.Parallel()
	for _, denied := range []string{"$JS.API.STREAM.*.SEMEL_BEATS", "_SEMEL.>"} {
		t.Run(denied, func(t *testing.T) {
			r := newRig(t, relaytest.Denying(denied))
			r.start(calling(r.bank.blind()), func(cfg *consumer.Config) { cfg.JetStream = r.Limited() })
			r.submit("tasks.long", "k", 3)
			r.awaitOrders(3)
			r.wantCharges(3)
			r.wantAlarm(false)
		})
	}
}
