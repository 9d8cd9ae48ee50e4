package relay_test

import (
	"context"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestDeletedEvidenceCountsAsUnverified(t *testing.T) {
	t.Parallel()
	for name, destroy := range map[string]func(*testing.T, *relaytest.Rig){
		"deleted":   func(t *testing.T, r *relaytest.Rig) { check(t, events(t, r).DeleteMsg(t.Context(), 3)) },
		"purged":    func(t *testing.T, r *relaytest.Rig) { check(t, events(t, r).Purge(t.Context())) },
		"recreated": func(t *testing.T, r *relaytest.Rig) { recreate(t, r, unchanged); fill(t, r, 10) },
		"by subject": func(t *testing.T, r *relaytest.Rig) {
			check(t, events(t, r).Purge(t.Context(), jetstream.WithPurgeSubject(subject)))
		},
		"evicted": func(_ *testing.T, r *relaytest.Rig) {
			config := relaytest.Events()
			config.MaxMsgs = 2
			r.StreamWith(config)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			fill(t, r, 2)
			r.Enqueue(subject, []string{"k"})
			r.Crash(probe.AfterPublish, "k")
			r.OutlastWindow()
			destroy(t, r)
			r.Relay(outbox.RelayConfig{})
			r.WantOnce("k")
			r.WantUnverified(1)
		})
	}
}

func TestDeletionsBelowTheFloorSpoilNoProof(t *testing.T) {
	r := relaytest.New(t)
	fill(t, r, 5)
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.BeforePublish, "k")
	fill(t, r, 2)
	for _, sequence := range []uint64{1, 3, 5} {
		check(t, events(t, r).DeleteMsg(t.Context(), sequence))
	}
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
	r.WantUnverified(0)
}

func TestCopyInALaterStreamIsFound(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]string{"recreated": relaytest.Stream, "renamed": "FORMER"} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			recreate(t, r, func(c *jetstream.StreamConfig) { c.Name = first })
			fill(t, r, 20)
			r.Enqueue(subject, []string{"k"})
			r.Crash(probe.BeforePublish, "k")
			check(t, r.JS.DeleteStream(t.Context(), first))
			r.StreamWith(relaytest.Events())
			r.Crash(probe.AfterPublish, "k") // The copy is at 1, far below the floor.
			fill(t, r, 30)
			r.OutlastWindow()
			r.Relay(outbox.RelayConfig{})
			r.WantOnce("k")
		})
	}
}

func TestCopyIsFoundWhereItsSubjectMovedAfterTheClaim(t *testing.T) {
	r := relaytest.New(t)
	recreate(t, r, func(c *jetstream.StreamConfig) { c.Name = "FORMER" })
	fill(t, r, 20)
	r.Enqueue(subject, []string{"k"})
	ctx, die := context.WithCancel(t.Context())
	claimed, moved := make(chan struct{}), make(chan struct{})
	stop := r.Go(probe.With(ctx, func(e probe.Event) {
		if e.Step == probe.AfterPublish {
			die()
			runtime.Goexit()
		}
		close(claimed)
		<-moved
	}), r.NewRelay(outbox.RelayConfig{Lease: time.Hour}).Run)
	testenv.Receive(t, "the claim", claimed)
	r.Stream("FORMER", "former")
	r.StreamWith(relaytest.Events())
	close(moved)
	testenv.Receive(t, "the publish", ctx.Done())
	stop()
	r.Lapse()
	r.OutlastWindow()
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
}

// backUp copies the broker's store, and returns a function that puts it back.
func backUp(t *testing.T, r *relaytest.Rig) (restore func()) {
	t.Helper()
	restart := func(between func()) {
		r.NATS.Stop()
		between()
		check(t, r.NATS.Start())
		testenv.Eventually(t, "the reconnect", func() bool { return r.Conn.FlushTimeout(time.Second) == nil })
	}
	backup := t.TempDir()
	restart(func() { check(t, os.CopyFS(backup, os.DirFS(r.NATS.StoreDir()))) })
	return func() {
		restart(func() {
			check(t, os.RemoveAll(r.NATS.StoreDir()))
			check(t, os.CopyFS(r.NATS.StoreDir(), os.DirFS(backup)))
		})
	}
}

// loseTail leaves a message in doubt with its floor at 15, and a copy of it at 6.
func loseTail(t *testing.T, r *relaytest.Rig) {
	t.Helper()
	fill(t, r, 5)
	restore := backUp(t, r)
	fill(t, r, 10)
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.BeforePublish, "k")
	restore()
	r.Crash(probe.AfterPublish, "k")
	fill(t, r, 20)
	r.OutlastWindow()
}

func TestCopyIsFoundInAStreamThatLostItsTail(t *testing.T) {
	r := relaytest.New(t)
	loseTail(t, r)
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
	if got := r.Count(`SELECT stream_seq FROM semel.relay_sent`); got != 6 {
		t.Errorf("found at %d, want 6", got)
	}
}

func TestDeletionAmongReusedSequencesSpoilsTheProof(t *testing.T) {
	r := relaytest.New(t)
	loseTail(t, r)
	check(t, events(t, r).DeleteMsg(t.Context(), 6))
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
	r.WantUnverified(1)
}

// The first relay speaks up only once the second has the message, and has proved it absent.
func TestCopyThatIsReportedDuringATakeoverIsCounted(t *testing.T) {
	t.Parallel()
	for name, report := range map[string]func(context.Context, *pg.DB, *message.Outgoing) (int, error){
		"on its way": func(ctx context.Context, db *pg.DB, row *message.Outgoing) (int, error) {
			return relay.CountLateCopies(ctx, db, []relay.LateCopy{{Row: row}})
		},
		"stored": func(ctx context.Context, db *pg.DB, row *message.Outgoing) (int, error) {
			return relay.SettleOutgoing(ctx, db, []relay.Sent{{Row: row, Stream: relaytest.Stream, Sequence: 2, Own: true}}, nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			r.Enqueue(subject, []string{"k"})
			r.Crash(probe.BeforePublish, "k")
			db, err := pg.New(r.Pool, "")
			check(t, err)
			row := new(message.Outgoing)
			check(t, r.Pool.QueryRow(t.Context(), `SELECT id, created_at FROM semel.relay_outbox`).Scan(&row.ID, &row.CreatedAt))
			stop := r.Go(probe.With(t.Context(), func(e probe.Event) {
				if e.Step != probe.AfterPublish {
					return
				}
				if _, err := report(t.Context(), db, row); err != nil {
					t.Error(err)
				}
			}), r.NewRelay(outbox.RelayConfig{}).Run)
			r.Drained()
			stop()
			r.WantUnverified(1)
		})
	}
}
