// Package relaytest is the rig that the tests of the outbox and the relay share.
package relaytest

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

// The stream that most tests publish to, and one of its subjects.
const (
	Stream  = "EVENTS"
	Subject = "events.placed"
)

// Rig is a migrated database, a broker and an outbox. Its methods fail the test
// on any error.
type Rig struct {
	*testenv.Env
	Box *outbox.Outbox

	t *testing.T
}

// New marks the test as parallel, and returns a Rig that has the stream.
func New(t *testing.T, options ...testenv.Option) *Rig {
	t.Helper()
	t.Parallel()
	r := On(t, testenv.NewMigrated(t, options...))
	r.StreamWith(Events())
	return r
}

// On returns a Rig with no stream.
func On(t *testing.T, env *testenv.Env) *Rig {
	t.Helper()
	Check(t, migrations.Up(t.Context(), env.Pool, ""))
	box, err := outbox.New(outbox.Config{Name: "shop"})
	Check(t, err)
	return &Rig{Env: env, Box: box, t: t}
}

// Events has the shortest duplicate window that the server allows, so that the
// broker hides no second copy.
func Events() jetstream.StreamConfig {
	return jetstream.StreamConfig{Name: Stream, Subjects: []string{"events.>"}, Duplicates: 100 * time.Millisecond}
}

// Denying adds a user to the broker who may not publish to a subject. See Limited.
func Denying(subject string) testenv.Option {
	limits := &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{subject}}}
	return func(o *devservers.Options) {
		o.NATS.Configure = func(o *server.Options) {
			o.NoAuthUser = "anyone"
			o.Users = []*server.User{{Username: "anyone"}, {Username: "limited", Password: "limited", Permissions: limits}}
		}
	}
}

// Limited connects as the user that Denying added.
func (r *Rig) Limited() jetstream.JetStream {
	r.t.Helper()
	_, js := testenv.Connect(r.t, r.NATS.URL(), nats.UserInfo("limited", "limited"))
	return js
}

// Check fails the test on an error.
func Check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Keys returns prefix-0 and so on.
func Keys(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("%s-%d", prefix, i)
	}
	return keys
}

// Commit runs fn in a transaction.
func (r *Rig) Commit(fn func(tx pgx.Tx) error) {
	r.t.Helper()
	Check(r.t, pgx.BeginFunc(r.t.Context(), r.Pool, fn))
}

// Enqueue commits a message for each key, in one transaction.
func (r *Rig) Enqueue(subject string, keys []string, options ...outbox.Option) {
	r.t.Helper()
	r.Commit(func(tx pgx.Tx) error {
		for _, key := range keys {
			if err := r.Box.Enqueue(r.t.Context(), tx, subject, key, key, options...); err != nil {
				return err
			}
		}
		return nil
	})
}

// NewRelay fills in what cfg leaves out.
func (r *Rig) NewRelay(cfg outbox.RelayConfig) *outbox.Relay {
	r.t.Helper()
	cfg.Pool, cfg.JetStream = cmp.Or(cfg.Pool, r.Pool), cmp.Or(cfg.JetStream, r.JS)
	cfg.Poll, cfg.Logger = cmp.Or(cfg.Poll, 50*time.Millisecond), testenv.Logger(r.t)
	relay, err := outbox.NewRelay(cfg)
	Check(r.t, err)
	return relay
}

// Relay runs a relay until the test ends.
func (r *Rig) Relay(cfg outbox.RelayConfig) *outbox.Relay {
	r.t.Helper()
	relay := r.NewRelay(cfg)
	r.Go(r.t.Context(), relay.Run)
	return relay
}

// Doom calls run, and ends the batch that reaches step with the given key, so
// that it neither publishes nor writes again. Then dead returns.
func (r *Rig) Doom(run func(context.Context) error, step probe.Step, key string) (dead func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	stop := r.Go(probe.With(ctx, func(e probe.Event) {
		if e.Step == step && e.Identity.Key == key {
			cancel()
			runtime.Goexit()
		}
	}), run)
	return func() {
		r.t.Helper()
		testenv.Receive(r.t, "the relay to die "+string(step), ctx.Done())
		stop()
	}
}

// Crash runs a relay that dies at step with the given key, and ends its lease.
func (r *Rig) Crash(step probe.Step, key string) {
	r.t.Helper()
	r.Doom(r.NewRelay(outbox.RelayConfig{}).Run, step, key)()
	r.Lapse()
}

// Lapse ends the claims on messages in doubt. There must be one.
func (r *Rig) Lapse() {
	r.t.Helper()
	if r.Count(`WITH u AS (UPDATE semel.relay_outbox SET due_at = now() WHERE token IS NOT NULL AND floor_stream IS NOT NULL RETURNING 1),
			logs AS (UPDATE semel.relay_logs SET due_at = now())
		SELECT count(*) FROM (TABLE u UNION ALL SELECT 1 FROM semel.relay_logged) lapsed`) == 0 {
		r.t.Fatal("no message is in doubt")
	}
}

// OutlastWindow waits until the stream has forgotten the ids that it has seen.
// It stores two messages with no key to find that out.
func (r *Rig) OutlastWindow() {
	r.t.Helper()
	id, stored := semel.NewKey(), 0
	testenv.Eventually(r.t, "the duplicate window to pass", func() bool {
		if ack, err := r.JS.Publish(r.t.Context(), "events.other", nil, jetstream.WithMsgID(id)); err == nil && !ack.Duplicate {
			stored++
		}
		return stored == 2
	})
}

// Drained waits until no message is unsent, in the outbox or in a log.
func (r *Rig) Drained() {
	r.t.Helper()
	testenv.Eventually(r.t, "the outbox to drain", func() bool {
		return r.Count(`SELECT count(*) FROM semel.relay_unsent`) == 0
	})
}

// Sent waits until the message with a key is marked sent.
func (r *Rig) Sent(key string) {
	r.t.Helper()
	testenv.Eventually(r.t, key+" to be sent", func() bool { return r.Count(`SELECT count(*) FROM semel.relay_sent WHERE key = $1`, key) > 0 })
}

// Stuck waits until the message with a key has a reason, and returns its error.
func (r *Rig) Stuck(key, reason string) string {
	r.t.Helper()
	var text string
	testenv.Eventually(r.t, key+" to be stuck as "+reason, func() bool {
		text = testenv.Value[string](r.Env, `SELECT coalesce(max(error), '') FROM semel.relay_outbox WHERE key = $1 AND reason = $2`, key, reason)
		return text != ""
	})
	return text
}

// Stored returns the keys in the stream, oldest first.
func (r *Rig) Stored() []string {
	r.t.Helper()
	var keys []string
	for _, m := range r.Messages(Stream) {
		if key := m.Header.Get(semel.HeaderKey); key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

// WantOnce waits for the outbox to drain, and requires that the stream holds
// these keys, once each, and no others.
func (r *Rig) WantOnce(keys ...string) {
	r.t.Helper()
	r.Drained()
	if got := r.Stored(); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(keys))) {
		r.t.Fatalf("the stream holds %d messages, want %d:\n got %v\nwant %v", len(got), len(keys), got, keys)
	}
}

// WantUnverified requires that so many sent messages had no proof.
func (r *Rig) WantUnverified(want int) {
	r.t.Helper()
	if got := r.Count(`SELECT count(*) FROM semel.relay_sent WHERE unverified`); got != want {
		r.t.Errorf("%d messages are unverified, want %d", got, want)
	}
}

// Compose returns a message for each key.
func (r *Rig) Compose(keys ...string) []*message.Outgoing {
	r.t.Helper()
	rows := make([]*message.Outgoing, len(keys))
	for i, key := range keys {
		var err error
		id := semel.Identity{Key: key, Parent: "sender"}
		rows[i], err = message.Compose(r.t.Context(), "shop", id, message.Draft{Subject: Subject, Payload: []byte(`"` + key + `"`)}, 1<<20)
		Check(r.t, err)
	}
	return rows
}

// OpenLog opens a log under a lease, and returns messages that have their places in it.
func (r *Rig) OpenLog(keys []string, lease time.Duration) []*message.Outgoing {
	r.t.Helper()
	stream, err := r.JS.Stream(r.t.Context(), Stream)
	Check(r.t, err)
	created := stream.CachedInfo().Created.UnixNano()
	log, token, rows := 1+rand.Int64N(math.MaxInt64), pg.NewToken(), r.Compose(keys...)
	Check(r.t, relay.OpenLog(r.t.Context(), r.DB(), log, lease))
	for i, row := range rows {
		row.Token, row.Place = token, message.LogPlace{Log: log, N: int64(i + 1)}
		row.SearchFrom = message.StreamPosition{Stream: Stream, Created: created, Time: created}
	}
	return rows
}

// Write stores messages as a worker's commit does.
func (r *Rig) Write(tx pgx.Tx, rows []*message.Outgoing) error {
	b := r.DB().NewBatch()
	message.Enqueue(b, rows)
	return b.SendOn(r.t.Context(), tx)
}

// LeaveLog commits messages to a log, and publishes the first few. That is what a
// worker leaves which dies in mid-publish.
func (r *Rig) LeaveLog(keys []string, published int, lease time.Duration) []*message.Outgoing {
	r.t.Helper()
	rows := r.OpenLog(keys, lease)
	r.Commit(func(tx pgx.Tx) error { return r.Write(tx, rows) })
	for _, row := range rows[:published] {
		msg := &nats.Msg{Subject: Subject, Header: row.Message.Header, Data: row.Message.Payload}
		_, err := r.JS.PublishMsg(r.t.Context(), msg, jetstream.WithMsgID(row.ID.String()))
		Check(r.t, err)
	}
	return rows
}

// AwaitLog waits until a worker's relay has a log.
func (r *Rig) AwaitLog() {
	r.t.Helper()
	testenv.Eventually(r.t, "a log to be opened", func() bool { return r.Count(`SELECT count(*) FROM semel.relay_logs WHERE NOT closed`) > 0 })
}
