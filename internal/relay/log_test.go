package relay_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

const logged = `SELECT count(*) FROM semel.relay_logged`

func wantCount(t *testing.T, r *relaytest.Rig, want int, sql string) {
	t.Helper()
	if got := r.Count(sql); got != want {
		t.Errorf("%s: got %d, want %d", sql, got, want)
	}
}

// fanOut is a worker whose tasks emit a message for each number in their payload, of that
// many bytes. A first task teaches its relay the stream, so that the next writes to the log.
func fanOut(t *testing.T, r *relaytest.Rig) (w *consumer.Worker, submit func(sizes []int)) {
	t.Helper()
	r.Stream("TASKS", "tasks.>")
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "fan", Logger: testenv.Logger(t)})
	check(t, err)
	consumer.Handle(w, "tasks.fan", func(_ context.Context, _ pgx.Tx, task *consumer.Task[[]int]) (bool, error) {
		for i, size := range task.Data {
			task.Emit(fmt.Sprint(i), subject, make([]byte, size))
		}
		return true, nil
	})
	return w, func(sizes []int) {
		r.AwaitLog()
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.fan", "first", []int{0}))
		r.Sent(childKeys("first", 1)[0])
		check(t, consumer.Submit(t.Context(), r.JS, "tasks.fan", "many", sizes))
	}
}

func childKeys(parent string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = semel.Identity{Key: parent}.Child("fan", fmt.Sprint(i)).Key
	}
	return keys
}

func TestLoggedMessagesAreWrittenOnceAndKeptLikeAnyOthers(t *testing.T) {
	const n = 450 // Their positions take several rows.
	r := relaytest.New(t)
	w, submit := fanOut(t, r)
	stop := r.Go(t.Context(), w.Run)
	submit(make([]int, n))
	keys := childKeys("many", n)
	r.Sent(keys[n-1])
	r.WantOnce(append(keys, childKeys("first", 1)...)...)
	stop()
	wantCount(t, r, n, `SELECT count(*) FROM semel.relay_log`)
	wantCount(t, r, 0, `SELECT count(*) FROM semel.relay_logs`)
	var want []string
	for _, msg := range r.Messages(relaytest.Stream) {
		want = append(want, fmt.Sprint(msg.Header.Get(jetstream.MsgIDHeader), " ", msg.Header.Get(semel.HeaderKey), " EVENTS ", msg.Sequence, " ", msg.Subject, " fan"))
	}
	r.WantRows(`SELECT concat_ws(' ', s.id, s.key, stream, stream_seq, s.subject, s.consumer)
		FROM semel.relay_sent s JOIN semel.task_keys k ON k.key = s.parent AND k.finished_at = s.created_at ORDER BY stream_seq`, want...)
}

func TestLogOfADeadWorkerIsStoredOnce(t *testing.T) {
	eachStep(t, func(t *testing.T, r *relaytest.Rig, step probe.Step) {
		w, submit := fanOut(t, r)
		keys := childKeys("many", 20)
		dead := r.Doom(w.Run, step, keys[10])
		submit(make([]int, 20))
		dead()
		wantCount(t, r, 20, logged)
		r.OutlastWindow()
		r.Lapse()
		r.Relay(outbox.RelayConfig{})
		r.WantOnce(append(keys, childKeys("first", 1)...)...)
		r.WantUnverified(0)
	})
}

func TestOneRefusedMessageOfALogIsStuckAlone(t *testing.T) {
	t.Parallel()
	for name, refused := range map[string]int{"the first": 0, "another": 7} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			recreate(t, r, func(c *jetstream.StreamConfig) { c.MaxMsgSize = 1000 })
			w, submit := fanOut(t, r)
			r.Go(t.Context(), w.Run)
			sizes, keys := make([]int, 20), childKeys("many", 20)
			sizes[refused] = 2000
			submit(sizes)
			r.Stuck(keys[refused], string(schema.ReasonTooLarge))
			r.Sent(keys[19])
			wantCount(t, r, 19, `SELECT count(*) FROM semel.relay_log`)
			wantCount(t, r, 1, `SELECT count(*) FROM semel.relay_unsent`)
			wantCount(t, r, 20, `SELECT count(*) FROM semel.relay_sent`)
		})
	}
}

// sweep ends the lease of the one log, and takes it over.
func sweep(t *testing.T, r *relaytest.Rig) {
	t.Helper()
	r.Exec(`UPDATE semel.relay_logs SET due_at = now()`)
	if found, err := relay.SweepLog(t.Context(), r.DB(), time.Hour); err != nil || !found {
		t.Fatalf("the sweep found a log: %v, %v", found, err)
	}
}

func TestMessagesOfALogThatWasTakenOverAreStillMarkedSent(t *testing.T) {
	r := relaytest.New(t)
	rows := r.LeaveLog(relaytest.Keys("k", 10), 10, time.Hour)
	sweep(t, r)
	wantCount(t, r, 10, `SELECT count(*) FROM semel.relay_outbox`)
	held, err := relay.MoveMark(t.Context(), r.DB(), relay.MarkMove{Log: rows[0].Place.Log, Positions: []int64{1}, Lease: time.Hour})
	if err != nil || held {
		t.Errorf("its worker still has the log: %v, %v", held, err)
	}
	sent := make([]relay.Sent, len(rows))
	for i, row := range rows {
		sent[i] = relay.Sent{Row: row, Stream: relaytest.Stream, Sequence: uint64(i + 1)}
	}
	_, err = relay.SettleOutgoing(t.Context(), r.DB(), sent, nil)
	check(t, err)
	wantCount(t, r, 0, `SELECT count(*) FROM semel.relay_unsent`)
	wantCount(t, r, 10, `SELECT count(DISTINCT id) FROM semel.relay_sent`)
}

func TestLogIsLeftToItsWorkerUntilItsLeaseLapses(t *testing.T) {
	r := relaytest.New(t)
	live, lapsed := relaytest.Keys("live", 10), []string{}
	r.LeaveLog(live, 0, time.Hour)
	for i := range 5 {
		keys := relaytest.Keys(fmt.Sprint("lapsed-", i, "-"), 10)
		r.LeaveLog(keys, 0, 0)
		lapsed = append(lapsed, keys...)
	}
	r.Relay(outbox.RelayConfig{})
	testenv.Eventually(t, "the lapsed logs to be sent", func() bool { return r.Count(`SELECT count(*) FROM semel.relay_sent`) == len(lapsed) })
	wantCount(t, r, len(live), logged)
	r.Lapse()
	r.WantOnce(append(lapsed, live...)...)
}

func TestCommitThatLandsAfterItsLogWasTakenOverIsSent(t *testing.T) {
	t.Parallel()
	for name, writeFirst := range map[string]bool{"it has written": true, "it has only a snapshot": false} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			rows := r.OpenLog([]string{"late", "refused"}, time.Hour)
			level := pgx.RepeatableRead
			if writeFirst {
				level = pgx.ReadCommitted
			}
			frozen, err := r.Pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: level})
			check(t, err)
			defer frozen.Rollback(t.Context())
			if writeFirst {
				check(t, r.Write(frozen, rows[:1]))
			} else {
				_, err = frozen.Exec(t.Context(), `SELECT`)
				check(t, err)
			}
			for range 4 {
				sweep(t, r)
			}
			if err := pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error { return r.Write(tx, rows[1:]) }); !pg.Collision(err) {
				t.Errorf("a later transaction got %v from the closed log", err)
			}
			if !writeFirst {
				check(t, r.Write(frozen, rows[:1]))
			}
			check(t, frozen.Commit(t.Context()))
			testenv.Eventually(t, "the log to be forgotten", func() bool {
				sweep(t, r)
				return r.Count(`SELECT count(*) FROM semel.relay_logs`) == 0
			})
			r.Relay(outbox.RelayConfig{})
			r.WantOnce("late")
		})
	}
}

// handOver is a worker's relay, with the test in the place of the worker.
type handOver struct {
	*relay.Relay
	rig  *relaytest.Rig
	t    *testing.T
	stop func()
}

func newHandOver(ctx context.Context, t *testing.T, r *relaytest.Rig) handOver {
	t.Helper()
	tel, err := telemetry.New("shop", nil, nil)
	check(t, err)
	own, err := relay.New(relay.Config{DB: r.DB(), JetStream: r.JS, Poll: 50 * time.Millisecond, InWorker: true, Logger: testenv.Logger(t), Telemetry: tel})
	check(t, err)
	r.Enqueue(subject, []string{"first"}) // It teaches the relay the stream.
	stop := r.Go(ctx, own.Run)
	r.Sent("first")
	return handOver{own, r, t, stop}
}

// reserve waits until the message gets a place in a log.
func (h handOver) reserve(key string) (rows []*message.Outgoing, done func(error)) {
	h.t.Helper()
	rows = h.rig.Compose(key)
	testenv.Eventually(h.t, "a place in a log", func() bool {
		if done = h.Reserve(rows); !rows[0].Logged() {
			done(pgx.ErrTxClosed)
		}
		return rows[0].Logged()
	})
	return rows, done
}

func (h handOver) commit(key string) {
	h.t.Helper()
	rows, done := h.reserve(key)
	h.rig.Commit(func(tx pgx.Tx) error { return h.rig.Write(tx, rows) })
	done(nil)
}

func TestMarkPassesOnlyWhatIsSentOrRolledBack(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		answer error
		lands  bool
	}{
		"a slow commit":                  {nil, true},
		"a lost commit that lands later": {io.ErrUnexpectedEOF, true},
		"a lost commit that never lands": {io.ErrUnexpectedEOF, false},
		"a commit that Postgres refuses": {&pgconn.PgError{Code: "23505"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			h := newHandOver(t.Context(), t, r)
			rows, done := h.reserve("early")
			h.commit("next")
			testenv.Eventually(t, "the next message to be stored", func() bool { return slices.Contains(r.Stored(), "next") })
			want := []string{"first", "next", "last"}
			if test.answer != nil {
				done(test.answer)
				r.Sent("next")
			}
			if test.lands {
				r.Commit(func(tx pgx.Tx) error { return r.Write(tx, rows) })
				wantCount(t, r, 1, logged+` WHERE key = 'early'`)
				want = append(want, "early")
			}
			if test.answer == nil {
				done(nil)
			} else if test.lands {
				r.Exec(`UPDATE semel.relay_logs SET due_at = now() WHERE id = $1`, rows[0].Place.Log)
			}
			h.commit("last")
			r.WantOnce(want...)
			r.WantUnverified(0)
			wantCount(t, r, len(want), `SELECT count(*) FROM semel.relay_sent`)
			if pg.NotCommitted(test.answer) {
				wantCount(t, r, 1, `SELECT count(*) FROM semel.relay_logs`)
			}
		})
	}
}

func TestMarkThatAFailoverLostIsNotSkipped(t *testing.T) {
	r := relaytest.New(t)
	h := newHandOver(t.Context(), t, r)
	h.commit("before")
	r.Sent("before")
	log := testenv.Value[int64](r.Env, `WITH lost AS (DELETE FROM semel.relay_marks RETURNING log) SELECT max(log) FROM lost`)
	h.commit("after")
	r.Sent("after")
	r.Exec(`UPDATE semel.relay_logs SET due_at = now() WHERE id = $1`, log)
	r.WantOnce("first", "before", "after")
	r.WantRows(`SELECT key || stream_seq FROM semel.relay_sent ORDER BY stream_seq`, "first1", "before2", "after3")
}

func TestRowThatAFailoverBroughtBackKeepsItsLog(t *testing.T) {
	r := relaytest.New(t)
	log := r.LeaveLog([]string{"sent", "moved"}, 1, time.Hour)[0].Place.Log
	for name, move := range map[string]relay.MarkMove{
		"a mark over a row that had moved to the outbox": {Log: log, Positions: []int64{1, 0}},
		"a renewal after a lost mark":                    {Log: log, From: 2, Lease: time.Hour},
	} {
		if held, err := relay.MoveMark(t.Context(), r.DB(), move); err != nil || held {
			t.Errorf("%s gives %v, %v", name, held, err)
		}
	}
	wantCount(t, r, 2, logged)
}

func TestWorkerThatStopsLeavesALogWhoseMarkWasLost(t *testing.T) {
	r := relaytest.New(t)
	h := newHandOver(t.Context(), t, r)
	h.commit("k")
	r.Sent("k")
	r.Exec(`DELETE FROM semel.relay_marks`)
	h.stop()
	r.Lapse()
	r.Relay(outbox.RelayConfig{})
	r.Sent("k")
	r.WantOnce("first", "k")
}

func TestFenceRefusesAWorkerWhoseLogWasTakenOver(t *testing.T) {
	r := relaytest.New(t, shortBatchTimeout)
	recreate(t, r, fenced)
	frozen, thaw := make(chan struct{}), make(chan struct{})
	var froze atomic.Bool
	h := newHandOver(probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.BeforePublish && e.Identity.Key == "k" && !froze.Swap(true) {
			close(frozen)
			select {
			case <-thaw:
			case <-t.Context().Done():
			}
		}
	}), t, r)
	h.commit("k")
	testenv.Receive(t, "the relay to freeze", frozen)
	testenv.Eventually(t, "the log to be taken over", func() bool {
		r.Exec(`UPDATE semel.relay_logs SET due_at = now() WHERE id IN (SELECT log FROM semel.relay_logged)`)
		return r.Count(logged) == 0
	})
	r.Sent("k")
	r.OutlastWindow()
	close(thaw)
	h.stop()
	r.WantOnce("first", "k")
}

func TestOperatorsSeeLoggedMessages(t *testing.T) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 10)
	rows := r.LeaveLog(keys, 3, time.Hour)
	a, err := admin.New(admin.Config{Pool: r.Pool, JetStream: r.JS})
	check(t, err)

	status, err := a.Status(t.Context())
	check(t, err)
	if status.Outbox.Unsent.Count != 10 {
		t.Errorf("status counts %d unsent messages", status.Outbox.Unsent.Count)
	}
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	check(t, err)
	state, err := client.State(t.Context(), keys[5])
	check(t, err)
	if !state.Unfinished {
		t.Errorf("the state is %+v", state)
	}
	if _, err := a.Erase(t.Context(), admin.EraseRequest{Key: keys[5], Actor: "test"}); !errors.Is(err, admin.ErrUnfinished) {
		t.Errorf("erasing gives %v", err)
	}
	wantCount(t, r, 10, logged)

	_, err = relay.MoveMark(t.Context(), r.DB(), relay.MarkMove{Log: rows[0].Place.Log, Sender: "shop", Positions: []int64{1, 2, 3}})
	check(t, err)
	_, err = a.Erase(t.Context(), admin.EraseRequest{Key: keys[0], Actor: "test"})
	check(t, err)
	r.WantRows(`SELECT key FROM semel.relay_log WHERE n <= 3 ORDER BY n`, keys[1:3]...)

	lost := r.Messages(relaytest.Stream)[1]
	check(t, events(t, r).DeleteMsg(t.Context(), lost.Sequence))
	result, err := a.Do(t.Context(), admin.Request{Action: admin.Republish, Filter: admin.Filter{Stream: relaytest.Stream}, Actor: "test"})
	check(t, err)
	if result.Applied != 1 {
		t.Fatalf("republishing gives %+v", result)
	}
	r.Relay(outbox.RelayConfig{})
	r.Sent(keys[1])
	again := r.Messages(relaytest.Stream)[2]
	again.Header[jetstream.MsgIDHeader] = lost.Header[jetstream.MsgIDHeader]
	if again.Subject != lost.Subject || !bytes.Equal(again.Data, lost.Data) || !reflect.DeepEqual(again.Header, lost.Header) {
		t.Errorf("it was sent again as %+v, and first as %+v", again, lost)
	}
}

func TestPurgeOfALogLeavesItsUnsentMessages(t *testing.T) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 3)
	log := r.LeaveLog(keys, 2, time.Hour)[0].Place.Log
	for n := range int64(2) {
		r.Exec(`UPDATE semel.relay_marks SET sent_at = sent_at - interval '2 days'`)
		_, err := relay.MoveMark(t.Context(), r.DB(), relay.MarkMove{Log: log, Sender: "shop", From: n, Positions: []int64{n + 1}})
		check(t, err)
	}
	r.Exec(`UPDATE semel.relay_log SET created_at = created_at - interval '2 days'`)
	purge := func(want ...string) {
		t.Helper()
		_, err := relay.SentPurge(r.DB(), relay.DefaultKeepSent).Delete(t.Context(), 1000)
		check(t, err)
		r.WantRows(`SELECT key FROM semel.relay_log ORDER BY n`, want...)
		r.WantRows(`SELECT key FROM semel.relay_unsent`, keys[2])
	}
	purge(keys[1:]...)
	r.Exec(`UPDATE semel.relay_marks SET sent_at = sent_at - interval '2 days'`)
	purge(keys[2])
	wantCount(t, r, 0, `SELECT count(*) FROM semel.relay_marks`)
}
