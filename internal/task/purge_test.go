package task_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/upkeep"
	"github.com/semel/semel/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var check = relaytest.Check

type rig struct {
	*relaytest.Rig
	upkeep.Purger
	metrics *metric.ManualReader
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{Rig: relaytest.New(t), metrics: metric.NewManualReader()}
	db, err := pg.New(r.Pool, "")
	check(t, err)
	tel, err := telemetry.New("shop", nil, metric.NewMeterProvider(metric.WithReader(r.metrics)))
	check(t, err)
	r.Purger = upkeep.Purger{DB: db, Logger: testenv.Logger(t), Telemetry: tel}
	return r
}

var inbox = schema.Consumer{Name: "shop", Retention: time.Hour}

func (r *rig) addKey(key string, age time.Duration) {
	r.Exec(`INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome)
		VALUES (gen_random_uuid(), now() - $2::interval, 'shop', '', $1, '', '', '', 'done')`, key, age)
}

func (r *rig) wantKeys(t *testing.T, table, want string) {
	t.Helper()
	if got := testenv.Value[string](r.Env, `SELECT coalesce(string_agg(key, ' ' ORDER BY key), '') FROM semel.`+table); got != want {
		t.Fatalf("%s has %q, want %q", table, got, want)
	}
}

func TestInboxTakesPurgingOverFromAWorkerThatIsGone(t *testing.T) {
	r := newRig(t)
	worker := task.WorkerPurge(r.DB, schema.Consumer{Name: "shop", Stream: "TASKS", Durable: "shop", Retention: 2 * time.Hour},
		func(context.Context) (time.Time, error) { return time.Now().Add(-24 * time.Hour), nil })
	const leave = `UPDATE semel.task_consumers SET seen_at = now() - interval '121 min'`
	r.addKey("expired", 3*time.Hour)
	r.addKey("within-the-longer-retention", 90*time.Minute)
	r.Round(t.Context(), worker)
	r.Exec(leave)
	r.Round(t.Context(), worker) // It is still there, and its backlog needs both keys.
	r.Round(t.Context(), task.InboxPurge(r.DB, inbox))
	r.wantKeys(t, "task_keys", "expired within-the-longer-retention")

	r.Exec(leave)
	r.Round(t.Context(), task.InboxPurge(r.DB, inbox))
	r.wantKeys(t, "task_keys", "within-the-longer-retention")
	// A duplicate of the purged key was in time until an hour ago.
	const passesDuplicates = `SELECT watermark > now() - interval '90 min' FROM semel.task_consumers WHERE stream = 'TASKS'`
	if !testenv.Value[bool](r.Env, passesDuplicates) {
		t.Error("a worker that returns would run a duplicate of the purged key")
	}
}

func TestCancelsLeaveNothingForEverInARetiredConsumer(t *testing.T) {
	r := newRig(t)
	r.Exec(`INSERT INTO semel.task_consumers (name, stream, durable, retention, seen_at) VALUES
			('retired', 'TASKS', 'retired', '1 hour', now() - interval '1 day'), ('behind', 'TASKS', 'behind', '1 hour', now());
		INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome, cancelled)
		SELECT gen_random_uuid(), now() - age::interval, consumer, '', consumer || '-' || key, '', '', '', 'abandoned', 'why'
		FROM (VALUES ('retired', 'old', '3 hours'), ('retired', 'new', '1 min'), ('behind', 'old', '3 hours')) r(consumer, key, age)`)
	r.Round(t.Context(), task.WorkerPurge(r.DB, schema.Consumer{Name: "shop", Stream: "TASKS", Durable: "shop", Retention: time.Hour},
		func(context.Context) (time.Time, error) { return time.Time{}, nil }))
	r.wantKeys(t, "task_keys", "behind-old retired-new")
	if r.Count(`SELECT count(*) FROM semel.task_consumers WHERE name = 'retired' AND watermark IS NOT NULL`) != 1 {
		t.Error("if the consumer came back, it would run the cancelled task")
	}
}

func TestRootsFromBeforeALossOutlastTheirKeys(t *testing.T) {
	r := newRig(t)
	check(t, recovery.RecordOldRoots(t.Context(), r.DB, []recovery.OldRoot{{Key: "root", StoredAt: time.Now().Add(-24 * time.Hour)}}))
	r.Round(t.Context(), task.InboxPurge(r.DB, schema.Consumer{Name: "shop", Retention: time.Microsecond}))
	r.wantKeys(t, "recovery_old_roots", "root")
}

// The cost is counted in rows read, which does not depend on the machine.
func TestPurgeReadsNoDelayedMessageOfAnotherKey(t *testing.T) {
	r := newRig(t)
	r.Exec(`INSERT INTO semel.relay_outbox (id, not_before, due_at, token, consumer, scope, key, hop, parent, subject, envelope, payload)
		SELECT gen_random_uuid(), now() + interval '1 day', now() + interval '1 day', CASE WHEN n = 3 THEN gen_random_uuid() END,
			'shop', '', 'child-' || n, '', 'parent-' || n, 's', '', '' FROM generate_series(1, 5000) n;
		INSERT INTO semel.journal_memos (id, created_at, consumer, scope, key, hop, name, value)
		SELECT gen_random_uuid(), now() - interval '1 day', 'shop', '', key, '', 'm', ''
		FROM unnest(ARRAY['parent-1', 'child-2', 'parent-3', 'child-3', 'free']) key;
		ANALYZE semel.relay_outbox`)
	purging := testenv.Pool(t, r.DatabaseURL)
	db, err := pg.New(purging, "")
	check(t, err)
	_, err = task.PurgeRound(t.Context(), db, inbox, time.Time{}, upkeep.PurgeBatch)
	check(t, err)
	r.wantKeys(t, "journal_memos", "child-2 child-3 parent-1 parent-3")

	purging.Close() // A session reports its counts when it ends.
	const counts = ` FROM pg_stat_user_tables WHERE relname = 'relay_outbox'`
	testenv.Eventually(t, "the counts", func() bool { return r.Count(`SELECT seq_tup_read + idx_tup_fetch`+counts) > 0 })
	if read := r.Count(`SELECT seq_tup_read + idx_tup_fetch` + counts); read > 100 {
		t.Errorf("the purge read %d messages", read)
	}
}

func TestEveryTableCanBeChangedUnderAPublication(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE PUBLICATION everything FOR ALL TABLES`)
	rows, err := r.Pool.Query(t.Context(), `SELECT tablename::text FROM pg_tables WHERE schemaname = 'semel'`)
	check(t, err)
	tables, err := pgx.CollectRows(rows, pgx.RowTo[string])
	check(t, err)
	for _, table := range tables {
		r.Exec(`DELETE FROM semel.` + table + ` WHERE ctid = '(9999,1)'`)
	}

	r.Enqueue(relaytest.Subject, []string{"k"})
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("k")
	check(t, r.Stream(relaytest.Stream, "events.>").Purge(t.Context()))
	a, err := admin.New(admin.Config{Pool: r.Pool, JetStream: r.JS})
	check(t, err)
	_, err = a.Do(t.Context(), admin.Request{Action: admin.Republish, Actor: "test", Filter: admin.Filter{Stream: relaytest.Stream}})
	check(t, err)
	r.WantOnce("k")
	check(t, relay.SetKeep(t.Context(), r.DB, "", time.Microsecond))
	r.Round(t.Context(), relay.SentPurge(r.DB, time.Microsecond))
	r.wantKeys(t, "relay_sent", "")
}

func TestPurgeThatKeepsFailingShowsInDoctorAndMetrics(t *testing.T) {
	r := newRig(t)
	a, err := admin.New(admin.Config{Pool: r.Pool})
	check(t, err)
	reported := func() bool {
		findings, err := a.Doctor(t.Context())
		check(t, err)
		return slices.ContainsFunc(findings, func(f admin.Finding) bool {
			return f.Check == "purge_failing" && f.Severity != admin.OK && strings.Contains(f.Message, "replica identity")
		})
	}
	r.Exec(`CREATE PUBLICATION everything FOR ALL TABLES; ALTER TABLE semel.relay_outbox_sent REPLICA IDENTITY NOTHING`)
	job := relay.SentPurge(r.DB, time.Hour)
	for round, want := range []bool{false, true} {
		r.Round(t.Context(), job)
		if reported() != want {
			t.Errorf("after %d failures, doctor reports it: %v", round+1, !want)
		}
	}
	var collected metricdata.ResourceMetrics
	check(t, r.metrics.Collect(t.Context(), &collected))
	m := collected.ScopeMetrics[0].Metrics[0]
	if m.Name != "semel.purge.failures" || m.Data.(metricdata.Sum[int64]).DataPoints[0].Value != 2 {
		t.Errorf("the metric is %+v", m)
	}

	r.Exec(`ALTER TABLE semel.relay_outbox_sent REPLICA IDENTITY FULL`)
	r.Round(t.Context(), job)
	if reported() {
		t.Error("doctor still reports a purge that works")
	}
}

func TestPurgeReadsTheRowsOfWaitingTasksOnlyWhenItSweeps(t *testing.T) {
	const waiting, rounds = 500, 10
	r := newRig(t)
	r.Exec(`WITH keys AS (INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent)
			SELECT gen_random_uuid(), now() - interval '61 min', 'shop', '', n, '', '', '' FROM generate_series(1, $1::int) n RETURNING *),
		parked AS (INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, subject, envelope, stream, stream_seq)
			SELECT id, false, consumer, scope, key, hop, 'waiting', 'waiting', '', 0, 0, 0, false, 's', '', 'S', 1 FROM keys)
		INSERT INTO semel.journal_answers (id, scope, key, kind, name, state, created_at) SELECT id, scope, key, 'signal', 'go', 'open', last_seen FROM keys`, waiting)
	purging := testenv.Pool(t, r.DatabaseURL)
	db, err := pg.New(purging, "")
	check(t, err)
	purge := task.InboxPurge(db, inbox)
	for range rounds {
		r.addKey("expired", inbox.Retention)
		deleted, err := purge.Delete(t.Context(), upkeep.PurgeBatch)
		check(t, err)
		if deleted != 1 {
			t.Fatalf("a round deleted %d rows, want 1", deleted)
		}
	}

	purging.Close() // A session reports its counts when it ends.
	const counts = `SELECT sum(seq_tup_read + idx_tup_fetch)::int FROM pg_stat_user_tables WHERE relname IN ('task_keys', 'journal_answers')`
	testenv.Eventually(t, "the counts", func() bool {
		return r.Count(`SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'task_keys'`) == rounds
	})
	// The first round reads each key and each answer, and counts the keys.
	if read := r.Count(counts); read > 4*waiting {
		t.Errorf("%d rounds read %d rows, of %d that are kept", rounds, read, 2*waiting)
	}
}

func TestATasksStepsGoWithItsKey(t *testing.T) {
	r := newRig(t)
	purge := task.InboxPurge(r.DB, inbox)
	r.Round(t.Context(), purge) // The first round is a sweep.
	for _, key := range []string{"alone", "shared"} {
		r.addKey(key, inbox.Retention)
	}
	r.Exec(`INSERT INTO semel.task_keys (id, consumer, scope, key, hop, root, parent, outcome, last_seen)
			VALUES ($1, 'audit', '', 'shared', '', '', '', 'done', now())`, schema.TaskID("audit", semel.Identity{Key: "shared"}).Arg())
	r.Exec(`WITH t AS (SELECT *, now() - interval '9 days' AS at FROM semel.task_keys),
		memos AS (INSERT INTO semel.journal_memos (id, created_at, consumer, scope, key, hop, name, value) SELECT id, at, consumer, '', key, '', 'm', '' FROM t),
		failures AS (INSERT INTO semel.journal_failures (id, created_at, consumer, scope, key, hop, name, state, followers)
			SELECT id, at, consumer, '', key, '', 'f', 'open', '{}' FROM t WHERE consumer = 'shop')
		INSERT INTO semel.task_receipts (at, scope, key, kind, name, receipt, detail) SELECT at, '', key, 'signal', 'go', 'stored', '' FROM t WHERE consumer = 'shop'`)
	r.Round(t.Context(), purge)
	r.wantKeys(t, "journal_memos WHERE consumer = 'shop'", "")
	r.wantKeys(t, "journal_memos WHERE consumer = 'audit'", "shared")
	r.wantKeys(t, "journal_failures", "")
	r.wantKeys(t, "task_receipts", "shared")
}

func TestPurgeKeepsATaskThatJoinsALogOfProgressMeanwhile(t *testing.T) {
	r := newRig(t)
	for _, key := range []string{"a", "b", "c"} {
		r.addKey(key, 3*time.Hour)
	}
	r.Exec(`INSERT INTO semel.progress_logs (id, scope, key, tasks, first_seq, last_seq) SELECT id, '', key, ARRAY[id], 1, 1 FROM semel.task_keys;
		INSERT INTO semel.progress_events (log, seq, task, index, stream) SELECT id, 1, id, 0, 'old' FROM semel.task_keys`)
	writer, err := r.Pool.Begin(t.Context())
	check(t, err)
	defer writer.Rollback(context.Background())
	_, err = writer.Exec(t.Context(), `WITH joined AS (UPDATE semel.progress_logs SET tasks = tasks || gen_random_uuid() WHERE key <> 'c' RETURNING id, tasks[2] AS task)
		INSERT INTO semel.progress_events (log, seq, task, index, stream) SELECT id, 2, task, 0, 'new' FROM joined`)
	check(t, err)

	purged := make(chan error, 1)
	go func() {
		_, err := task.PurgeRound(t.Context(), r.DB, inbox, time.Time{}, upkeep.PurgeBatch)
		purged <- err
	}()
	testenv.Eventually(t, "the purge to wait for the writer", func() bool {
		return r.Count(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > 0
	})
	check(t, writer.Commit(t.Context()))
	check(t, testenv.Receive(t, "the purge", purged))

	r.wantKeys(t, "task_keys", "")
	r.wantKeys(t, "progress_logs", "a b")
	r.wantKeys(t, "progress_logs l JOIN semel.progress_events e ON e.log = l.id AND l.tasks = ARRAY[e.task] AND e.stream = 'new'", "a b")
	if old := r.Count(`SELECT count(*) FROM semel.progress_events WHERE stream = 'old'`); old != 0 {
		t.Errorf("%d events of purged tasks are left", old)
	}
}
