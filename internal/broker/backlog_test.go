package broker_test

import (
	"fmt"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

func TestBacklogIsWhatTheDurableWillGetAndHasNotAcked(t *testing.T) {
	env, ctx := testenv.New(t), t.Context()
	env.StreamWith(jetstream.StreamConfig{Name: "WORK", Subjects: []string{"work.>"}})
	publish := func(subject string) {
		_, err := env.JS.Publish(ctx, subject, nil)
		must(t, err)
	}
	want := func(when string, want bool) {
		t.Helper()
		empty, err := broker.Drained(ctx, env.JS, "WORK", "d")
		if must(t, err); empty != want {
			t.Errorf("%s: empty is %t", when, empty)
		}
	}
	publish("work.a")
	durable, err := env.JS.CreateConsumer(ctx, "WORK", jetstream.ConsumerConfig{
		Durable: "d", DeliverPolicy: jetstream.DeliverNewPolicy, FilterSubjects: []string{"work.a", "work.b"},
	})
	must(t, err)
	want("with a message from before its start", true)
	publish("work.c")
	want("with a message outside its filter", true)
	publish("work.b")
	want("with a message waiting", false)
	msg, err := durable.Next()
	must(t, err)
	want("with a message delivered", false)
	must(t, msg.DoubleAck(ctx))
	want("with the message acked", true)
}

func TestDurableThatIsBeingCreatedHasItsBacklog(t *testing.T) {
	env, ctx := testenv.New(t), t.Context()
	env.StreamWith(jetstream.StreamConfig{Name: "WORK", Subjects: []string{"work.>"}})
	_, err := env.JS.Publish(ctx, "work.a", nil)
	must(t, err)
	for i := range 100 {
		name, created := fmt.Sprint("d", i), make(chan error, 1)
		go func() {
			_, err := env.JS.CreateConsumer(ctx, "WORK", jetstream.ConsumerConfig{Durable: name})
			created <- err
		}()
		for len(created) == 0 {
			if empty, _ := broker.Drained(ctx, env.JS, "WORK", name); empty {
				t.Errorf("%s seemed to have no backlog", name)
			}
		}
		must(t, <-created)
	}
}
