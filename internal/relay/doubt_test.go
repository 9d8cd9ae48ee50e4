package relay_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

const subject = relaytest.Subject

var check = relaytest.Check

// fill stores n messages that have no key.
func fill(t *testing.T, r *relaytest.Rig, n int) {
	t.Helper()
	acks := make([]jetstream.PubAckFuture, n)
	for i := range acks {
		var err error
		acks[i], err = r.JS.PublishAsync("events.other", nil, jetstream.WithStallWait(testenv.Timeout))
		check(t, err)
	}
	for _, ack := range acks {
		testenv.Receive(t, "an ack", ack.Ok())
	}
}

func events(t *testing.T, r *relaytest.Rig) jetstream.Stream {
	t.Helper()
	stream, err := r.JS.Stream(t.Context(), relaytest.Stream)
	check(t, err)
	return stream
}

func recreate(t *testing.T, r *relaytest.Rig, change func(*jetstream.StreamConfig)) jetstream.Stream {
	t.Helper()
	check(t, r.JS.DeleteStream(t.Context(), relaytest.Stream))
	config := relaytest.Events()
	change(&config)
	return r.StreamWith(config)
}

func unchanged(*jetstream.StreamConfig) {}

func workQueue(c *jetstream.StreamConfig) { c.Retention = jetstream.WorkQueuePolicy }

// eachStep runs a test for a death before the publish, and for one after it.
func eachStep(t *testing.T, test func(*testing.T, *relaytest.Rig, probe.Step)) {
	t.Helper()
	t.Parallel()
	for _, step := range []probe.Step{probe.BeforePublish, probe.AfterPublish} {
		t.Run(string(step), func(t *testing.T) { test(t, relaytest.New(t), step) })
	}
}

func TestMessageInDoubtIsStoredOncePastTheWindow(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*jetstream.StreamConfig){
		"limits": unchanged, "work queue": workQueue,
		"subject transform": func(c *jetstream.StreamConfig) {
			c.SubjectTransform = &jetstream.SubjectTransformConfig{Source: "events.>", Destination: "renamed.>"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachStep(t, func(t *testing.T, r *relaytest.Rig, step probe.Step) {
				recreate(t, r, change)
				fill(t, r, 3)
				keys := relaytest.Keys("k", 5)
				r.Enqueue(subject, keys)
				r.Crash(step, "k-2")
				fill(t, r, 300) // Enough for a search by consumer.
				r.OutlastWindow()
				r.Relay(outbox.RelayConfig{})
				r.WantOnce(keys...)
				r.WantUnverified(0)
				for _, m := range r.Messages(relaytest.Stream) {
					if key := m.Header.Get(semel.HeaderKey); key != "" &&
						r.Count(`SELECT stream_seq FROM semel.relay_sent WHERE key = $1`, key) != int(m.Sequence) {
						t.Errorf("the sent row of %s does not have sequence %d", key, m.Sequence)
					}
				}
			})
		})
	}
}

func TestSearchReadsManyLaterMessagesAndLeavesNoConsumer(t *testing.T) {
	r := relaytest.New(t)
	recreate(t, r, func(c *jetstream.StreamConfig) { c.Storage = jetstream.MemoryStorage })
	r.Enqueue(subject, []string{"deep", "absent"}, outbox.OrderingKey("a"))
	r.Crash(probe.BeforePublish, "deep")
	fill(t, r, 5500) // More than one fetch.
	r.Crash(probe.AfterPublish, "deep")
	fill(t, r, 300)
	r.OutlastWindow()
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	r.WantUnverified(0)
	info, err := events(t, r).Info(t.Context(), jetstream.WithSubjectFilter(subject))
	check(t, err)
	if got := info.State.Subjects[subject]; got != 2 || info.State.Consumers != 0 {
		t.Errorf("the stream has %d of the 2 messages, and %d consumers", got, info.State.Consumers)
	}
}

// The second relay must not move the floor above the first one's copy.
func TestFloorOutlivesASecondDeath(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"stored", "not yet"}, outbox.OrderingKey("a"))
	r.Crash(probe.AfterPublish, "stored")
	r.OutlastWindow()
	r.Crash(probe.BeforePublish, "not yet")
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("stored", "not yet")
	r.WantUnverified(0)
}

// A refusal says nothing about an earlier copy.
func TestDoubtOutlivesARefusal(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.AfterPublish, "k")
	r.OutlastWindow()
	check(t, events(t, r).DeleteMsg(t.Context(), 1))
	config := relaytest.Events()
	config.MaxMsgSize = 20
	r.StreamWith(config)
	r.Relay(outbox.RelayConfig{})
	r.Stuck("k", "too_large")
	r.StreamWith(relaytest.Events())
	r.WantOnce("k")
	r.WantUnverified(1)
}

func TestRelayThatFrozePastItsLeaseDoesNotPublish(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"k"})
	ctx, freeze := context.WithCancel(t.Context())
	thawed := make(chan struct{})
	stop := r.Go(probe.With(ctx, func(e probe.Event) {
		if e.Step == probe.BeforePublish {
			freeze()
			<-thawed
		}
	}), r.NewRelay(outbox.RelayConfig{Lease: time.Second}).Run)
	thaw := sync.OnceFunc(func() { close(thawed) })
	defer thaw()
	testenv.Receive(t, "the freeze", ctx.Done())
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
	r.OutlastWindow()
	thaw()
	stop()
	r.WantOnce("k")
}
