package relay_test

import (
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/outbox"
)

const batchTimeout = 4 * time.Second

func shortBatchTimeout(o *devservers.Options) {
	o.NATS.Configure = func(o *server.Options) { o.JetStreamLimits.MaxBatchTimeout = batchTimeout }
}

func fenced(c *jetstream.StreamConfig) {
	c.AllowAtomicPublish, c.Metadata = true, map[string]string{"semel.fence": batchTimeout.String()}
}

func TestFencedStreamGetsEachMessageOnceAndInOrder(t *testing.T) {
	r := relaytest.New(t)
	recreate(t, r, func(c *jetstream.StreamConfig) { fenced(c); c.MaxMsgSize = 2000 })
	keys, ordered := relaytest.Keys("k", 40), relaytest.Keys("o", 5)
	r.Enqueue(subject, keys[:20])
	r.Commit(func(tx pgx.Tx) error { return r.Box.Enqueue(t.Context(), tx, subject, "large", make([]byte, 3000)) })
	r.Enqueue(subject, keys[20:])
	r.Enqueue(subject, ordered, outbox.OrderingKey("a"))
	r.Relay(outbox.RelayConfig{})
	r.Stuck("large", "too_large")
	r.Exec(`DELETE FROM semel.relay_outbox WHERE key = 'large'`)
	r.WantOnce(append(keys, ordered...)...)
	for _, m := range r.Messages(relaytest.Stream) {
		if m.Header.Get("Nats-Batch-Id") == "" ||
			r.Count(`SELECT stream_seq FROM semel.relay_sent WHERE id = $1`, m.Header.Get(jetstream.MsgIDHeader)) != int(m.Sequence) {
			t.Errorf("message %d was not fenced, or its row has another sequence", m.Sequence)
		}
	}
	if r.Count(`SELECT count(*) FROM semel.relay_sent a, semel.relay_sent b
		WHERE a.ordering_key = b.ordering_key AND a.seq < b.seq AND a.stream_seq > b.stream_seq`) > 0 {
		t.Error("ordered messages changed places")
	}
	wantFinding(t, r, "fence", admin.OK, "it is fenced")
}

func TestFencedMessageWhoseIDTheStreamRemembersIsNotStoredAgain(t *testing.T) {
	r := relaytest.New(t, shortBatchTimeout)
	stream := recreate(t, r, func(c *jetstream.StreamConfig) { fenced(c); c.Duplicates = time.Hour })
	r.Enqueue(subject, []string{"a", "b"})
	r.Crash(probe.AfterPublish, "a")
	check(t, stream.Purge(t.Context()))
	r.Relay(outbox.RelayConfig{})
	r.WantOnce()
	if sum := r.Count(`SELECT sum(stream_seq) FROM semel.relay_sent`); sum != 1+2 {
		t.Errorf("the sequences add up to %d", sum)
	}
}

func TestDoctorReportsShortWindowsAndFencesThatCannotWork(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"k"})
	wantFinding(t, r, "duplicate_window", admin.Warning, "100ms")
	recreate(t, r, func(c *jetstream.StreamConfig) { c.Duplicates = time.Hour })
	wantFinding(t, r, "fence", admin.OK, "not fenced")
	for words, spoil := range map[string]func(*jetstream.StreamConfig){
		"AllowAtomicPublish": func(c *jetstream.StreamConfig) { c.AllowAtomicPublish = false },
		"such as 10s":        func(c *jetstream.StreamConfig) { c.Metadata["semel.fence"] = "yes" },
		"RePublish": func(c *jetstream.StreamConfig) {
			c.RePublish = &jetstream.RePublish{Source: "events.>", Destination: "copy.>"}
		},
	} {
		recreate(t, r, func(c *jetstream.StreamConfig) { fenced(c); spoil(c) })
		wantFinding(t, r, "fence", admin.Problem, words)
	}
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
}

// closeCounter counts the sockets that are closed.
type closeCounter struct{ closed atomic.Int64 }

type countedConn struct {
	net.Conn
	counter *closeCounter
}

func (c *closeCounter) Dial(network, address string) (net.Conn, error) {
	conn, err := net.Dial(network, address)
	return countedConn{conn, c}, err
}

func (c countedConn) Close() error {
	c.counter.closed.Add(1)
	return c.Conn.Close()
}

// The proxy keeps what it has read, as a router or a leaf node would, so the reset cannot recall it.
func TestBytesThatOutlastAPartitionAreFencedOrCounted(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*jetstream.StreamConfig){"fenced": fenced, "counted": unchanged} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t, shortBatchTimeout)
			recreate(t, r, change)
			sockets := new(closeCounter)
			proxy, cfg := behindNATSProxy(t, r, nats.SetCustomDialer(sockets))
			cfg.Lease = 3 * time.Second
			partition := make(chan *wirefault.Fault, 1)
			var cut atomic.Bool
			r.Enqueue(subject, []string{"k"})
			stop := r.Go(probe.With(t.Context(), func(e probe.Event) {
				if e.Step == probe.BeforePublish && !cut.Swap(true) {
					partition <- proxy.BlackHole()
				}
			}), r.NewRelay(cfg).Run)
			fault := testenv.Receive(t, "the partition", partition)
			testenv.Eventually(t, "the row to be given back", func() bool {
				return r.Count(`SELECT count(*) FROM semel.relay_outbox WHERE token IS NULL OR failures > 0 OR unanswered`) == 1
			})
			if name == "counted" && sockets.closed.Load() == 0 {
				t.Error("the row was given back before the socket was reset")
			}
			r.Relay(outbox.RelayConfig{})
			r.WantOnce("k")
			r.OutlastWindow()
			fault.Stop()
			stop()
			if name == "counted" {
				r.WantUnverified(1)
				return
			}
			r.OutlastWindow()
			r.WantOnce("k")
			r.WantUnverified(0)
		})
	}
}
