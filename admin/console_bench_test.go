package admin_test

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

// A million finished keys, each with a sent message, and half of them children.
// Ids start with the key's hash, as the store's do.
const millionKeys = `
	INSERT INTO semel.task_keys
	SELECT id, at, at, 0, 1, 'c' || i % 4, '', key, '', parent, parent, 'done', '\x01'::bytea || sha256(key::bytea), '{"id":1}'
	FROM generate_series(1, 1000000) i,
		LATERAL (SELECT 'key-' || i AS key, now() - i * interval '50 ms' AS at, CASE i % 2 WHEN 0 THEN 'key-' || i - 1 ELSE '' END AS parent) k,
		LATERAL (SELECT (encode(substr(sha256('\x0000000f'::bytea || 'semel/prefix/v1'::bytea || int4send(length(key)) || key::bytea), 1, 5), 'hex')
			|| left(md5(key), 22))::uuid AS id) h;
	INSERT INTO semel.relay_outbox_sent
	SELECT id, 0, finished_at, finished_at, 1, false, 'EVENTS', consumer, '', 'event-' || key, '', key, 'e', NULL, '\x010165', '{}' FROM semel.task_keys;
	INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, subject, envelope, payload, stream, stream_seq)
	SELECT md5(i::text)::uuid, false, 'c' || i % 4, '', 'dead-' || i, '', 'dead', 'failed', 'the warehouse has no such item', 3, 0, 0, false, 't', '\x010174', '{}', 'TASKS', i
	FROM generate_series(1, 4000) i;
	INSERT INTO semel.task_activity SELECT 'c' || c, date_trunc('minute', now()) - m * interval '1 min', 25, 1, 0 FROM generate_series(0, 3) c, generate_series(0, 10079) m;
	ANALYZE`

func BenchmarkConsole(b *testing.B) {
	env := testenv.New(b)
	if err := migrations.Up(b.Context(), env.Pool, ""); err != nil {
		b.Fatal(err)
	}
	if _, err := env.Pool.Exec(b.Context(), millionKeys); err != nil {
		b.Fatal(err)
	}
	handler := consoleOf(b, env, admin.ConsoleConfig{Authorize: asAda})
	for _, page := range []struct {
		name, path string
		status     int
	}{
		{"overview", "", http.StatusOK},
		{"week", "?span=7d", http.StatusOK},
		{"key", "key?key=key-500001", http.StatusOK},
		{"unknown-key", "key?key=nothing", http.StatusNotFound},
		{"tasks", "tasks?reason=failed", http.StatusOK},
		{"sent", "messages?state=sent", http.StatusOK},
		{"dry-run", "confirm?action=redrive&reason=failed", http.StatusOK},
	} {
		b.Run(page.name, func(b *testing.B) {
			var times []time.Duration
			for b.Loop() {
				start, got := time.Now(), httptest.NewRecorder()
				if handler.ServeHTTP(got, httptest.NewRequestWithContext(b.Context(), http.MethodGet, "http://localhost/"+page.path, nil)); got.Code != page.status {
					b.Fatalf("status %d: %s", got.Code, got.Body)
				}
				times = append(times, time.Since(start))
			}
			slices.Sort(times)
			b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
			b.ReportMetric(times[len(times)-1].Seconds()*1000, "max-ms")
		})
	}
}

func BenchmarkStatusOfManyParkedTasks(b *testing.B) {
	env := testenv.NewMigrated(b)
	env.Exec(`INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, subject, envelope, payload, stream, stream_seq)
		SELECT md5(i::text)::uuid, false, 'c' || i % 4, '', 'k' || i, '', (ARRAY['dead', 'retrying', 'waiting'])[1 + i % 3], 'failed', 'no such item', 3, 0, 0, false, 't', '\x010174', '{}', 'TASKS', i
		FROM generate_series(1, 30000) i; ANALYZE`)
	a, err := admin.New(admin.Config{Pool: env.Pool, JetStream: env.JS})
	testenv.Must(b, err)
	b.Run("status", func(b *testing.B) {
		for b.Loop() {
			_, err := a.Status(b.Context())
			testenv.Must(b, err)
		}
	})
	b.Run("doctor", func(b *testing.B) {
		for b.Loop() {
			_, err := a.Doctor(b.Context())
			testenv.Must(b, err)
		}
	})
}
