package outbox_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/outbox"
)

func wantInOrder(t *testing.T, stored []string, prefix string, n int) {
	t.Helper()
	got := slices.DeleteFunc(slices.Clone(stored), func(key string) bool { return !strings.HasPrefix(key, prefix+"-") })
	if want := relaytest.Keys(prefix, n); !slices.Equal(got, want) {
		t.Errorf("ordering key %s is stored as %v", prefix, got)
	}
}

func TestOrderHoldsAcrossRelaysAndLostFrames(t *testing.T) {
	r := relaytest.New(t)
	proxy, err := wirefault.StartNATS(r.NATS.URL())
	check(t, err)
	t.Cleanup(proxy.Close)
	faults := []*wirefault.Fault{
		proxy.DropPublishes(wirefault.Match{Marker: `"a-3"`, Times: 1}), proxy.DropPubAcks(wirefault.Match{Marker: `"b-7"`, Times: 1}),
		proxy.DropPublishes(wirefault.Match{Marker: `"c-7"`, Times: 1}),
	}
	_, js := testenv.Connect(t, proxy.URL())
	for range 3 {
		r.Relay(outbox.RelayConfig{JetStream: js, Lease: 8 * time.Second})
	}
	for i := range 15 {
		for _, order := range []string{"a", "b", "c"} {
			r.Enqueue(subject, []string{fmt.Sprintf("%s-%d", order, i)}, outbox.OrderingKey(order))
		}
	}
	r.Drained()
	stored := r.Stored()
	for _, order := range []string{"a", "b", "c"} {
		wantInOrder(t, stored, order, 15)
	}
	for i, fault := range faults {
		if fault.Fired() == 0 {
			t.Errorf("fault %d never fired", i)
		}
	}
}

func TestOrderHoldsWhenRelaysDieInMidChain(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, relaytest.Keys("a", 10), outbox.OrderingKey("a"))
	r.Crash(probe.AfterPublish, "a-2")
	r.OutlastWindow()
	r.Crash(probe.BeforePublish, "a-6")
	r.OutlastWindow()
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	wantInOrder(t, r.Stored(), "a", 10)
	r.WantUnverified(0)
}

func TestStuckMessageBlocksOnlyItsOwnOrderingKey(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue("nowhere", []string{"stuck"}, outbox.OrderingKey("a"))
	r.Enqueue(subject, relaytest.Keys("a", 1100), outbox.OrderingKey("a")) // More than a batch.
	r.Enqueue(subject, []string{"other key"}, outbox.OrderingKey("b"))
	r.Enqueue(subject, []string{"no key"})
	r.Commit(func(tx pgx.Tx) error {
		return r.Box.Enqueue(semel.WithScope(t.Context(), "acme"), tx, subject, "other scope", 1, outbox.OrderingKey("a"))
	})
	for range 2 {
		r.Relay(outbox.RelayConfig{Poll: time.Hour})
	}
	for _, key := range []string{"other key", "no key", "other scope"} {
		r.Sent(key)
	}
	r.Stuck("stuck", "no_stream")
	if got := r.Stored(); len(got) != 3 {
		t.Fatalf("%d messages are stored, want 3", len(got))
	}

	r.Stream("NOWHERE", "nowhere")
	r.Drained()
	wantInOrder(t, r.Stored(), "a", 1100)
}

func TestBacklogBehindAStuckMessageFollowsAtOnce(t *testing.T) {
	r := relaytest.New(t)
	// Old messages that wait are looked at only every few minutes. The second
	// ordering key comes late, and so shortens the chains of the first.
	r.Enqueue("late.a", relaytest.Keys("a", 100), outbox.OrderingKey("a"))
	r.Exec(`UPDATE semel.relay_outbox SET created_at = now() - interval '1 day'`)
	stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{}).Run)
	testenv.Eventually(t, "a second failure", func() bool { return r.Count(`SELECT max(failures) FROM semel.relay_outbox`) >= 2 })
	stop()
	if n := r.Count(`SELECT count(*) FROM semel.relay_outbox WHERE reason IS NOT NULL`); n != 1 {
		t.Errorf("%d messages are reported as stuck, want only the first", n)
	}

	for _, key := range relaytest.Keys("other", 100) {
		r.Enqueue(subject, []string{key}, outbox.OrderingKey(key))
	}
	r.Stream("LATE", "late.>")
	r.Exec(`UPDATE semel.relay_outbox SET due_at = CASE WHEN key = 'a-0' THEN now() ELSE now() + interval '5 min' END WHERE ordering_key = 'a'`)
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	if n := len(r.Messages("LATE")); n != 100 {
		t.Errorf("%d messages are stored, want 100", n)
	}
}

func TestDelayedMessageHoldsUpItsOrderingKey(t *testing.T) {
	r, inOrder := relaytest.New(t), outbox.OrderingKey("a")
	r.Enqueue(subject, []string{"a-0"}, inOrder)
	r.Enqueue(subject, []string{"a-1"}, inOrder, outbox.Delay(time.Second))
	r.Enqueue(subject, []string{"a-2"}, inOrder)
	r.Relay(outbox.RelayConfig{})
	r.Drained()
	wantInOrder(t, r.Stored(), "a", 3)
	if r.Count(`SELECT count(*) FROM semel.relay_sent WHERE key = 'a-1' AND sent_at >= created_at + interval '1 s'`) != 1 {
		t.Error("the delayed message went out early, with the one before it")
	}
}
