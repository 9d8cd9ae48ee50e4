package testenv

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
)

// DB is Semel's default schema on the Env's pool.
func (e *Env) DB() *pg.DB {
	e.t.Helper()
	db, err := pg.New(e.Pool, "")
	Must(e.t, err)
	return db
}

// Step names the statements that a round has sent since its last step, and takes their error.
type Step func(name string, err error)

// WantBoundedReads tests the plans that a connection keeps. It calls round on empty
// tables until its statements are prepared for good, runs the SQL in fill, and calls round
// once more. No step may then read more than most rows and index entries.
func WantBoundedReads(t *testing.T, fill string, most int, round func(t *testing.T, db *pg.DB, step Step)) {
	// The planner guesses the size of a new table, and knows that a vacuumed one is empty.
	for name, prepare := range map[string]string{"new tables": "SELECT", "vacuumed tables": "VACUUM ANALYZE"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, meter := MigratedDatabase(t), new(readMeter)
			config, err := pgxpool.ParseConfig(url)
			Must(t, err)
			config.MaxConns, config.ConnConfig.Tracer = 1, meter
			pool, err := pgxpool.NewWithConfig(t.Context(), config)
			Must(t, err)
			defer pool.Close()
			env := &Env{Pool: pool, t: t}
			env.Exec(noAutovacuum)
			env.Exec(prepare)
			const customPlans = 5
			for range customPlans + 2 {
				round(t, env.DB(), func(name string, err error) { check(t, name, err) })
			}
			env.Exec(fill)
			*meter = readMeter{}
			round(t, env.DB(), func(name string, err error) {
				t.Helper()
				check(t, name, err)
				if meter.batches == 0 || meter.read > most {
					t.Errorf("%s read %d rows in %d batches, want at most %d rows", name, meter.read, meter.batches, most)
				}
				*meter = readMeter{}
			})
		})
	}
}

// noAutovacuum keeps new statistics from replacing the plans under test.
const noAutovacuum = `DO $$ DECLARE t regclass; BEGIN
	FOR t IN SELECT oid FROM pg_class WHERE relnamespace = 'semel'::regnamespace AND relkind = 'r'
	LOOP EXECUTE format('ALTER TABLE %s SET (autovacuum_enabled = false)', t); END LOOP; END $$`

// readMeter reads Postgres's counters at both ends of each batch, since they are reset between batches.
type readMeter struct{ batches, read int }

func (m *readMeter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	count := func(sign int) *pgx.QueuedQuery {
		q := &pgx.QueuedQuery{SQL: `SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int FROM pg_class WHERE relnamespace = 'semel'::regnamespace`}
		q.QueryRow(func(row pgx.Row) error {
			var n int
			err := row.Scan(&n)
			m.read += sign * n
			return err
		})
		return q
	}
	m.batches++
	queries, first := data.Batch.QueuedQueries, 0
	if strings.HasPrefix(strings.ToUpper(queries[0].SQL), "BEGIN") {
		first = 1
	}
	data.Batch.QueuedQueries = append(slices.Insert(queries, first, count(-1)), count(1))
	return ctx
}

func (*readMeter) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*readMeter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}
func (*readMeter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*readMeter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

// Backlog is SQL that gives 5,000 rows to each table on a task's path.
const Backlog = `CREATE TEMP TABLE backlog AS SELECT gen_random_uuid() AS id, 'old-' || n AS key FROM generate_series(1, 5000) n;
	INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent) SELECT id, now(), 'shop', '', key, '', '', '' FROM backlog;
	INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, due_at, subject, envelope, stream, stream_seq)
		SELECT id, false, 'shop', '', key, '', 'retrying', '', '', 0, 0, 0, false, now() + '1 day', '', '', '', 0 FROM backlog;
	INSERT INTO semel.journal_effects (id, name, scope, key, label, consumer, hop, state, attempt, token, undoable, fingerprint, input, error)
		SELECT id, 'charge', '', key, '', 'shop', '', 'unknown', 1, id, false, '', '', '' FROM backlog;
	INSERT INTO semel.journal_answers (id, scope, key, kind, name, state) SELECT id, '', key, 'child', '', 'open' FROM backlog;
	INSERT INTO semel.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers) SELECT id, id, 'shop', '', key, '', 'sleep', '', '{}' FROM backlog;
	INSERT INTO semel.relay_log SELECT 1, row_number() OVER (), now(), 0, 0, 0, id, false, '', 'shop', '', key, '', '', '', '', '' FROM backlog;
	INSERT INTO semel.relay_marks SELECT log, n, now(), 'shop', '{1}' FROM semel.relay_log WHERE log = 1;
	INSERT INTO semel.relay_outbox (id, not_before, due_at, consumer, scope, key, hop, parent, subject, envelope, payload)
		SELECT id, now(), now() + '1 day', 'shop', '', key, '', '', '', '', '' FROM backlog`

// WantRows fails the test unless a query of one column gives these values, in this order.
func (e *Env) WantRows(query string, want ...string) {
	e.t.Helper()
	if got := Value[[]string](e, `SELECT ARRAY(SELECT coalesce(v::text, 'NULL') FROM (`+query+`) q(v))`); !slices.Equal(got, want) {
		e.t.Errorf("%s\ngives %q, want %q", query, got, want)
	}
}
