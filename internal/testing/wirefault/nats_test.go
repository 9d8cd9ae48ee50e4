package wirefault_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func natsProxy(t *testing.T) (*testenv.Env, *wirefault.NATS, jetstream.JetStream) {
	t.Helper()
	env := testenv.New(t)
	env.Stream("TASKS", "tasks.>")
	proxy, err := wirefault.StartNATS(env.NATS.URL())
	must(t, err)
	t.Cleanup(proxy.Close)
	_, js := testenv.Connect(t, proxy.URL())
	return env, proxy, js
}

func TestDroppedAcksNeverReachTheServer(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		arm  func(*wirefault.NATS, wirefault.Match) *wirefault.Fault
		want string
	}{
		"acks":       {(*wirefault.NATS).DropAcks, "+WPI -NAK"},
		"heartbeats": {(*wirefault.NATS).DropHeartbeats, "+ACK -NAK"},
		"all":        {(*wirefault.NATS).DropAllAcks, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, proxy, js := natsProxy(t)
			for range 2 {
				_, err := js.Publish(t.Context(), "tasks.a", nil)
				must(t, err)
			}
			consumer, err := js.CreateConsumer(t.Context(), "TASKS", jetstream.ConsumerConfig{Durable: "c"})
			must(t, err)
			first, err := consumer.Next()
			must(t, err)
			second, err := consumer.Next()
			must(t, err)
			seen, err := env.Conn.SubscribeSync("$JS.ACK.>")
			must(t, err)
			must(t, env.Conn.Flush())

			fault := c.arm(proxy, wirefault.Match{})
			must(t, errors.Join(first.InProgress(), first.Ack(), second.Nak(), js.Conn().Flush(), env.Conn.Flush()))

			var got []string
			for pending, _, _ := seen.Pending(); pending > 0; pending-- {
				message, err := seen.NextMsg(testenv.Timeout)
				must(t, err)
				got = append(got, string(message.Data))
			}
			equal(t, "what reached the server", strings.Join(got, " "), c.want)
			equal(t, "fired", fault.Fired(), 3-len(got))
		})
	}
}

func TestALostPublishAndALostPubAckDifferOnlyInTheStream(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		arm    func(*wirefault.NATS, wirefault.Match) *wirefault.Fault
		stored int
	}{
		"publish": {(*wirefault.NATS).DropPublishes, 1},
		"PubAck":  {(*wirefault.NATS).DropPubAcks, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, proxy, js := natsProxy(t)
			fault := c.arm(proxy, wirefault.Match{Marker: "struck"})

			// A payload that looks like protocol, and is larger than any buffer.
			spared := strings.Repeat("\r\nPUB $JS.ACK.x 4\r\n+ACK", 10_000)
			_, err := js.Publish(t.Context(), "tasks.a", []byte(spared))
			must(t, err)

			ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
			go func() {
				defer cancel()
				select {
				case <-fault.Hit():
				case <-ctx.Done():
				}
			}()
			_, err = js.PublishMsg(ctx, &nats.Msg{Subject: "tasks.a", Header: nats.Header{"Note": {"struck"}}})
			if !errors.Is(err, context.Canceled) {
				t.Fatalf("the publish ended with %v, want no answer", err)
			}
			messages := env.Messages("TASKS")
			equal(t, "stored", len(messages), c.stored)
			equal(t, "the first payload is whole", string(messages[0].Data) == spared, true)
		})
	}
}
