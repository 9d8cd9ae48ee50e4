package outbox_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestStuckMessageIsVisibleAndGoesOutOnceMended(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		spoil         func(*jetstream.StreamConfig)
		reason, cause string
	}{
		"no stream":  {func(c *jetstream.StreamConfig) { c.Subjects = []string{"events.other"} }, "no_stream", subject},
		"full":       {func(c *jetstream.StreamConfig) { c.MaxMsgs, c.Discard = 1, jetstream.DiscardNew }, "refused", "maximum messages"},
		"size limit": {func(c *jetstream.StreamConfig) { c.MaxMsgSize = 20 }, "too_large", "exceeds maximum"},
		"no acks":    {func(c *jetstream.StreamConfig) { c.NoAck = true }, "refused", "NoAck"},
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			r.Stream("HEALTHY", "healthy")
			_, err := r.JS.Publish(t.Context(), "events.other", nil)
			check(t, err)
			config := relaytest.Events()
			c.spoil(&config)
			r.StreamWith(config)
			r.Enqueue(subject, []string{"k"})
			r.Enqueue("healthy", []string{"bystander"})
			relay := r.Relay(outbox.RelayConfig{})

			if text := r.Stuck("k", c.reason); !strings.Contains(text, c.cause) {
				t.Errorf("the error is %q, want one about %q", text, c.cause)
			}
			r.Sent("bystander")
			check(t, relay.Health())
			if got := r.Stored(); len(got) != 0 {
				t.Errorf("stored %v", got)
			}
			r.StreamWith(relaytest.Events())
			r.WantOnce("k")
			r.WantUnverified(0)
		})
	}
}

func TestMessageAboveTheServersLimitLeavesTheConnectionUsable(t *testing.T) {
	r := relaytest.New(t, func(o *devservers.Options) { o.NATS.MaxPayload = 4096 })
	r.Commit(func(tx pgx.Tx) error { return r.Box.Enqueue(t.Context(), tx, subject, "large", make([]byte, 5000)) })
	r.Enqueue(subject, []string{"small"})
	r.Relay(outbox.RelayConfig{})
	r.Stuck("large", "too_large")
	r.Sent("small")
}

func TestStreamDeletedUnderARunningRelay(t *testing.T) {
	r := relaytest.New(t)
	r.Relay(outbox.RelayConfig{})
	r.Enqueue(subject, []string{"before"})
	r.Drained()
	check(t, r.JS.DeleteStream(t.Context(), relaytest.Stream))
	r.Enqueue(subject, []string{"after"})
	r.Stuck("after", "no_stream")
	r.StreamWith(relaytest.Events())
	r.WantOnce("after")
	r.WantUnverified(0)
}

func TestDeniedPublishIsVisibleUnderAShortLease(t *testing.T) {
	r := relaytest.New(t, relaytest.Denying("events.denied"))
	r.Enqueue("events.denied", []string{"denied"})
	r.Enqueue(subject, []string{"allowed"})
	stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{JetStream: r.Limited(), Lease: time.Second}).Run)
	testenv.Eventually(t, "three failed publishes", func() bool {
		return r.Count(`SELECT count(*) FROM semel.relay_outbox WHERE key = 'denied' AND failures >= 3 AND error LIKE 'publish%'`) == 1
	})
	r.Stuck("denied", "no_answer")
	r.Sent("allowed")
	stop()
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("allowed", "denied")
}

func TestUnreadableRowHoldsUpNoOther(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"alone"})
	r.Enqueue(subject, []string{"a-0", "a-1", "a-2"}, outbox.OrderingKey("a"))
	r.Enqueue(subject, []string{"bystander"})
	r.Exec(`UPDATE semel.relay_outbox SET envelope = set_byte(envelope, 0, 200) WHERE key IN ('alone', 'a-1')`)
	r.Relay(outbox.RelayConfig{})
	r.Sent("bystander")
	r.Sent("a-0")
	for _, key := range []string{"alone", "a-1"} {
		if text := r.Stuck(key, "refused"); !strings.Contains(text, "envelope") {
			t.Errorf("the error is %q", text)
		}
	}
	r.Exec(`UPDATE semel.relay_outbox SET envelope = set_byte(envelope, 0, 1)`)
	r.WantOnce("alone", "a-0", "a-1", "a-2", "bystander")
	wantInOrder(t, r.Stored(), "a", 3)
}
