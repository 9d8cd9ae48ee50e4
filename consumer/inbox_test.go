package consumer_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/migrations"
)

func TestDuplicateGetsTheFirstResultAndSendsNothing(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		var calls atomic.Int32
		r.run(m.handle(r.worker(), placeCounting(&calls)))
		for range 2 {
			got, err := r.ask("k", order{ID: "o"})
			must(t, err)
			wantEqual(t, "result", got, receipt{ID: "o", Attempt: 1})
			r.wantOnce(1)
		}
		wantEqual(t, "handler calls", calls.Load(), 1)
		r.wantCount(1, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0 AND last_seen > finished_at`)
		r.wantCount(1, `SELECT count(*) FROM semel.relay_sent`)
	}, everyShortMode...)
}

func TestKeyReusedForOtherContentIsAConflict(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.run(m.handle(r.worker(), place))
		_, err := r.ask("k", order{ID: "o", Cents: 1})
		must(t, err)
		const record = `SELECT (outcome, fingerprint, result, finished_at)::text FROM semel.task_keys`
		before := testenv.Value[string](r.Env, record)
		if _, err := r.ask("k", order{ID: "o", Cents: 2}); !errors.Is(err, semel.ErrConflict) {
			t.Fatalf("got %v, want a conflict", err)
		}
		wantEqual(t, "the stored message", string(r.waitParked("k", "conflict").Payload), `{"id":"o","cents":2}`)
		wantEqual(t, "the first record", testenv.Value[string](r.Env, record), before)
		r.wantOnce(1)
	}, everyShortMode...)
}

func TestTwentyCopiesEnterTheHandlerOnce(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		g := newGate()
		for range 2 {
			w := m.handle(r.worker(), placeThen(g.pass))
			r.run(w)
			r.waitHealthy(w)
		}
		results := make(chan error, 20)
		for range cap(results) {
			go func() {
				got, err := r.ask("k", order{ID: "o"})
				if err == nil && got.ID != "o" {
					err = errors.New("a loser did not get the winner's result")
				}
				results <- err
			}()
		}
		g.waitEntered(t, 1)
		r.waitForLockWait()
		g.open()
		for range cap(results) {
			must(t, testenv.Receive(t, "an answer", results))
		}
		r.wantOnce(1)
		wantEqual(t, "handler calls", g.entered.Load(), 1)
		r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
	})
}

// The copy that finds its key busy is the very message that is running, so an
// ack would lose the task when that run comes to nothing.
func TestMessageThatIsRunningElsewhereIsNotAcked(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.natsProxy()
		g := newGate()
		r.redeliverSoon()
		r.order("o")
		stop := r.run(m.handle(r.worker(proxied, func(cfg *consumer.Config) {
			cfg.DrainTimeout, cfg.Concurrency = time.Millisecond, 1
		}), g.pass))
		proxy.DropHeartbeats(wirefault.Match{})
		g.waitEntered(t, 1)
		proxy.Cut()

		acks := r.listen("$JS.ACK.>")
		r.run(m.handle(r.worker(), place))
		for answer := "+WPI"; !strings.HasPrefix(answer, "-NAK {"); {
			if answer = string(testenv.Receive(t, "an answer to the broker", acks).Data); answer == "" || answer == "+ACK" {
				t.Fatal("the message was acked")
			}
		}
		stop()
		r.wantOnce(1)
	})
}

func TestDuplicateOfAParkedTaskIsAckedAndNotRun(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		var calls atomic.Int32
		r.run(m.handle(r.worker(), func(context.Context, pgx.Tx, *orderTask) error {
			calls.Add(1)
			return semel.RetryAfter(time.Hour, errors.New("not now"))
		}))
		r.order("o")
		r.waitParked("o", "retrying")
		r.order("o", "o")
		r.submit(placeOrder, "o", order{ID: "other"})
		r.waitAcked()
		wantEqual(t, "handler calls", calls.Load(), 1)
		wantEqual(t, "attempts", r.waitParked("o", "retrying").Attempts, 1)
		r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE due_at > now() + interval '50 minutes'`)
		r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'conflict'`)
	}, everyShortMode...)
}

func TestTwoConsumersEachRunAKeyOnce(t *testing.T) {
	r := newRig(t)
	r.order("o", "o")
	r.run(each.handle(r.worker(), place))
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Name = "billing" }), place))
	r.waitCount(2, `SELECT count(DISTINCT consumer) FROM semel.task_keys WHERE outcome = 'done' AND duplicates = 1`)
	r.wantCount(2, `SELECT count(*) FROM orders`)
}

func TestNewDurableOfTheSameConsumerRepeatsNothing(t *testing.T) {
	r := newRig(t)
	r.order("o")
	r.run(each.handle(r.worker(), place))
	r.wantOnce(1)
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Durable = "second" }), place))
	r.waitCount(1, `SELECT duplicates FROM semel.task_keys`)
	r.wantOnce(1)
}

func TestTwoSchemasInOneProcessDoNotMix(t *testing.T) {
	r := newRig(t)
	must(t, migrations.Up(t.Context(), r.Pool, "other"))
	r.order("o")
	r.run(each.handle(r.worker(), place))
	r.wantOnce(1)
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Schema, cfg.Durable, cfg.DisableRelay = "other", "other", true }), place))
	r.waitCount(2, `SELECT count(*) FROM orders`)
	r.order("p")
	r.waitCount(4, `SELECT count(*) FROM orders`)
	r.waitIdle()
	r.wantCount(2, `SELECT count(*) FROM other.relay_outbox`)
	r.wantCount(0, `SELECT sum(duplicates) FROM (TABLE semel.task_keys UNION ALL TABLE other.task_keys) k`)
	wantEqual(t, "events", len(r.Messages("EVENTS")), 2)
}

func TestHandoffKeepsTheKeyAndEmitDerivesOne(t *testing.T) {
	r := newRig(t)
	w, seen, child := r.worker(), make(chan semel.Identity, 3), make(chan string, 1)
	consumer.Handle(w, "tasks.hop", func(ctx context.Context, _ pgx.Tx, task *consumer.Task[int]) (struct{}, error) {
		switch seen <- semel.FromContext(ctx); task.Data {
		case 0:
			task.Handoff("again", "tasks.hop", 1)
		case 1:
			child <- task.Emit("next", "tasks.hop", 2)
		}
		return struct{}{}, nil
	})
	r.run(w)
	must(t, consumer.Submit(semel.WithScope(r.ctx(), "acme"), r.JS, "tasks.hop", "k", 0))
	first := testenv.Receive(t, "the task", seen)
	wantEqual(t, "the task", first, semel.Identity{Key: "k", Scope: "acme"})
	handed := testenv.Receive(t, "the handoff", seen)
	wantEqual(t, "the handoff", handed, first.Handoff("orders", "again"))
	emitted := testenv.Receive(t, "the child", seen)
	wantEqual(t, "the child", emitted, handed.Child("orders", "next"))
	wantEqual(t, "the key that Emit returned", <-child, emitted.Key)
}
