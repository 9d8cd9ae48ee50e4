package consumer_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

// chains counts the round trips in which one task's commit carried the next
// task's claim, and those of them that ended in an error.
type chains struct{ sent, failed atomic.Int32 }

type chainedKey struct{}

func (c *chains) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	queries := data.Batch.QueuedQueries
	if slices.ContainsFunc(queries[:len(queries)-1], func(q *pgx.QueuedQuery) bool { return q.SQL == "COMMIT" }) {
		c.sent.Add(1)
		return context.WithValue(ctx, chainedKey{}, true)
	}
	return ctx
}

func (c *chains) TraceBatchEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchEndData) {
	if data.Err != nil && ctx.Value(chainedKey{}) != nil {
		c.failed.Add(1)
	}
}

func (*chains) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*chains) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*chains) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

// queueing makes the tasks queue for one connection.
func (c *chains) queueing(t *testing.T, edits ...func(*pgxpool.Config)) func(*consumer.Config) {
	return func(cfg *consumer.Config) {
		config := cfg.Pool.Config()
		config.MaxConns, config.ConnConfig.Tracer = 2, c
		for _, edit := range edits {
			edit(config)
		}
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		must(t, err)
		t.Cleanup(pool.Close)
		cfg.Pool, cfg.Concurrency = pool, 8
	}
}

// orderUntil sends rounds of ten orders until seen is above zero, since a slow
// machine chains only now and then. It returns how many it sent.
func (r *rig) orderUntil(what string, seen func() int32, before func(round []string)) (sent int) {
	r.t.Helper()
	testenv.Eventually(r.t, what, func() bool {
		round := orderIDs(sent + 10)[sent:]
		if sent += 10; before != nil {
			before(round)
		}
		r.order(round...)
		return seen() > 0
	})
	return sent
}

func TestChainedTasksShareNoTransaction(t *testing.T) {
	t.Parallel()
	for _, queryMode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(queryMode.String(), func(t *testing.T) {
			r, c := newRig(t), new(chains)
			pool := c.queueing(t, func(config *pgxpool.Config) {
				config.ConnConfig.DefaultQueryExecMode, config.ConnConfig.RuntimeParams["lock_timeout"] = queryMode, "17s"
			})
			w := r.worker(pool, func(cfg *consumer.Config) { cfg.Isolation = pgx.RepeatableRead })
			r.run(each.handle(w, placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
				var got string
				err := tx.QueryRow(ctx, `SELECT concat_ws('/', current_setting('transaction_isolation'), current_setting('lock_timeout'),
					current_setting('enable_seqscan'), coalesce(current_setting('app.tenant', true), ''))`).Scan(&got)
				if want := "repeatable read/17s/on/"; err == nil && got != want {
					t.Errorf("%s began with the settings %s, want %s", task.Key, got, want)
				}
				if err == nil {
					_, err = tx.Exec(ctx, `SET LOCAL app.tenant = 'acme'`)
				}
				return err
			})))
			n := r.orderUntil("a commit carries a claim", c.sent.Load, nil)
			r.wantOnce(n)
			r.wantCount(n, `SELECT count(DISTINCT tx::text) FROM orders`)
			r.wantNoAttemptSpent()
		})
	}
}

func TestChainedCommitThatFailsIsNotAckedAndCostsTheNextTaskNothing(t *testing.T) {
	r, c := newRig(t), new(chains)
	r.Exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''refused at commit''; END';
		CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON orders INITIALLY DEFERRED
		FOR EACH ROW WHEN (NEW.id LIKE '%5' AND NEW.attempt = 1) EXECUTE FUNCTION refuse()`)
	r.run(each.handle(r.worker(c.queueing(t)), place))
	n := r.orderUntil("a commit fails that carries a claim", c.failed.Load, nil)
	r.wantOnce(n)
	r.wantCount(n, `SELECT count(*) FROM orders WHERE attempt = CASE WHEN id LIKE '%5' THEN 2 ELSE 1 END`)
}

func TestChainedClaimThatFailsCostsTheLastTaskNothing(t *testing.T) {
	r, c := newRig(t), new(chains)
	inbox, err := dedupe.New(dedupe.Config{Pool: r.Pool, Name: "orders", Logger: testenv.Logger(t)})
	must(t, err)
	twin, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer func() { _ = twin.Rollback(t.Context()) }()
	var calls atomic.Int32
	r.run(each.handle(r.worker(c.queueing(t)), placeCounting(&calls)))
	n := r.orderUntil("a carried claim meets a locked key", c.failed.Load, func(round []string) {
		_, err := inbox.Claim(semel.WithKey(t.Context(), round[5]), twin, dedupe.Fingerprint{})
		must(t, err)
	})
	must(t, twin.Rollback(t.Context()))
	r.wantOnce(n)
	wantEqual(t, "handler calls", int(calls.Load()), n)
	r.wantCount(0, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0`) // No commit was taken for failed.
	r.wantNoAttemptSpent()
}

func TestChainedCommitWhoseReplyIsLostIsNotRepeated(t *testing.T) {
	r, c := newRig(t), new(chains)
	proxy, proxied := r.postgresProxy()
	fault := proxy.DropCommitReply(wirefault.Match{Marker: "INSERT INTO orders"})
	var calls atomic.Int32
	r.run(each.handle(r.worker(proxied, c.queueing(t)), placeCounting(&calls)))
	n := r.orderUntil("a chained commit goes unanswered", c.failed.Load, nil)
	fault.Stop()
	r.wantOnce(n)
	if fault.Committed() == 0 {
		t.Error("no commit lost its reply")
	}
	wantEqual(t, "handler calls", int(calls.Load()), n)
	r.wantNoAttemptSpent()
}

func TestPoolHooksRunBetweenAnyTwoTasks(t *testing.T) {
	r, c := newRig(t), new(chains)
	r.order(orderIDs(50)...)
	pool := c.queueing(t, func(config *pgxpool.Config) {
		config.AfterRelease = func(conn *pgx.Conn) bool {
			_, err := conn.Exec(context.Background(), `RESET application_name`)
			return err == nil
		}
	})
	r.run(each.handle(r.worker(pool), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		var last string
		err := tx.QueryRow(ctx, `SELECT current_setting('application_name'), set_config('application_name', $1, false)`,
			"task "+task.Key).Scan(&last, nil)
		if strings.HasPrefix(last, "task ") {
			t.Errorf("%s got the session of %s", task.Key, last)
		}
		return err
	})))
	r.wantOnce(50)
}

func TestChainingLeavesThePoolsOtherUsersATurn(t *testing.T) {
	const orders = 100
	r, c := newRig(t), new(chains)
	r.order(orderIDs(orders)...)
	var pool *pgxpool.Pool
	var calls atomic.Int32
	w := r.worker(c.queueing(t, func(config *pgxpool.Config) { config.MaxConns = 1 }), func(cfg *consumer.Config) { pool = cfg.Pool })
	started := make(chan struct{})
	r.run(each.handle(w, placeThen(func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
		if calls.Add(1) == 10 {
			close(started)
		}
		_, err := tx.Exec(ctx, `SELECT pg_sleep(0.02)`)
		return err
	})))
	testenv.Receive(t, "the backlog is under way", started)
	var placed int
	must(t, pool.QueryRow(r.ctx(), `SELECT count(*) FROM orders`).Scan(&placed))
	if placed == orders {
		t.Error("the pool's only connection was kept until the backlog ended")
	}
	r.wantOnce(orders)
}
