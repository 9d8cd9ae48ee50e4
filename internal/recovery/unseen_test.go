package recovery_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/testing/testenv"
)

func withoutRelay(cfg *consumer.Config) { cfg.DisableRelay = true }

func TestMessageThatComesBackWithTheOutboxRepeatsNoCharge(t *testing.T) {
	r := newRig(t)
	r.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Duplicates: 100 * time.Millisecond})
	charge := calling(r.bank.withLookup())
	stop := r.start(charge, withoutRelay)
	r.submit("tasks.parent", "parent", 1)
	r.submit("tasks.short", "kept", 1)
	r.await(1, `SELECT count(*) FROM semel.relay_unsent`)
	r.awaitOrders(1)
	stop()
	restore := r.backUp()
	stop = r.start(charge)
	r.awaitOrders(2)
	stop()
	restore()

	stop = r.start(charge, withoutRelay)
	r.await(1, `SELECT count(*) FROM semel.recovery_losses`)
	stop()
	r.OutlastWindow()
	r.start(charge)
	r.awaitOrders(2)
	r.wantCharges(1)
}

func TestLossOfTasksThatWereOnlyQueuedIsNoticed(t *testing.T) {
	r := newRig(t)
	r.start(func(context.Context, *task) error { return semel.Snooze(time.Hour) }, func(cfg *consumer.Config) {
		cfg.OrderingKey = func(consumer.Message) (string, error) { return "one", nil }
	})
	r.submit("tasks.long", "head", 1)
	r.await(1, `SELECT count(*) FROM semel.task_pending WHERE reason = 'snoozed'`)
	r.await(1, `SELECT count(*) FROM semel.recovery_beats WHERE at < now() - interval '3 s'`)
	beat := r.Count(`SELECT beat FROM semel.recovery_beats`)
	r.submit("tasks.short", "behind", 3)
	testenv.Eventually(t, "a beat after their acks", func() bool {
		return r.Count(`SELECT count(*) FROM semel.recovery_beats WHERE beat > $1 AND acked_through = 4`, beat) == 1
	})
}

// absentMirror is a broker whose stream of beats has no leader for a while.
type absentMirror struct {
	jetstream.JetStream
	away atomic.Bool
}

func (js *absentMirror) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	if name == recovery.MirrorStream && js.away.Load() {
		return nil, context.DeadlineExceeded
	}
	return js.JetStream.Stream(ctx, name)
}

func TestCallsGoOnWithoutTheMirrorWhilePostgresIsTheSame(t *testing.T) {
	r := newRig(t)
	js := &absentMirror{JetStream: r.JS}
	r.start(calling(r.bank.blind()), func(cfg *consumer.Config) { cfg.JetStream = js })
	r.submit("tasks.short", "first", 1)
	r.awaitOrders(1)
	js.away.Store(true)
	r.Pool.Reset()
	r.submit("tasks.long", "second", 1)
	r.awaitOrders(2)
	r.wantCharges(1)
}

func TestNoCallIsMadeOnAnotherPostgresUntilTheMirrorAnswers(t *testing.T) {
	r := newRig(t)
	stop := r.start(func(context.Context, *task) error { return semel.Snooze(time.Hour) })
	r.submit("tasks.long", "parked", 1)
	r.submit("tasks.short", "kept", 1)
	r.await(1, `SELECT count(*) FROM semel.task_pending WHERE reason = 'snoozed'`)
	r.awaitOrders(1)
	stop()
	r.Exec(`UPDATE semel.task_pending SET due_at = now()`)
	restore := r.backUp()
	charge := calling(r.bank.withLookup())
	stop = r.start(charge)
	r.awaitOrders(2)
	stop()
	restore()

	js := &absentMirror{JetStream: r.JS}
	js.away.Store(true)
	r.start(charge, func(cfg *consumer.Config) { cfg.JetStream = js })
	r.await(1, `SELECT count(*) FROM semel.task_pending WHERE reason = 'effect_paused' AND error LIKE '%SEMEL_BEATS%'`)
	r.wantCharges(1)
	js.away.Store(false)
	r.Exec(`UPDATE semel.task_pending SET due_at = now() WHERE state = 'retrying'`)
	r.awaitOrders(2)
	r.wantCharges(1)
}

func TestRetiredConsumerKeepsNoOtherFromRecovering(t *testing.T) {
	r := newRig(t)
	runRetired := func(key string, total int) {
		w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "EVENTS", Name: "retired", Logger: testenv.Logger(t)})
		check(t, err)
		consumer.Handle(w, "events.old", func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) { return 0, nil })
		defer r.Go(t.Context(), w.Run)()
		r.submit("events.old", key, 1)
		r.await(total, `SELECT count(*) FROM semel.task_keys WHERE consumer = 'retired'`)
	}
	runRetired("before", 1)
	r.run("kept", 1, 1)
	restore := r.backUp()
	runRetired("after", 2)
	r.run("lost", 1, 2)
	check(t, r.JS.DeleteConsumer(t.Context(), "EVENTS", "retired"))
	restore()

	recovered, err := r.admin.Recover(t.Context(), admin.RecoverRequest{Actor: "ada"})
	if len(recovered) != 1 || recovered[0].Consumer != "shop" || err == nil || !strings.Contains(err.Error(), "consumer retired") {
		t.Fatalf("recovered %+v: %v", recovered, err)
	}
	r.run("", 0, 2)
}
