package deployment_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// site is a deployment. Its Env has every privilege, and prepares and inspects.
// Semel itself gets the other connections.
type site struct {
	*testenv.Env
	t                *testing.T
	pool             *pgxpool.Pool
	worker, producer jetstream.JetStream
	log              refusals
}

func newSite(t *testing.T, env *testenv.Env) *site {
	return &site{Env: env, t: t, pool: env.Pool, worker: env.JS, producer: env.JS}
}

var must = testenv.Must

// refusals keeps the lines of a log that show a setting at fault. Much of the
// work is retried or merely logged, so it could finish in spite of them.
type refusals struct {
	mu    sync.Mutex
	lines []string
}

func (r *refusals) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, sign := range []string{"permission denied", "Violation", "prepared statement", "encode"} {
		if strings.Contains(string(line), sign) {
			r.lines = append(r.lines, string(line))
		}
	}
	return len(line), nil
}

func (s *site) await(what string, cond func() bool) {
	s.t.Helper()
	testenv.Eventually(s.t, what, func() bool {
		s.t.Helper()
		s.log.mu.Lock()
		refused := strings.Join(s.log.lines, "")
		s.log.mu.Unlock()
		if refused != "" {
			s.t.Fatalf("while waiting for %s:\n%s", what, refused)
		}
		return cond()
	})
}

func (s *site) awaitSQL(condition string) {
	s.t.Helper()
	s.await(condition, func() bool { return testenv.Value[bool](s.Env, "SELECT "+condition) })
}

func (s *site) logger() *slog.Logger {
	return slog.New(slog.NewMultiHandler(slog.NewTextHandler(&s.log, nil), testenv.Logger(s.t).Handler()))
}

// background calls run until stop, or the end of the test.
func (s *site) background(run func(context.Context) error) (stop func()) {
	return s.Go(context.Background(), run)
}

func (s *site) submit(subject, key string, payload string) {
	s.t.Helper()
	must(s.t, consumer.Submit(s.t.Context(), s.producer, subject, key, payload))
}

// exercise takes every kind of statement and request that Semel sends through
// the site's connections.
func (s *site) exercise() {
	must(s.t, migrations.Up(s.t.Context(), s.pool, ""))
	s.Exec(`CREATE TABLE orders (id text); GRANT INSERT ON orders TO PUBLIC`)
	s.Stream("TASKS", "tasks.>")
	s.StreamWith(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}, Duplicates: 100 * time.Millisecond})
	stop := s.background(s.newWorker(0).Run)
	s.runTasks()
	s.follow()
	s.serveRequests()
	stop()
	s.recoverInDoubt()
	s.purge()
}

func (s *site) runTasks() {
	for _, id := range []string{"a", "b", "c", "c", "stumbles", "doomed"} {
		for _, mode := range []string{"each", "group", "batch"} {
			s.submit("tasks."+mode, mode+"-"+id, id)
		}
	}
	s.submit("tasks.each", "each-a", "other content")
	s.submit("tasks.unhandled", "unhandled", "x")
	_, err := s.JS.Publish(s.t.Context(), "tasks.each", []byte(`"no key"`))
	must(s.t, err)
	for _, id := range []string{"unanswered", "abandoned", "slow"} {
		s.submit("tasks.long", id, id)
	}
	s.awaitSQL(`(SELECT count(*) FROM semel.task_keys WHERE outcome IS NOT NULL) = 15`)
	s.submit("tasks.long", "look-alike", "slow")

	ctx, cancel := context.WithTimeout(s.t.Context(), testenv.Timeout)
	defer cancel()
	if got, err := consumer.SubmitAndWait[string](ctx, s.producer, "tasks.each", "each-b", "b"); err != nil || got != "b" {
		s.t.Fatalf("the duplicate's answer is %q, %v", got, err)
	}
	s.awaitSQL(`(SELECT string_agg(reason, ' ' ORDER BY reason) FROM semel.task_pending WHERE due_at IS NULL)
		= 'conflict look_alike no_handler no_key permanent permanent permanent'`)
	s.awaitSQL(`(SELECT count(*) FROM orders) = 14 AND NOT EXISTS (SELECT FROM semel.relay_unsent)
		AND EXISTS (SELECT FROM semel.journal_effects WHERE key = 'abandoned' AND state = 'undone')`)
	if events := len(s.Messages("EVENTS")); events != 14 {
		s.t.Fatalf("%d events, want 14", events)
	}
}

func (s *site) follow() {
	client, err := tasks.New(tasks.Config{Pool: s.pool})
	must(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), testenv.Timeout)
	defer cancel()
	var got string
	for event, err := range client.Follow(ctx, "slow", "") {
		must(s.t, err)
		got += string(event.Kind) + string(event.Value)
	}
	if got != `progress"slow"result` {
		s.t.Fatalf("a reader got %s", got)
	}
}

func (s *site) serveRequests() {
	inbox, err := dedupe.New(dedupe.Config{Pool: s.pool, Name: "api"})
	must(s.t, err)
	for _, want := range []bool{true, false} {
		must(s.t, pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error {
			fresh, err := inbox.Claim(semel.WithKey(s.t.Context(), "request"), tx, dedupe.FingerprintOf("api", nil))
			if err == nil && fresh != want {
				return errors.New("the claim gave the wrong answer")
			}
			return err
		}))
	}
}

func (s *site) newRelay(keepSent time.Duration) *outbox.Relay {
	relay, err := outbox.NewRelay(outbox.RelayConfig{Pool: s.pool, JetStream: s.worker, Lease: time.Second, KeepSent: keepSent, Logger: s.logger()})
	must(s.t, err)
	return relay
}

// recoverInDoubt has a relay publish two messages and fail to record it. The
// next relay must find one in the stream, and prove the other absent.
func (s *site) recoverInDoubt() {
	box, err := outbox.New(outbox.Config{Name: "api"})
	must(s.t, err)
	ctx, before := s.t.Context(), len(s.Messages("EVENTS"))
	must(s.t, pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		return errors.Join(box.Enqueue(ctx, tx, "events.doubt", "found", 1), box.Enqueue(ctx, tx, "events.doubt", "absent", 2))
	}))
	s.Exec(`ALTER TABLE semel.relay_outbox_sent ADD CONSTRAINT jammed CHECK (false) NOT VALID`)
	stop := s.background(s.newRelay(0).Run)
	s.await("both messages", func() bool { return len(s.Messages("EVENTS")) >= before+2 })
	stop()
	// So many that the search makes a consumer.
	const later = 250
	for range later {
		_, err := s.JS.Publish(ctx, "events.later", nil)
		must(s.t, err)
	}
	s.Exec(`UPDATE semel.relay_outbox SET id = CASE key WHEN 'absent' THEN gen_random_uuid() ELSE id END, due_at = now() + '200 ms';
		ALTER TABLE semel.relay_outbox_sent DROP CONSTRAINT jammed`)
	defer s.background(s.newRelay(0).Run)()
	s.awaitSQL(`NOT EXISTS (SELECT FROM semel.relay_unsent)`)
	added, unverified := len(s.Messages("EVENTS"))-before-later, s.Count(`SELECT count(*) FROM semel.relay_sent WHERE unverified`)
	if added != 3 || unverified != 0 {
		s.t.Fatalf("%d messages, %d of them unverified; want 3 and 0", added, unverified)
	}
}

func (s *site) purge() {
	s.Exec(`UPDATE semel.journal_effects SET guard_until = now()`)
	defer s.background(s.newWorker(200 * time.Millisecond).Run)()
	defer s.background(s.newRelay(200 * time.Millisecond).Run)()
	for _, table := range []string{"task_keys", "journal_effects", "journal_memos", "task_attempts", "relay_sent"} {
		s.awaitSQL(`NOT EXISTS (SELECT FROM semel.` + table + ` WHERE consumer = 'orders' AND key NOT IN (SELECT key FROM semel.task_pending))`)
	}
	s.awaitSQL(`EXISTS (SELECT FROM semel.task_consumers WHERE watermark IS NOT NULL) AND EXISTS (SELECT FROM semel.task_activity)`)
}
