package broker_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

func newFeed(t *testing.T, env *testenv.Env, durable string) *broker.Feed {
	feed, err := broker.NewFeed(broker.FeedConfig{
		JetStream: env.JS, Stream: "TASKS", Durable: durable, Owner: "orders", Lease: time.Hour, Logger: testenv.Logger(t),
		Handled: func() []string { return []string{"tasks.order"} }, MaxBytes: func() int { return 1 << 20 },
	})
	must(t, err)
	return feed
}

func TestUnsafeDurableIsRefusedByTheNameOfItsSetting(t *testing.T) {
	env, ctx := testenv.New(t), t.Context()
	env.Stream("TASKS", "tasks.>")
	wantRefused := func(durable, setting string) {
		t.Helper()
		if err := newFeed(t, env, durable).Bind(ctx); !broker.Refused(err) || !strings.Contains(err.Error(), setting) {
			t.Errorf("got %v, want a refusal that names %s", err, setting)
		}
	}
	for name, config := range map[string]jetstream.ConsumerConfig{
		"AckPolicy-none":     {AckPolicy: jetstream.AckNonePolicy},
		"AckPolicy-all":      {AckPolicy: jetstream.AckAllPolicy},
		"BackOff":            {AckWait: time.Minute, BackOff: []time.Duration{3 * time.Second}},
		"MaxDeliver":         {MaxDeliver: 5},
		"HeadersOnly":        {HeadersOnly: true},
		"InactiveThreshold":  {InactiveThreshold: time.Hour},
		"PriorityGroups":     {PriorityPolicy: jetstream.PriorityPolicyOverflow, PriorityGroups: []string{"a"}},
		"MaxRequestMaxBytes": {MaxRequestMaxBytes: 1024},
		"FilterSubject":      {FilterSubject: "tasks.other"},
		"DeliverSubject":     {DeliverSubject: "push"},
	} {
		config.Durable = strings.ToLower(name)
		var err error
		if config.DeliverSubject != "" {
			_, err = env.JS.CreatePushConsumer(ctx, "TASKS", config)
		} else {
			_, err = env.JS.CreateConsumer(ctx, "TASKS", config)
		}
		must(t, err)
		setting, _, _ := strings.Cut(name, "-")
		wantRefused(config.Durable, setting)
	}
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, NoAck: true})
	wantRefused("orders", "NoAck")
}

// receiver asks for what its test puts in demands.
type receiver struct {
	demands  chan int
	received chan *nats.Msg
}

func (r receiver) AwaitDemand(ctx context.Context) broker.Demand {
	select {
	case tasks := <-r.demands:
		return broker.Demand{Tasks: tasks}
	case <-ctx.Done():
		return broker.Demand{}
	}
}

func (r receiver) Receive(msg *nats.Msg, _ schema.Message, _ int) bool {
	r.received <- msg
	return true
}

func TestFeedPullsWhatIsAskedForAndRepeatsOnlyWhatIsGivenBack(t *testing.T) {
	env, ctx := testenv.New(t), t.Context()
	env.Stream("TASKS", "tasks.>")
	for _, payload := range []string{"a", "b", "c"} {
		_, err := env.JS.Publish(ctx, "tasks.order", []byte(payload))
		must(t, err)
	}
	feed, r := newFeed(t, env, "orders"), receiver{make(chan int, 1), make(chan *nats.Msg, 10)}
	feed.Resume([]string{">"}, func(context.Context, []string) error { return nil })
	must(t, feed.Bind(ctx))
	running := pace.NewGroup(ctx)
	defer running.Stop()
	running.Go(func(ctx context.Context) {
		if err := feed.Run(ctx, r); err != nil {
			t.Error(err)
		}
	})
	wantProgress := func(acked, delivered uint64) {
		t.Helper()
		testenv.Eventually(t, "the durable has come as far as the feed", func() bool {
			p, err := feed.Progress(ctx)
			return err == nil && p.Acked == acked && p.Delivered == delivered
		})
	}

	r.demands <- 2
	a, b := testenv.Receive(t, "a", r.received), testenv.Receive(t, "b", r.received)
	feed.GiveBack(b, 0)
	feed.Ack(a)
	wantProgress(1, 2)

	r.demands <- 2
	got := map[string]bool{}
	for range 2 {
		msg := testenv.Receive(t, "b or c", r.received)
		got[string(msg.Data)] = true
		feed.Ack(msg)
	}
	if !got["b"] || !got["c"] {
		t.Errorf("got %v, want b and c", got)
	}
	wantProgress(3, 3)
}
