package consumer_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/tasks"
)

// listingTx lets the handlers of the other modes run as pipelined ones.
type listingTx struct {
	pgx.Tx
	writes *consumer.Writes
}

func (tx listingTx) Exec(_ context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	tx.writes.Exec(sql, args...)
	return pgconn.CommandTag{}, nil
}

func writing(sql string, args ...any) orderHandler {
	return func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
		_, err := tx.Exec(ctx, sql, args...)
		return err
	}
}

// roundTrips notes the most orders that one round trip has had, and counts those that pgx gave up half-written.
type roundTrips struct {
	mu      sync.Mutex
	most    int
	givenUp atomic.Int32
}

func (r *roundTrips) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	orders := slices.DeleteFunc(slices.Clone(data.Batch.QueuedQueries), func(q *pgx.QueuedQuery) bool { return !strings.HasPrefix(q.SQL, "INSERT INTO orders") })
	r.mu.Lock()
	defer r.mu.Unlock()
	r.most = max(r.most, len(orders))
	return ctx
}

func (r *roundTrips) TraceBatchEnd(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchEndData) {
	if unfit, ok := errors.AsType[pgx.ErrPreprocessingBatch](data.Err); ok && !strings.Contains(unfit.SQL(), "semel") && !pgconn.Timeout(data.Err) {
		r.givenUp.Add(1)
	}
}

func (*roundTrips) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*roundTrips) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*roundTrips) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (r *roundTrips) mostOrders() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.most
}

func (r *rig) tracedPool(execMode pgx.QueryExecMode) (*roundTrips, func(*consumer.Config)) {
	config, err := pgxpool.ParseConfig(r.DatabaseURL)
	must(r.t, err)
	trips := new(roundTrips)
	config.ConnConfig.Tracer, config.ConnConfig.DefaultQueryExecMode, config.MaxConns = trips, execMode, 3
	config.ConnConfig.RuntimeParams["DateStyle"] = "German"
	pool, err := pgxpool.NewWithConfig(r.t.Context(), config)
	must(r.t, err)
	r.t.Cleanup(pool.Close)
	return trips, func(cfg *consumer.Config) { cfg.Pool = pool }
}

func TestPipelinedTasksShareARoundTripAndNoTransaction(t *testing.T) {
	t.Parallel()
	for _, execMode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		t.Run(execMode.String(), func(t *testing.T) {
			r := newRig(t)
			r.Exec(`CREATE TABLE settings (line text)`)
			wantDurable := r.WatchCommits()
			trips, traced := r.tracedPool(execMode)
			w := r.worker(traced, concurrencyOf(1), func(cfg *consumer.Config) { cfg.Isolation = pgx.RepeatableRead })
			r.run(pipelined.handle(w, placeThen(writing(`-- As a generator of queries writes it.
				INSERT INTO settings VALUES (concat_ws(' ', @first::text, current_setting('transaction_isolation'), current_setting('DateStyle'),
					set_config('synchronous_commit', 'off', true)))`, pgx.NamedArgs{"first": "it's"}))))
			r.waitHealthy(w)
			sent := 0
			testenv.Eventually(t, "tasks of several scopes share a round trip", func() bool {
				for range 20 {
					sent++
					must(t, consumer.Submit(semel.WithScope(r.ctx(), fmt.Sprint(sent)), r.JS, placeOrder, fmt.Sprint(sent), order{ID: "o"}))
				}
				return trips.mostOrders() > 1
			})
			r.wantOnce(sent)
			r.wantCount(sent, `SELECT count(DISTINCT tx) FROM orders`)
			r.WantRows(`SELECT DISTINCT line FROM settings`, "it's repeatable read German, DMY off")
			wantDurable("task_keys")
			r.wantNoAttemptSpent()
		})
	}
}

type valuer func() (driver.Value, error)

func (v valuer) Value() (driver.Value, error) { return v() }

func TestEachPipelinedFailureEndsAsInAnyHandlerAndCostsNoNeighbour(t *testing.T) {
	cases := map[string]struct {
		handler              orderHandler
		state, reason, cause string
	}{
		"error":            {returning(errBroken), "dead", "failed", "out of stock"},
		"unknown":          {returning(semel.Unknown(errBroken)), "held", "unclassified", "out of stock"},
		"panic":            {func(context.Context, pgx.Tx, *orderTask) error { panic("boom") }, "dead", "panic", "boom"},
		"bad message":      {emitting("placed", "events.placed", nil), "dead", "bad_message", "used twice"},
		"unique":           {writing(`INSERT INTO skus VALUES (1)`), "dead", "failed", "statement 2 of the handler: ERROR: duplicate key"},
		"at commit":        {writing(`INSERT INTO lines VALUES (2)`), "dead", "failed", "23503"},
		"NUL":              {writing(`SELECT $1::text`, "\x00"), "dead", "permanent", "22021"},
		"syntax":           {writing(`SELECT 'open`), "dead", "failed", "42601"},
		"no table":         {writing(`DELETE FROM nowhere`), "dead", "failed", "42P01"},
		"too few":          {writing(`INSERT INTO skus VALUES ($1 + $2::int)`, 1), "dead", "failed", "argument"},
		"no encoding":      {writing(`INSERT INTO skus VALUES ($1)`, struct{}{}), "dead", "failed", "encode"},
		"encoder panics":   {writing(`INSERT INTO skus VALUES ($1)`, valuer(func() (driver.Value, error) { panic("bang") })), "dead", "panic", "bang"},
		"commit":           {writing(`COMMIT`), "dead", "permanent", "cannot be ended by hand"},
		"hidden rollback":  {writing(`/* /* */ select */ ROLLBACK`), "held", "tx_ended", "ended its own transaction"},
		"second statement": {writing(`SELECT 1; ROLLBACK`), "held", "tx_ended", "ended its own transaction"},
		"procedure":        {writing(`CALL commits()`), "dead", "failed", "2D000"},
	}
	r := newRig(t)
	r.Exec(`CREATE TABLE skus (id int PRIMARY KEY); INSERT INTO skus VALUES (1);
		CREATE TABLE lines (sku int REFERENCES skus DEFERRABLE INITIALLY DEFERRED);
		CREATE PROCEDURE commits() LANGUAGE plpgsql AS 'BEGIN COMMIT; END'`)
	var failing []string
	for key := range cases {
		r.order("beside "+key, key)
		failing = append(failing, key)
	}
	r.order("begin")
	trips, traced := r.tracedPool(pgx.QueryExecModeCacheStatement)
	r.run(pipelined.handle(r.worker(traced, attemptsOf(1), concurrencyOf(1)), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		if c, ok := cases[task.Key]; ok {
			return c.handler(ctx, tx, task)
		}
		return only("begin", writing(`BEGIN`))(ctx, tx, task)
	})))
	for key, c := range cases {
		r.wantParked(key, c.state, c.reason, c.cause)
	}
	r.wantOnce(len(cases) + 1)
	r.wantNoAttemptSpent(failing...)
	wantEqual(t, "round trips that were given up", trips.givenUp.Load(), 0)
}

// A pipelined handler is called with no claim, so all this can happen before its transaction begins.
func TestPipelinedTaskCommitsNothingIfItsKeyHasChangedSinceItWasRead(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		meanwhile func(r *rig)
		ends      string
		orders    int
	}{
		"finished elsewhere": {func(r *rig) {
			r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Durable = "second" }), place))
			r.waitCount(1, `SELECT count(*) FROM orders`)
		}, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0`, 1},
		"cancelled": {func(r *rig) {
			client, err := tasks.New(tasks.Config{Pool: r.Pool})
			must(r.t, err)
			_, err = client.Cancel(r.ctx(), nil, "o", "too late")
			must(r.t, err)
		}, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`, 0},
		"finished and purged": {func(r *rig) { r.Exec(`UPDATE semel.task_consumers SET watermark = now()`) },
			`SELECT count(*) FROM semel.task_pending WHERE reason = 'too_old'`, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r, g := newRig(t), newGate()
			r.order("o")
			r.runIn(probe.With(context.Background(), func(e probe.Event) {
				if e.Step == probe.BeforeCommit {
					_ = g.pass(t.Context(), nil, nil)
				}
			}), pipelined.handle(r.worker(leaseOf(testenv.Timeout)), place))
			g.waitEntered(t, 1)
			c.meanwhile(r)
			g.open()
			r.waitCount(1, c.ends)
			r.waitIdle()
			r.wantCount(c.orders, `SELECT count(*) FROM orders`)
		})
	}
}

// A purge could be removing the key of an old message, which only an ordinary claim is sure to notice.
func TestPipelinedTaskThatAgesWhileItsWorkerIsFrozenIsClaimedAfresh(t *testing.T) {
	const retention = time.Second
	r := newRig(t)
	var calls atomic.Int32
	w := pipelined.handle(r.worker(retentionOf(retention), leaseOf(testenv.Timeout)), placeCounting(&calls))
	r.runIn(probe.With(context.Background(), func(e probe.Event) {
		if e.Step == probe.BeforeCommit {
			time.Sleep(retention / 2) // The freeze.
		}
	}), w)
	r.waitHealthy(w)
	sent := 0
	testenv.Eventually(t, "a task that was young when it was read runs again", func() bool {
		sent++
		r.order(fmt.Sprint("o", sent))
		r.waitIdle()
		return int(calls.Load()) > sent
	})
	r.wantCount(sent, `SELECT count(*) FROM orders`)
	r.wantNoAttemptSpent()
}

func TestPipelinedTasksWhoseKnownKeysAreGoneShareNoTransaction(t *testing.T) {
	r := newRig(t)
	r.order(orderIDs(6)...)
	stop := r.run(pipelined.handle(r.worker(), place))
	r.wantOnce(6)
	stop()
	r.Exec(`TRUNCATE orders`)
	// The keys go between the read that finds them and the claim.
	config, err := pgxpool.ParseConfig(r.DatabaseURL)
	must(t, err)
	config.ConnConfig.Tracer = &afterRead{forget: func(ids any) { _, _ = r.Pool.Exec(t.Context(), `DELETE FROM semel.task_keys WHERE id = ANY ($1)`, ids) }}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	r.order(orderIDs(6)...)
	r.run(pipelined.handle(r.worker(concurrencyOf(1), func(cfg *consumer.Config) { cfg.Pool = pool }), place))
	r.waitCount(6, `SELECT count(*) FROM orders`)
	r.wantCount(6, `SELECT count(DISTINCT tx) FROM orders`)
}

type afterRead struct {
	roundTrips
	forget func(ids any)
}

func (a *afterRead) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	if strings.HasPrefix(data.SQL, `SELECT id FROM "semel".task_keys WHERE id = ANY`) {
		a.forget(data.Args[0])
	}
}

func TestConnectionLostInMidPipelineLosesAndDoublesNothing(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.postgresProxy()
	fault := proxy.DropCommitReply(wirefault.Match{Marker: "unanswered", Times: 1})
	r.order("o0", "o1", "unanswered", "o3", "o4", "terminated", "o6")
	var terminated atomic.Bool
	r.run(pipelined.handle(r.worker(proxied, concurrencyOf(1), attemptsOf(1), leaseOf(2*time.Second)),
		placeThen(only("terminated", func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			return writing(`SELECT pg_terminate_backend(pg_backend_pid()) WHERE $1`, !terminated.Swap(true))(ctx, tx, task)
		}))))
	r.wantOnce(7)
	wantEqual(t, "commits with no reply", fault.Fired(), 1)
	r.wantNoAttemptSpent()
}

func TestPipelinedTaskNeverOvertakesOneWhoseStatementFailed(t *testing.T) {
	r := newOrderedRig(t)
	r.order(numbered("a", 0, 12)...)
	r.order("a-2")
	r.order(numbered("b", 0, 12)...)
	r.run(pipelined.handle(r.worker(byAccount, concurrencyOf(1)), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		switch {
		case task.Attempt > 1:
		case task.Key == "a-3":
			return writing(`SELECT 1/0`)(ctx, tx, task)
		case task.Key == "a-7", task.Key == "b-4":
			return writing(`SELECT nonsense`)(ctx, tx, task)
		case task.Key == "b-9":
			return errBroken
		}
		return nil
	})))
	r.waitPlaced("a", upTo(12))
	r.waitPlaced("b", upTo(12))
}

func TestPipelinedStatementThatOutlastsItsTimeFailsAloneAndTheOthersCommit(t *testing.T) {
	r := newRig(t)
	r.order("o0", "o1", "slow", "o3")
	r.run(pipelined.handle(r.worker(concurrencyOf(1), leaseOf(2*time.Second), attemptsOf(1000)),
		placeThen(only("slow", writing(`SELECT pg_sleep(60)`))), consumer.Timeout(time.Second)))
	r.waitCount(1, `SELECT least(count(*), 1) FROM semel.task_attempts WHERE key = 'slow' AND reason = 'failed' AND error LIKE '%deadline%'`)
	r.waitCount(3, `SELECT count(*) FROM orders`)
}

func TestPipelinedHandlerOutlivesAChangedTable(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE notes (n int)`)
	r.run(pipelined.handle(r.worker(attemptsOf(1)), placeThen(writing(`INSERT INTO notes VALUES ($1) RETURNING *`, 1))))
	r.order(orderIDs(8)...)
	r.wantOnce(8)
	r.Exec(`ALTER TABLE notes ALTER n TYPE bigint, ADD more text`)
	r.order(orderIDs(16)[8:]...)
	r.wantOnce(16)
	r.wantCount(16, `SELECT count(*) FROM notes`)
}

func TestPipelinedWritesKeepTheirArgumentsAndEndWithTheHandler(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE notes (bytes bytea, n int, list text[], doc jsonb)`)
	w, late := r.worker(), make(chan *consumer.Writes, 8)
	consumer.HandlePipelined(w, placeOrder, func(_ context.Context, writes *consumer.Writes, task *orderTask) (int, error) {
		buffer, n, list, inner := []byte("a"), 1, []string{"a"}, []int{1}
		writes.Exec(`INSERT INTO notes VALUES ($1, $2, $3, $4)`, buffer, &n, list, map[string]any{"in": inner, "none": nil})
		buffer[0], n, list[0], inner[0] = 'b', 2, "b", 2
		writes.Exec(`INSERT INTO notes VALUES ($1, $2, $3, $4)`, []byte{}, (*int)(nil), []string(nil), nil)
		task.Handoff("on", "events.on", 1)
		late <- writes
		return 7, nil
	})
	r.runIn(probe.With(context.Background(), func(e probe.Event) {
		if e.Step == probe.BeforeCommit {
			(<-late).Exec(`INSERT INTO notes DEFAULT VALUES`)
		}
	}), w)
	got, err := consumer.SubmitAndWait[int](r.ctx(), r.JS, placeOrder, "o", order{ID: "o"})
	must(t, err)
	wantEqual(t, "the result", got, 7)
	r.WantRows(`SELECT concat_ws(' ', bytes, n, list, doc) FROM notes ORDER BY n`, `\x61 1 {a} {"in": [1], "none": null}`, `\x`)
	r.wantCount(1, `SELECT cardinality(handed_to) FROM semel.task_keys`)
}

func TestPipelinedHandlerHasItsHooksInItsTransaction(t *testing.T) {
	t.Parallel()
	note := func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `INSERT INTO orders (id) VALUES ('hook')`)
		return err
	}
	for name, hooked := range map[string]func(*consumer.Config){
		"OnBegin": func(cfg *consumer.Config) { cfg.OnBegin = note },
		"OnEnd": func(cfg *consumer.Config) {
			cfg.OnEnd = func(ctx context.Context, tx pgx.Tx, _ consumer.EndedTask) error { return note(ctx, tx) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.order(orderIDs(4)...)
			r.run(pipelined.handle(r.worker(hooked), place))
			r.waitIdle()
			r.wantCount(4, `SELECT count(*) FROM orders o JOIN orders hook USING (tx) WHERE o.id <> 'hook' AND hook.id = 'hook'`)
		})
	}
}

func TestPipelinedTaskPastItsExpiryNeverRuns(t *testing.T) {
	r := newRig(t)
	r.order("a")
	r.orderBy(time.Unix(1, 0), "b")
	r.orderBy(tomorrow(), "c")
	r.run(pipelined.handle(r.worker(concurrencyOf(1)), place))
	r.waitOutcomes("a done, b expired, c done")
	r.WantRows(`SELECT id FROM orders ORDER BY id`, "a", "c")
	if _, err := r.ask("b", order{ID: "b"}); !errors.Is(err, semel.ErrExpired) {
		t.Errorf("a duplicate got %v, want that it has expired", err)
	}
}
