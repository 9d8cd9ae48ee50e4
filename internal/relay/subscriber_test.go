package relay_test

import (
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/outbox"
)

func TestPlainSubscriberOfAFencedStreamCanTellEventsFromTheRest(t *testing.T) {
	r := relaytest.New(t)
	recreate(t, r, fenced)
	seen := make(chan *nats.Msg, 100)
	_, err := r.Conn.ChanSubscribe("events.>", seen)
	check(t, err)
	check(t, r.Conn.Flush())
	r.Enqueue(subject, []string{"a", "b"})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("a", "b")
	check(t, r.Conn.Flush())
	events := 0
	for len(seen) > 0 {
		if (<-seen).Header.Get(broker.HeaderProbe) == "" {
			events++
		}
	}
	if events != 2 {
		t.Errorf("%d messages have no mark, want the 2 events", events)
	}
	for _, m := range r.Messages(relaytest.Stream) {
		if m.Header.Get(broker.HeaderProbe) != "" {
			t.Errorf("message %d is stored with the mark", m.Sequence)
		}
	}
}
