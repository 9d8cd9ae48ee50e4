package consumer_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestRetryThatOutlastsItsLeaseCommitsAtRepeatableRead(t *testing.T) {
	r := newRig(t)
	r.order("o")
	r.run(each.handle(r.worker(leaseOf(time.Second), func(cfg *consumer.Config) { cfg.Isolation = pgx.RepeatableRead }),
		placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			if task.Attempt == 1 {
				return errBroken
			}
			return executing(`SELECT pg_sleep(1.2)`)(ctx, tx, task)
		})))
	r.wantOnce(1)
}

func TestSavepointsWork(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.order(orderIDs(4)...)
		r.run(m.handle(r.worker(m.together(4)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			if pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
				return executing(`INSERT INTO orders VALUES ('undone')`, `SELECT 1/0`)(ctx, tx, task)
			}) == nil {
				t.Error("the savepoint did not fail")
			}
			return errors.Join(
				executing(`SAVEPOINT mine`, `INSERT INTO orders VALUES ('undone')`, `ROLLBACK TO mine`)(ctx, tx, task),
				pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return place(ctx, tx, task) }))
		}))
		r.wantOnce(4)
		r.wantNoAttemptSpent()
	})
}

func TestHandlerThatEndsItsTransactionIsHeldAndNeverWritesTwice(t *testing.T) {
	t.Parallel()
	for _, sql := range []string{`SELECT 1; COMMIT`, `SELECT 1; COMMIT AND CHAIN`, `SELECT 1; ROLLBACK`, `SELECT 1; ROLLBACK AND CHAIN`} {
		t.Run(sql, func(t *testing.T) {
			inModes(t, func(t *testing.T, r *rig, m mode) {
				r.order(orderIDs(4)...)
				r.run(m.handle(r.worker(m.together(4)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
					return errors.Join(only("o2", executing(sql))(ctx, tx, task), place(ctx, tx, task))
				}))
				r.wantParked("o2", "held", "tx_ended", "ended its own transaction")
				r.waitIdle()
				r.wantCount(0, `SELECT count(*) - count(DISTINCT id) FROM orders`)
				r.wantCount(4, `SELECT count(*) FROM semel.task_keys k WHERE outcome = 'done' AND key IN (SELECT id FROM orders)
					OR id IN (SELECT id FROM semel.task_pending WHERE state = 'held')`)
			})
		})
	}
}

func TestRetryThatEndsItsTransactionIsHeldWhateverItsError(t *testing.T) {
	r := newRig(t)
	r.order("o")
	w := r.worker()
	consumer.Handle(w, placeOrder, func(ctx context.Context, tx pgx.Tx, task *orderTask) (string, error) {
		if task.Attempt == 1 {
			return "", errBroken
		}
		err := place(ctx, tx, task)
		_, committed := tx.Conn().Exec(ctx, `COMMIT`)
		return "", errors.Join(err, committed, &pgconn.PgError{Code: "40P01"})
	})
	r.run(w)
	r.wantParked("o", "held", "tx_ended", "ended its own transaction")
	r.wantCount(1, `SELECT count(*) FROM orders`)
}

func TestTaskAndTransactionStopWorkingWhenTheHandlerReturns(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		late := make(chan func(), 1)
		r.order("o")
		r.run(m.handle(r.worker(), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			savepoint, err := tx.Begin(ctx)
			late <- func() {
				wantEqual(t, "the key from a late Emit", task.Emit("late", "events.late", 1), "")
				task.Handoff("later", "events.late", 1)
				const insert = `INSERT INTO orders VALUES ('late')`
				ctx, b := t.Context(), new(pgx.Batch)
				b.Queue(insert)
				for _, tx := range []pgx.Tx{tx, savepoint} {
					_, exec := tx.Exec(ctx, insert)
					_, query := tx.Query(ctx, insert)
					_, begin := tx.Begin(ctx)
					_, copied := tx.CopyFrom(ctx, pgx.Identifier{"orders"}, []string{"id"}, pgx.CopyFromRows([][]any{{"late"}}))
					for i, err := range []error{exec, query, begin, copied, tx.QueryRow(ctx, insert).Scan(), tx.SendBatch(ctx, b).Close(), tx.Rollback(ctx)} {
						if !errors.Is(err, pgx.ErrTxClosed) {
							t.Errorf("late call %d: got %v, want %v", i, err, pgx.ErrTxClosed)
						}
					}
				}
			}
			return err
		})))
		r.waitIdle()
		testenv.Receive(t, "the handler", late)()
		r.wantOnce(1)
	})
}

func TestOnBeginSetsTheTenantForRowLevelSecurity(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		// The role has no rights to Semel's tables.
		role := pgx.Identifier{"tenant " + semel.NewKey()}.Sanitize()
		r.Exec(`CREATE ROLE ` + role + `; GRANT ALL ON orders TO ` + role + `; ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
			CREATE POLICY own ON orders USING (scope = current_setting('app.tenant'))`)
		t.Cleanup(func() { r.Exec(`DROP OWNED BY ` + role + `; DROP ROLE ` + role) })
		for _, id := range orderIDs(4) {
			for _, scope := range []string{"acme", "o'hara"} {
				must(t, consumer.Submit(semel.WithScope(r.ctx(), scope), r.JS, placeOrder, id, order{ID: id}))
			}
		}
		r.run(m.handle(r.worker(attemptsOf(1), func(cfg *consumer.Config) {
			cfg.OnBegin = func(ctx context.Context, tx pgx.Tx) error {
				_, err := tx.Exec(ctx, `SET LOCAL ROLE `+role)
				if err == nil {
					_, err = tx.Exec(ctx, `SELECT set_config('app.tenant', $1, true)`, semel.FromContext(ctx).Scope)
				}
				return err
			}
		}, m.together(8)), placeThen(func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
			var scopes int
			err := tx.QueryRow(ctx, `SELECT count(DISTINCT scope) FROM orders`).Scan(&scopes)
			wantEqual(t, "scopes that a handler sees", scopes, 1)
			return err
		})))
		r.wantOnce(8)
	})
}

func TestOnBeginsErrorCountsAsTheHandlers(t *testing.T) {
	r := newRig(t)
	r.order("o")
	r.run(each.handle(r.worker(attemptsOf(2), func(cfg *consumer.Config) {
		cfg.OnBegin = func(context.Context, pgx.Tx) error { return errBroken }
	}), place))
	wantEqual(t, "attempts", r.wantParked("o", "dead", "failed", "OnBegin: out of stock").Attempts, 2)
	r.wantOnce(0)
}

func TestOnDeadCommitsWithTheVerdictOrHoldsTheTask(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.Exec(`CREATE TABLE graves (key text, reason text, error text)`)
		var exited atomic.Bool
		r.order("fine", "fails", "panics", "exits", "fine")
		r.publish(placeOrder, nil, `{}`)
		r.run(m.handle(r.worker(func(cfg *consumer.Config) {
			cfg.OnDead = func(ctx context.Context, tx pgx.Tx, task consumer.DeadTask) error {
				_, err := tx.Exec(ctx, `INSERT INTO graves VALUES ($1, $2, $3)`, task.Identity.Key, task.Reason, task.Err.Error())
				switch key := task.Identity.Key; {
				case key == "fails":
					return errors.New("no room")
				case key == "panics":
					panic("boom")
				case key == "exits" && !exited.Swap(true):
					runtime.Goexit()
				}
				return err
			}
		}), placeThen(returning(semel.Permanent(errBroken)))))
		r.wantOnce(0)
		r.wantCount(5, `SELECT count(*) FROM semel.task_pending`)
		r.wantParked("fails", "held", "dead_hook", "no room; it was called for: out of stock")
		r.wantParked("panics", "held", "dead_hook", "boom")
		wantEqual(t, "graves", testenv.Value[string](r.Env, `SELECT string_agg(key || ':' || reason, ' ' ORDER BY key) FROM graves`),
			":no_key exits:permanent fine:permanent")
	})
}
