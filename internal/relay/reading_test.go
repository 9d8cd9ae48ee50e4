package relay_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// doubtLater leaves messages in doubt, with no copy, until fallDue names them.
func doubtLater(r *relaytest.Rig, keys ...string) {
	r.Enqueue(subject, keys)
	r.Doom(r.NewRelay(outbox.RelayConfig{}).Run, probe.BeforePublish, keys[0])()
	r.Exec(`UPDATE semel.relay_outbox SET due_at = now() + interval '1 hour'`)
}

func fallDue(r *relaytest.Rig, key string) {
	r.Exec(`UPDATE semel.relay_outbox SET due_at = now() WHERE key = $1`, key)
	r.Sent(key)
}

// storeCopy publishes a message as a relay does that dies right after.
func storeCopy(t *testing.T, r *relaytest.Rig, key string) {
	t.Helper()
	id := testenv.Value[string](r.Env, `SELECT id::text FROM semel.relay_outbox WHERE key = $1`, key)
	_, err := r.JS.PublishMsg(t.Context(), &nats.Msg{Subject: subject, Header: nats.Header{semel.HeaderKey: {key}}}, jetstream.WithMsgID(id))
	check(t, err)
}

func TestBatchesInDoubtShareOneReadingOfTheStream(t *testing.T) {
	t.Parallel()
	const between = 400
	for name, arrange := range map[string]func([]string){"oldest first": func([]string) {}, "newest first": slices.Reverse[[]string]} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			keys := relaytest.Keys("k", 8)
			for i, key := range keys {
				doubtLater(r, key)
				if fill(t, r, between); i%4 == 1 {
					storeCopy(t, r, key)
				}
			}
			r.OutlastWindow()
			delivered, err := r.Conn.SubscribeSync(nats.InboxPrefix + ">")
			check(t, err)
			r.Relay(outbox.RelayConfig{})
			arrange(keys)
			for _, key := range keys {
				fallDue(r, key)
			}
			check(t, r.Conn.Flush())
			read, _, err := delivered.Pending()
			check(t, err)
			if stored := len(keys) * between; read < stored || read > stored*3/2 {
				t.Errorf("the relay was sent %d messages, and the stream has about %d", read, stored)
			}
			r.WantOnce(keys...)
			r.WantUnverified(0)
		})
	}
}

func TestReadingIsForgottenWhenTheStreamGoesBackInTime(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*testing.T, *relaytest.Rig) (goBack func()){
		"restored":  backUp,
		"recreated": func(t *testing.T, r *relaytest.Rig) func() { return func() { recreate(t, r, unchanged) } },
	} {
		for growth, more := range map[string]int{"and stays shorter": 5, "and grows longer": 60} {
			t.Run(name+" "+growth, func(t *testing.T) {
				r := relaytest.New(t)
				fill(t, r, 5)
				goBack := prepare(t, r)
				doubtLater(r, "first", "stored before", "stored after")
				storeCopy(t, r, "stored before")
				fill(t, r, 30)
				r.Relay(outbox.RelayConfig{})
				fallDue(r, "first")

				goBack()
				fill(t, r, 7)
				storeCopy(t, r, "stored after") // It has a sequence that the relay has read.
				fill(t, r, more)
				r.OutlastWindow()
				fallDue(r, "stored before")
				fallDue(r, "stored after")
				r.WantOnce("stored before", "stored after")
			})
		}
	}
}

func TestGapSpoilsTheProofOfEveryBatchThatStartsBeforeIt(t *testing.T) {
	t.Parallel()
	for _, order := range [][]string{{"early", "also early", "late"}, {"late", "early", "also early"}} {
		t.Run(order[0]+" first", func(t *testing.T) {
			r := relaytest.New(t)
			doubtLater(r, "early", "also early")
			fill(t, r, 10)
			doubtLater(r, "late")
			fill(t, r, 10)
			check(t, events(t, r).DeleteMsg(t.Context(), 5))
			r.Relay(outbox.RelayConfig{})
			for _, key := range order {
				fallDue(r, key)
			}
			r.WantUnverified(2)
			if r.Count(`SELECT count(*) FROM semel.relay_sent WHERE unverified AND key = 'late'`) > 0 {
				t.Error("a gap before its position left a message unverified")
			}
		})
	}
}

// Both streams refuse the relay a consumer, so it asks for single messages, many at once.
func TestCopiesAreFoundAmongGapsWithNoConsumer(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*jetstream.StreamConfig){
		"work queue": workQueue, "no consumer to spare": func(c *jetstream.StreamConfig) { c.MaxConsumers = 1 },
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			stream := recreate(t, r, func(c *jetstream.StreamConfig) { c.Storage = jetstream.MemoryStorage; change(c) })
			_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "other", FilterSubject: "events.none"})
			check(t, err)
			keys, dice := relaytest.Keys("k", 150), rand.New(rand.NewPCG(1, 2))
			doubtLater(r, keys...)
			for _, key := range keys {
				fill(t, r, dice.IntN(2))
				for range dice.IntN(3) * dice.IntN(2) {
					_, err := r.JS.Publish(t.Context(), "events.gone", nil)
					check(t, err)
				}
				storeCopy(t, r, key)
			}
			check(t, stream.Purge(t.Context(), jetstream.WithPurgeSubject("events.gone")))
			r.OutlastWindow()
			r.Lapse()
			r.Relay(outbox.RelayConfig{})
			r.WantOnce(keys...)
			r.WantUnverified(0)
		})
	}
}
