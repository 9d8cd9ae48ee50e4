package outbox_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/outbox"
)

const subject = relaytest.Subject

var check = relaytest.Check

func TestOnlyWhatCommitsIsPublished(t *testing.T) {
	r, ctx := relaytest.New(t), t.Context()
	r.Relay(outbox.RelayConfig{})

	tx, err := r.Pool.Begin(ctx)
	check(t, err)
	check(t, r.Box.Enqueue(ctx, tx, subject, "rolled back", 1))
	check(t, tx.Rollback(ctx))
	r.Commit(func(tx pgx.Tx) error {
		savepoint, err := tx.Begin(ctx)
		check(t, err)
		check(t, r.Box.Enqueue(ctx, savepoint, subject, "undone", 2))
		check(t, savepoint.Rollback(ctx))
		return r.Box.Enqueue(ctx, tx, subject, "committed", map[string]int{"cents": 100})
	})

	r.WantOnce("committed")
	r.WantUnverified(0)
	m := r.Messages(relaytest.Stream)[0]
	if m.Subject != subject || string(m.Data) != `{"cents":100}` {
		t.Errorf("stored %s %s", m.Subject, m.Data)
	}
	if r.Count(`SELECT count(*) FROM semel.relay_sent WHERE id::text = $1 AND stream = 'EVENTS' AND stream_seq = 1`, m.Header.Get("Nats-Msg-Id")) != 1 {
		t.Error("the sent row does not say where the message is")
	}
}

func TestMessagesThatShareAKeyAreAllStored(t *testing.T) {
	r := relaytest.New(t)
	config := relaytest.Events()
	config.Duplicates = time.Hour
	r.StreamWith(config)
	r.Enqueue(subject, []string{"k", "k", "k"})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k", "k", "k")
}

func TestMessagesCarryTheirIdentity(t *testing.T) {
	r := relaytest.New(t)
	from := semel.Identity{Key: ` "order" 1`, Scope: "acme", Hop: "h1", Root: "entry", Parent: "before"}
	ctx, inOrder := semel.NewContext(t.Context(), from), outbox.OrderingKey("all")
	var child string
	r.Commit(func(tx pgx.Tx) (err error) {
		child, err = r.Box.Emit(ctx, tx, "placed", subject, 1, inOrder)
		return errors.Join(err, r.Box.Handoff(ctx, tx, "ship", subject, 2, inOrder), r.Box.Enqueue(ctx, tx, subject, "chosen", 3, inOrder),
			r.Box.Enqueue(semel.WithScope(t.Context(), "acme"), tx, subject, "alone", 4, inOrder))
	})
	r.Relay(outbox.RelayConfig{})
	r.Drained()

	want := []semel.Identity{
		{Key: from.Child("shop", "placed").Key, Scope: "acme", Root: "entry", Parent: from.Key},
		{Key: from.Key, Scope: "acme", Hop: from.Handoff("shop", "ship").Hop, Root: "entry", Parent: from.Key},
		{Key: "chosen", Scope: "acme", Root: "entry", Parent: from.Key},
		{Key: "alone", Scope: "acme"},
	}
	var got []semel.Identity
	for _, m := range r.Messages(relaytest.Stream) {
		id, err := semel.FromHeader(m.Header)
		check(t, err)
		got = append(got, id)
	}
	if !slices.Equal(got, want) || child != want[0].Key {
		t.Errorf("Emit returned %q\n got %+v\nwant %+v", child, got, want)
	}
}

func TestHeadersAndBytesArriveUnchanged(t *testing.T) {
	r := relaytest.New(t)
	payload := []byte("\x00\xff\r\nPUB x 0\r\n")
	header := map[string][]string{
		"lower-case": {"one", "two"}, "Empty": {""}, "Text": {"größe: '; --", "\xff"}, "Semel-Reply-To": {"_INBOX.me"},
		"X-Nats-Rollup": {"all"}, "About": {"Nats-Expected-Stream: OTHER"},
	}
	var options []outbox.Option
	for name, values := range header {
		for _, value := range values {
			options = append(options, outbox.Header(name, value))
		}
	}
	r.Commit(func(tx pgx.Tx) error {
		return r.Box.Enqueue(t.Context(), tx, "events.größe", "k", payload, options...)
	})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")

	m := r.Messages(relaytest.Stream)[0]
	if m.Subject != "events.größe" || !bytes.Equal(m.Data, payload) {
		t.Errorf("stored %q %q", m.Subject, m.Data)
	}
	for name, want := range header {
		if !slices.Equal(m.Header[name], want) {
			t.Errorf("header %s is %q, want %q", name, m.Header[name], want)
		}
	}
}

func TestBadMessageIsRefusedAndTheTransactionGoesOn(t *testing.T) {
	r, ctx := relaytest.New(t), t.Context()
	r.Commit(func(tx pgx.Tx) error {
		refused := func(cause string, err error) {
			t.Helper()
			if class, _ := semel.Classify(err); class != semel.ClassPermanent || !strings.Contains(err.Error(), cause) {
				t.Errorf("got %v, want a permanent error about %q", err, cause)
			}
		}
		for bad, cause := range map[string]string{
			"": "empty token", "a..b": "empty token", "a.*": "wildcard", "a.>": "wildcard", "a b": "white space", "a\r\nPUB": "white space",
			"a\x00": "control", "a\xff": "UTF-8", "$JS.API.INFO": "starts with $", strings.Repeat("a", 5000): "limit is 1024",
		} {
			refused(cause, r.Box.Enqueue(ctx, tx, bad, "k", 1))
		}
		for bad, cause := range map[string]string{"": "no idempotency key", " ": "blank", "a\n": "control", strings.Repeat("k", 256): "limit is 255"} {
			refused(cause, r.Box.Enqueue(ctx, tx, subject, bad, 1))
		}
		for _, c := range []struct{ name, value, cause string }{
			{"Nats-Msg-Id", "x", "reserved"}, {"nats-rollup", "all", "reserved"}, {"idempotency-KEY", "x", "reserved"},
			{"Semel-Scope", "other", "reserved"}, {"Status", "404", "reserved"}, {"", "x", "token"}, {"A B", "x", "token"},
			{"A:", "x", "token"}, {"Ä", "x", "token"}, {"A", "x\r\nNats-Rollup: all", "control"}, {"A", " x", "white space"},
			{"A", strings.Repeat("x", 65536), "headers are too large"},
		} {
			refused(c.cause, r.Box.Enqueue(ctx, tx, subject, "k", 1, outbox.Header(c.name, c.value)))
		}
		refused("ordering key", r.Box.Enqueue(ctx, tx, subject, "k", 1, outbox.OrderingKey("a\x00")))
		refused("too large", r.Box.Enqueue(ctx, tx, subject, "k", make([]byte, 1<<20)))
		refused("encode", r.Box.Enqueue(ctx, tx, subject, "k", math.NaN()))
		refused(".cents would be lost", r.Box.Enqueue(ctx, tx, subject, "k", []struct{ ID, cents int }{{1, 500}}))
		refused(semel.HeaderScope, r.Box.Enqueue(semel.WithScope(ctx, "a\x00"), tx, subject, "k", 1))
		refused("semel.WithKey", r.Box.Handoff(ctx, tx, "ship", subject, 1))
		_, err := r.Box.Emit(semel.WithKey(ctx, "k"), tx, "", subject, 1)
		refused("name", err)
		return r.Box.Enqueue(ctx, tx, subject, "good", 1)
	})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("good")
}

func TestLargestAcceptedMessageIsTakenByTheServer(t *testing.T) {
	const limit = 100_000
	r := relaytest.New(t, func(o *devservers.Options) { o.NATS.MaxPayload = limit })
	box, err := outbox.New(outbox.Config{Name: "shop", MaxPayload: limit})
	check(t, err)
	largest := func(from int, enqueue func(tx pgx.Tx, size int) error) {
		r.Commit(func(tx pgx.Tx) error {
			size := from
			for ; size > from-1000 && enqueue(tx, size) != nil; size-- {
			}
			if size == from || size == from-1000 {
				t.Errorf("the limit is not just under %d", from)
			}
			return nil
		})
	}
	largest(limit, func(tx pgx.Tx, size int) error {
		return box.Enqueue(t.Context(), tx, subject, "payload", make([]byte, size))
	})
	largest(65535, func(tx pgx.Tx, size int) error {
		return box.Enqueue(t.Context(), tx, "events."+strings.Repeat("s", 1017), "header", 1, outbox.Header("A", strings.Repeat("x", size)))
	})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("payload", "header")
}

func TestDelayedMessageWaitsAndHoldsUpNoOther(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"never"}, outbox.Delay(math.MaxInt64))
	r.Enqueue(subject, []string{"later"}, outbox.Delay(time.Second))
	r.Enqueue(subject, []string{"now"}, outbox.Delay(-time.Hour))
	r.Relay(outbox.RelayConfig{Poll: time.Hour}) // It must wake for the delay by itself.
	r.Sent("later")
	r.Sent("now")
	if r.Count(`SELECT count(*) FROM semel.relay_sent WHERE key = 'later' AND sent_at >= created_at + interval '1 s'`) != 1 {
		t.Error("the message went out early")
	}
	if got := r.Stored(); len(got) != 2 {
		t.Errorf("stored %v", got)
	}
}

func TestEnqueueOnAFinishedTransactionFails(t *testing.T) {
	r := relaytest.New(t)
	var kept pgx.Tx
	r.Commit(func(tx pgx.Tx) error { kept = tx; return nil })
	if err := r.Box.Enqueue(context.Background(), kept, subject, "late", 1); !errors.Is(err, pgx.ErrTxClosed) {
		t.Errorf("got %v, want %v", err, pgx.ErrTxClosed)
	}
	if n := r.Count(`SELECT count(*) FROM semel.relay_unsent`); n != 0 {
		t.Errorf("%d rows were written", n)
	}
}

func TestBadConfigIsRefused(t *testing.T) {
	t.Parallel()
	for cause, cfg := range map[string]outbox.Config{
		"Config.Name": {}, "Config.MaxPayload": {Name: "a", MaxPayload: -1}, "schema name": {Name: "a", Schema: `a"b`},
	} {
		if _, err := outbox.New(cfg); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error about %s", err, cause)
		}
	}
}
