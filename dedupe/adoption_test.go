package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
)

// handle is the hand-written worker of docs/adopting.md.
func handle(ctx context.Context, pool *pgxpool.Pool, inbox *dedupe.Inbox, msg jetstream.Msg) error {
	id, err := semel.FromHeader(msg.Headers())
	if errors.Is(err, semel.ErrNoKey) {
		id.Key = msg.Headers().Get(jetstream.MsgIDHeader)
	} else if err != nil {
		return err
	}
	ctx = semel.NewContext(ctx, id)
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		fresh, err := inbox.Claim(ctx, tx, dedupe.FingerprintOf(msg.Subject(), msg.Data()))
		if fresh {
			_, err = place(ctx, tx)
		}
		return err
	})
}

// worker runs a consumer called orders, until stop or the end of the test.
func (r *rig) worker(cfg consumer.Config, register func(*consumer.Worker)) (stop func()) {
	cfg.Pool, cfg.JetStream, cfg.Stream, cfg.Name, cfg.Logger = r.Pool, r.JS, "TASKS", "orders", testenv.Logger(r.t)
	w, err := consumer.New(cfg)
	r.check(err)
	register(w)
	return r.Go(r.t.Context(), w.Run)
}

func TestWorkerMovesOverAndBackOnOneDurable(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	durable, err := r.Stream("TASKS", "tasks.>").CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable: "legacy", AckPolicy: jetstream.AckExplicitPolicy, AckWait: 2 * time.Second, MaxDeliver: 50,
	})
	r.check(err)
	inbox := r.inbox(dedupe.Config{})
	var byOld, byNew atomic.Int32
	startOld := func() (stop func()) {
		consuming, err := durable.Consume(func(msg jetstream.Msg) {
			if byOld.Add(1); handle(ctx, r.Pool, inbox, msg) == nil {
				_ = msg.Ack() // A lost one brings a duplicate, which is the point.
			}
		}, jetstream.PullMaxMessages(2))
		r.check(err)
		stop = sync.OnceFunc(func() { consuming.Drain(); <-consuming.Closed() })
		t.Cleanup(stop)
		return stop
	}
	// Each round sends new tasks, and a copy of every earlier one, with the key in
	// the other header.
	sent := 0
	round := func() {
		t.Helper()
		var last *jetstream.PubAck
		for i := range sent + 4 {
			header := nats.Header{semel.HeaderKey: {fmt.Sprint("k", i)}}
			if i >= sent {
				header = nats.Header{jetstream.MsgIDHeader: header[semel.HeaderKey]}
			}
			last, err = r.JS.PublishMsg(ctx, &nats.Msg{Subject: "tasks.place", Header: header, Data: fmt.Appendf(nil, `{"n": %d}`, i)})
			r.check(err)
		}
		sent += 4
		testenv.Eventually(t, "every task to be acked", func() bool {
			now, err := r.JS.Consumer(ctx, "TASKS", "legacy")
			return err == nil && now.CachedInfo().Delivered.Stream == last.Sequence && now.CachedInfo().NumAckPending == 0
		})
		r.wantOrders(sent)
	}

	stopOld := startOld()
	round()
	config := durable.CachedInfo().Config
	config.MaxDeliver = -1
	updated, err := r.JS.UpdateConsumer(ctx, "TASKS", config)
	r.check(err)
	stopNew := r.worker(consumer.Config{Durable: "legacy"}, func(w *consumer.Worker) {
		consumer.Handle(w, "tasks.place", func(ctx context.Context, tx pgx.Tx, _ *consumer.Task[struct{ N int }]) (int, error) {
			byNew.Add(1)
			return place(ctx, tx)
		})
	})
	byOld.Store(0)
	testenv.Eventually(t, "both to take tasks side by side", func() bool { round(); return byOld.Load() > 0 && byNew.Load() > 0 })
	stopOld()
	round()
	startOld()
	round()
	stopNew()
	round()

	if keys, pending := r.Count(`SELECT count(DISTINCT key) FROM orders`), r.Count(`SELECT count(*) FROM semel.task_pending`); keys != sent || pending != 0 {
		t.Errorf("%d of %d keys ran, and %d tasks are parked", keys, sent, pending)
	}
	after, err := r.JS.Consumer(ctx, "TASKS", "legacy")
	r.check(err)
	if got, want := after.CachedInfo().Config, updated.CachedInfo().Config; !reflect.DeepEqual(got, want) {
		t.Errorf("the durable was changed:\n got %+v\nwant %+v", got, want)
	}
}

// For a durable whose kind or AckPolicy rules it out, and producers that send no key.
func TestWorkerMovesOverOnASecondDurableWithKeysFromPositions(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	tasks, inbox := r.Stream("TASKS", "tasks.>"), r.inbox(dedupe.Config{})
	legacy, err := tasks.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "legacy", AckPolicy: jetstream.AckAllPolicy})
	r.check(err)
	consuming, err := legacy.Consume(func(msg jetstream.Msg) {
		at, err := msg.Metadata()
		if err != nil {
			t.Error(err)
			return
		}
		key, err := consumer.PositionKey(consumer.Message{Stream: at.Stream, Sequence: at.Sequence.Stream, StoredAt: at.Timestamp})
		if err == nil {
			_, err = dedupe.Do(r.key(key), inbox, dedupe.FingerprintOf(msg.Subject(), msg.Data()), place)
		}
		if err = errors.Join(err, msg.Ack()); err != nil {
			t.Error(err)
		}
	})
	r.check(err)
	stopOld := sync.OnceFunc(func() { consuming.Drain(); <-consuming.Closed() })
	defer stopOld()
	sent := 0
	round := func(durables ...string) {
		t.Helper()
		for range 20 {
			_, err := r.JS.Publish(ctx, "tasks.place", []byte(`{}`))
			r.check(err)
			sent++
		}
		for _, name := range durables {
			testenv.Eventually(t, name+" to ack every task", func() bool {
				now, err := tasks.Consumer(ctx, name)
				return err == nil && now.CachedInfo().AckFloor.Stream == uint64(sent)
			})
		}
		r.wantOrders(sent)
	}

	round("legacy")
	_, err = tasks.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable: "second", DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: uint64(sent) + 1,
	})
	r.check(err)
	round("legacy")
	r.worker(consumer.Config{Durable: "second", Key: consumer.PositionKey}, func(w *consumer.Worker) {
		consumer.Handle(w, "tasks.place", func(ctx context.Context, tx pgx.Tx, _ *consumer.Task[struct{}]) (int, error) { return place(ctx, tx) })
	})
	round("legacy", "second")
	stopOld()
	round("second")
	if parked := r.Count(`SELECT count(*) FROM semel.task_pending`); parked != 0 {
		t.Errorf("%d tasks are parked", parked)
	}
}

func TestInboxLeavesAWorkersUnfinishedTasksAlone(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	r.Stream("TASKS", "tasks.>")
	inbox, release := r.inbox(dedupe.Config{}), make(chan struct{})
	r.worker(consumer.Config{}, func(w *consumer.Worker) {
		consumer.HandleLong(w, "tasks.place", func(_ context.Context, task *consumer.LongTask[struct{ Cents int }]) (int, error) {
			if task.Key == "dead" {
				return 0, semel.Permanent(errors.New("declined"))
			}
			select {
			case <-release:
			case <-ctx.Done():
			}
			return 42, nil
		})
	})
	for key, want := range map[string]error{"running": semel.ErrRunning, "dead": semel.ErrParked} {
		r.check(consumer.Submit(ctx, r.JS, "tasks.place", key, map[string]int{"cents": 100}))
		testenv.Eventually(t, "the task to be "+key, func() bool {
			return r.Count(`SELECT count(*) FROM semel.task_pending WHERE key = $1 AND state = $1`, key) == 1
		})
		if fresh, err := r.claimAndPlace(r.key(key), inbox, "", content); fresh || !errors.Is(err, want) {
			t.Errorf("Claim gave %v, %v, want %v", fresh, err, want)
		}
	}
	if _, err := dedupe.Do(r.key("dead"), inbox, content, place); !errors.Is(err, semel.ErrParked) {
		t.Errorf("Do gave %v, want %v", err, semel.ErrParked)
	}
	close(release)
	if got, err := dedupe.Do(r.key("running"), inbox, content, place); got != 42 || err != nil {
		t.Errorf("Do gave %d, %v, want the worker's result", got, err)
	}

	id, err := dedupe.Do(r.key("by Do"), inbox, content, place)
	r.check(err)
	waiting, cancel := context.WithTimeout(ctx, testenv.Timeout)
	defer cancel()
	if got, err := consumer.SubmitAndWait[int](waiting, r.JS, "tasks.place", "by Do", map[string]int{"cents": 100}); got != id || err != nil {
		t.Errorf("the worker gave %d, %v, want the result of Do", got, err)
	}
	r.wantOrders(1)
}

func TestAdoptionGuideShowsTheTestedWorker(t *testing.T) {
	t.Parallel()
	guide, guideErr := os.ReadFile("../docs/adopting.md")
	source, sourceErr := os.ReadFile("adoption_test.go")
	if err := errors.Join(guideErr, sourceErr); err != nil {
		t.Fatal(err)
	}
	_, code, _ := strings.Cut(string(guide), "```go\nfunc handle")
	if code, _, _ = strings.Cut(code, "```"); code == "" || !strings.Contains(string(source), code) {
		t.Error("the guide's handle function is not the one that is tested")
	}
}
