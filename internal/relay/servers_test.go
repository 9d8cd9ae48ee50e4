package relay_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func mapSubject(t *testing.T, r *relaytest.Rig, from, to string) {
	t.Helper()
	check(t, r.NATS.Server().GlobalAccount().AddMapping(from, to))
}

// wantFinding requires that doctor has a finding of a check, with some words in it.
func wantFinding(t *testing.T, r *relaytest.Rig, name string, severity admin.Severity, words string) {
	t.Helper()
	a, err := admin.New(admin.Config{Pool: r.Pool, JetStream: r.JS})
	check(t, err)
	findings, err := a.Doctor(t.Context())
	check(t, err)
	if !slices.ContainsFunc(findings, func(f admin.Finding) bool {
		return f.Check == name && f.Severity == severity && strings.Contains(f.Message, words)
	}) {
		t.Errorf("doctor has no %s finding %s about %q: %+v", severity, name, words, findings)
	}
}

func TestMappedMessageInDoubtIsStoredOnce(t *testing.T) {
	eachStep(t, func(t *testing.T, r *relaytest.Rig, step probe.Step) {
		r.Stream("AUDIT", "audit.>") // It lists the subject, and never gets the message.
		mapSubject(t, r, "audit.a", subject)
		r.Enqueue("audit.a", []string{"k"})
		r.Crash(step, "k")
		r.OutlastWindow()
		r.Relay(outbox.RelayConfig{})
		r.WantOnce("k")
		if step == probe.BeforePublish { // No position of the right stream was recorded.
			r.WantUnverified(1)
		}
		if n := len(r.Messages("AUDIT")); n != 0 {
			t.Errorf("the other stream has %d messages", n)
		}
	})
}

func TestRelayReachesWhatAPlainPublishReaches(t *testing.T) {
	r := relaytest.New(t)
	mapSubject(t, r, "orders.*", "events.orders.{{wildcard(1)}}")
	keys := relaytest.Keys("k", 20)
	for _, key := range keys {
		r.Enqueue("orders."+key, []string{key})
	}
	r.Relay(outbox.RelayConfig{})
	r.WantOnce(keys...)
	r.WantUnverified(0)
	if n := len(r.Messages(relaytest.Stream)); n != len(keys) {
		t.Errorf("the stream has %d messages, so a probe was stored", n)
	}
	wantFinding(t, r, "no_stream", admin.OK, "20 subjects")
}

func TestPlainSubscriberGetsNoMessageThatHasNoStream(t *testing.T) {
	r := relaytest.New(t)
	plain, err := r.Conn.SubscribeSync("nowhere")
	check(t, err)
	check(t, r.Conn.Flush())
	r.Enqueue("nowhere", []string{"k"})
	r.Relay(outbox.RelayConfig{Lease: 2 * time.Second})
	r.Stuck("k", "no_stream")
	msg, err := plain.NextMsg(testenv.Timeout)
	check(t, err)
	if len(msg.Data) > 0 || msg.Header.Get(semel.HeaderKey) != "" {
		t.Errorf("the subscriber got %+v", msg)
	}
}

func TestHandoffWaitsForAListenerOnAnInterestStream(t *testing.T) {
	r := relaytest.New(t)
	stream := recreate(t, r, func(c *jetstream.StreamConfig) { c.Retention = jetstream.InterestPolicy })
	listen := func(name, filter string) {
		_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: name, FilterSubject: filter})
		check(t, err)
	}
	listen("other", "events.other")
	r.Commit(func(tx pgx.Tx) error {
		return r.Box.Handoff(semel.WithKey(t.Context(), "handoff"), tx, "next", subject, 1)
	})
	r.Commit(func(tx pgx.Tx) error {
		db, err := pg.New(nil, "")
		check(t, err)
		b := db.NewBatch()
		message.Enqueue(b, []*message.Outgoing{{ID: message.NewMessageID(), Identity: semel.Identity{Key: "awaited"}, NeedsListener: true,
			Message: schema.Message{Subject: subject, Header: nats.Header{semel.HeaderKey: {"awaited"}}}}})
		return b.SendOn(t.Context(), tx)
	})
	r.Enqueue(subject, []string{"event"})
	r.Relay(outbox.RelayConfig{})
	r.Sent("event")
	r.Stuck("handoff", "no_listener")
	r.Stuck("awaited", "no_listener")
	wantFinding(t, r, "no_listener", admin.Warning, subject)
	listen("agent", "events.placed")
	r.WantOnce("handoff", "awaited")
}

// The server answers so only in a race with its own shutdown, so a subscriber stands
// in for the answer, in front of a stream that really stores the message.
func TestStoreThatClosedLeavesTheMessageInDoubt(t *testing.T) {
	r := relaytest.New(t)
	mapSubject(t, r, subject, "closing")
	_, err := r.Conn.Subscribe("closing", func(msg *nats.Msg) {
		_, err := r.JS.PublishMsg(context.Background(), &nats.Msg{Subject: "events.stored", Header: msg.Header, Data: msg.Data})
		if err == nil {
			_ = msg.Respond([]byte(`{"stream":"EVENTS","error":{"code":503,"err_code":10077,"description":"store is closed"}}`))
		}
	})
	check(t, err)
	check(t, r.Conn.Flush())
	r.Enqueue(subject, []string{"k"})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
}

func TestNoReplyGrowsWithTheGapsInAStream(t *testing.T) {
	r := relaytest.New(t)
	stream := recreate(t, r, func(c *jetstream.StreamConfig) { c.Storage = jetstream.MemoryStorage })
	_, err := r.JS.Publish(t.Context(), "events.first", nil)
	check(t, err)
	fill(t, r, 10_000)
	_, err = r.JS.Publish(t.Context(), "events.last", nil)
	check(t, err)
	check(t, stream.Purge(t.Context(), jetstream.WithPurgeSubject("events.other")))
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.BeforePublish, "k")
	proxy, cfg := behindNATSProxy(t, r)
	cfg.Lease = 0
	r.Relay(cfg)
	r.Drained()
	r.WantUnverified(0)
	if got := proxy.Stats().ToClient; got > 30_000 { // The list of gaps alone has 49,000.
		t.Errorf("the relay was sent %d bytes", got)
	}
}

func TestPileOfStuckMessagesIsPassedOverAndNotRewritten(t *testing.T) {
	t.Parallel()
	const pile = 6000
	for name, orderingKey := range map[string]string{"no stream": "NULL", "one ordering key": "'line'"} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			r.Enqueue("nowhere", []string{"first"})
			r.Exec(fmt.Sprintf(`WITH model AS (DELETE FROM semel.relay_outbox RETURNING *)
				INSERT INTO semel.relay_outbox (id, not_before, due_at, consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload)
				SELECT gen_random_uuid(), now(), clock_timestamp(), consumer, scope, 'k-' || n, hop, parent, subject, %s, envelope, payload
				FROM model, generate_series(1, %d) n`, orderingKey, pile))
			inserted := testenv.Value[string](r.Env, `SELECT xmin::text FROM semel.relay_outbox LIMIT 1`)
			r.Enqueue(subject, []string{"bystander"})
			r.Relay(outbox.RelayConfig{})
			r.Sent("bystander")
			testenv.Eventually(t, "a second try", func() bool { return r.Count(`SELECT max(failures) FROM semel.relay_outbox`) >= 2 })
			// On a slow machine, several batches are claimed before the first has failed.
			if untouched := r.Count(`SELECT count(*) FROM semel.relay_outbox WHERE xmin::text = $1`, inserted); untouched == 0 {
				t.Error("every row was rewritten")
			}
			if name == "no stream" {
				a, err := admin.New(admin.Config{Pool: r.Pool})
				check(t, err)
				testenv.Eventually(t, "the whole pile to show as stuck", func() bool {
					status, err := a.Status(t.Context())
					return err == nil && status.Outbox.Stuck.Count == pile
				})
			}
			stream := r.StreamWith(jetstream.StreamConfig{Name: "NOWHERE", Subjects: []string{"nowhere"}, Storage: jetstream.MemoryStorage})
			r.Drained()
			info, err := stream.Info(t.Context())
			check(t, err)
			disordered := r.Count(`SELECT count(*) FROM (SELECT stream_seq - lag(stream_seq) OVER (ORDER BY seq) AS step
				FROM semel.relay_sent WHERE ordering_key IS NOT NULL) s WHERE step <> 1`)
			if info.State.Msgs != pile || disordered > 0 {
				t.Errorf("the stream has %d messages, %d of them out of order", info.State.Msgs, disordered)
			}
		})
	}
}
