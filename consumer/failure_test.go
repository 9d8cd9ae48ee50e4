package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

var errBroken = errors.New("out of stock")

func returning(err error) orderHandler {
	return func(context.Context, pgx.Tx, *orderTask) error { return err }
}

func executing(statements ...string) orderHandler {
	return func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
		for _, sql := range statements {
			if _, err := tx.Exec(ctx, sql); err != nil {
				return err
			}
		}
		return nil
	}
}

func emitting(name, subject string, payload []byte) orderHandler {
	return func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		task.Emit(name, subject, payload)
		return nil
	}
}

// only applies handler to the task with this key.
func only(key string, handler orderHandler) orderHandler {
	return func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		if task.Key != key {
			return nil
		}
		return handler(ctx, tx, task)
	}
}

func TestEachFailureEndsAsItsClassSaysAndCostsNoNeighbour(t *testing.T) {
	cases := map[string]struct {
		handler              orderHandler
		state, reason, cause string
		attempts             int
	}{
		"error":         {returning(errBroken), "dead", "failed", "out of stock", 2},
		"definite":      {returning(semel.Definite(errBroken)), "dead", "failed", "out of stock", 2},
		"retry after":   {returning(semel.RetryAfter(time.Millisecond, errBroken)), "dead", "failed", "out of stock", 2},
		"timeout":       {returning(context.DeadlineExceeded), "dead", "failed", "deadline", 2},
		"permanent":     {returning(fmt.Errorf("wrapped: %w", semel.Permanent(errBroken))), "dead", "permanent", "out of stock", 1},
		"unknown":       {returning(semel.Unknown(errBroken)), "held", "unclassified", "out of stock", 1},
		"unfit text":    {returning(semel.Permanent(errors.New("bad\x00\xff" + strings.Repeat("é", 1<<16)))), "dead", "permanent", "bad", 1},
		"nil pointer":   {returning((*fs.PathError)(nil)), "dead", "panic", "nil pointer", 2},
		"panic":         {func(context.Context, pgx.Tx, *orderTask) error { panic("boom") }, "dead", "panic", "boom", 2},
		"unique":        {executing(`INSERT INTO skus VALUES (1)`), "dead", "failed", "23505", 2},
		"at commit":     {executing(`INSERT INTO lines VALUES (2)`), "dead", "failed", "23503", 2},
		"NUL":           {executing(`SELECT '"\u0000"'::jsonb`), "dead", "permanent", "22P05", 1},
		"raw commit":    {executing(` commit;`), "dead", "permanent", "cannot be ended by hand", 1},
		"raw rollback":  {executing(`ROLLBACK`), "dead", "permanent", "cannot be ended by hand", 1},
		"Commit":        {func(ctx context.Context, tx pgx.Tx, _ *orderTask) error { return tx.Commit(ctx) }, "dead", "permanent", "by hand", 1},
		"Rollback":      {func(ctx context.Context, tx pgx.Tx, _ *orderTask) error { return tx.Rollback(ctx) }, "dead", "permanent", "by hand", 1},
		"repeated name": {emitting("placed", "events.placed", nil), "dead", "bad_message", "used twice", 1},
		"wildcard":      {emitting("more", "events.*", nil), "dead", "bad_message", "events.*", 1},
		"too large":     {emitting("more", "events.big", make([]byte, 1<<20)), "dead", "bad_message", "too large", 1},
		"swallowed": {func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
			_, _ = tx.Exec(ctx, `SELECT 1/0`)
			return nil
		}, "dead", "failed", "did not return its error", 2},
		"open rows": {func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
			_, err := tx.Query(ctx, `SELECT generate_series(1, 10)`)
			return err
		}, "dead", "failed", "rows still open", 2},
	}
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.Exec(`CREATE TABLE skus (id int PRIMARY KEY); INSERT INTO skus VALUES (1);
			CREATE TABLE lines (sku int REFERENCES skus DEFERRABLE INITIALLY DEFERRED)`)
		var failing []string
		for key := range cases {
			r.order("beside "+key, key)
			failing = append(failing, key)
		}
		r.run(m.handle(r.worker(attemptsOf(2), m.together(2*len(cases))), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			if c, ok := cases[task.Key]; ok {
				return c.handler(ctx, tx, task)
			}
			return nil
		})))
		for key, c := range cases {
			p := r.wantParked(key, c.state, c.reason, c.cause)
			wantEqual(t, key+": attempts", p.Attempts, c.attempts)
			wantEqual(t, key+": payload", string(p.Payload), `{"id":"`+key+`"}`)
		}
		r.wantOnce(len(cases))
		r.wantNoAttemptSpent(failing...)
	})
}

func TestOnlyTheLastAttemptLeavesRowsAndEvents(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.run(m.handle(r.worker(), placeThen(func(_ context.Context, _ pgx.Tx, task *orderTask) error {
			switch task.Attempt {
			case 1:
				task.Data.ID = "not for the next attempt to see"
				task.Emit("early", "events.early", 1)
				return errBroken
			case 2:
				panic("boom")
			}
			return nil
		})))
		got, err := r.ask("k", order{ID: "o"})
		must(t, err)
		wantEqual(t, "result", got, receipt{ID: "o", Attempt: 3})
		r.wantOnce(1)
		r.wantCount(3, `SELECT attempt FROM orders WHERE id = 'o'`)
		r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
	}, everyShortMode...)
}

func TestRetriesAreDueAsThePolicySays(t *testing.T) {
	r := newRig(t)
	const least, most = 40 * time.Millisecond, 400 * time.Millisecond
	r.Exec(`CREATE TABLE waits (attempt int, earliest interval, latest interval, due_at timestamptz);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
		'BEGIN INSERT INTO waits VALUES (NEW.attempts, NEW.due_at - clock_timestamp(), NEW.due_at - now(), NEW.due_at); RETURN NULL; END';
		CREATE TRIGGER note AFTER INSERT OR UPDATE ON semel.task_pending FOR EACH ROW WHEN (NEW.state = 'retrying') EXECUTE FUNCTION note()`)
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.MinBackoff, cfg.MaxBackoff = least, most }),
		placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			var early bool
			if err := tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM waits WHERE due_at > clock_timestamp())`).Scan(&early); err != nil || early {
				t.Errorf("attempt %d ran before it was due (%v)", task.Attempt, err)
			}
			if task.Attempt <= 5 {
				return errBroken
			}
			return nil
		})))
	r.order("o")
	r.wantOnce(1)
	for i := range 5 {
		wait := min(least<<i, most)
		r.wantCount(1, `SELECT count(*) FROM waits WHERE attempt = $1 AND latest >= $2 AND earliest <= $3`, i+1, wait*3/4, min(wait*5/4, most))
	}
}

func TestSnoozesDeadlocksAndLostConnectionsSpendNoAttempt(t *testing.T) {
	raise := func(code string) orderHandler { return executing(`DO 'BEGIN RAISE SQLSTATE ''` + code + `''; END'`) }
	troubles := map[string]orderHandler{
		"snooze": returning(semel.Snooze(time.Millisecond)), "deadlock": raise("40P01"), "serialisation": raise("40001"),
		"disk full": raise("53100"), "terminated": executing(`SELECT pg_terminate_backend(pg_backend_pid())`),
	}
	inModes(t, func(t *testing.T, r *rig, m mode) {
		calls := map[string]*atomic.Int32{}
		for key := range troubles {
			calls[key] = new(atomic.Int32)
			r.order(key)
		}
		r.run(m.handle(r.worker(attemptsOf(1)), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			if calls[task.Key].Add(1) > 7 { // More than are rerun at once.
				return nil
			}
			return troubles[task.Key](ctx, tx, task)
		})))
		r.wantOnce(len(troubles))
		r.wantNoAttemptSpent()
	}, everyShortMode...)
}

func TestHandlerThatOutlastsItsTimeSpendsAnAttempt(t *testing.T) {
	t.Parallel()
	sleep := executing(`SELECT pg_sleep(60)`)
	for name, handler := range map[string]orderHandler{
		"waiting":        newGate().pass,
		"in a statement": sleep,
		"with its error flattened": func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			return errors.New(fmt.Sprint(sleep(ctx, tx, task)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.order("o")
			r.run(each.handle(r.worker(attemptsOf(1)), handler, consumer.Timeout(100*time.Millisecond)))
			r.waitAcked()
			r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead' AND reason = 'failed' AND error LIKE '%deadline%'`)
		})
	}
}

func TestHandlerThatIdlesTooLongCommitsNothing(t *testing.T) {
	r := newRig(t)
	r.order("o")
	r.run(each.handle(r.worker(attemptsOf(1), func(cfg *consumer.Config) { cfg.IdleTimeout = time.Second }),
		placeThen(func(ctx context.Context, tx pgx.Tx, _ *orderTask) (err error) {
			for alive := true; alive && err == nil; time.Sleep(20 * time.Millisecond) {
				err = r.Pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1)`, tx.Conn().PgConn().PID()).Scan(&alive)
			}
			return err
		})))
	r.wantParked("o", "dead", "failed", "idle-in-transaction")
	r.wantOnce(0)
}

func TestHandlerThatEndsItsGoroutineEndsDead(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.order(orderIDs(4)...)
		r.run(m.handle(r.worker(attemptsOf(1), m.together(4), leaseOf(2*time.Second)),
			placeThen(only("o2", func(context.Context, pgx.Tx, *orderTask) error { runtime.Goexit(); return nil }))))
		r.waitParked("o2", "dead")
		r.wantOnce(3)
		r.wantNoAttemptSpent("o2")
	}, everyShortMode...)
}

func TestAbandonedTaskIsFinal(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.run(m.handle(r.worker(), placeThen(returning(semel.Abandon(errBroken)))))
		for range 2 {
			if _, err := r.ask("k", order{ID: "o"}); !errors.Is(err, semel.ErrGivenUp) {
				t.Errorf("got %v, want that it was given up", err)
			}
		}
		r.wantOnce(0)
	})
}

func TestTaskWithNoHandlerWaitsForANewerCopy(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		wide := func(cfg *consumer.Config) { cfg.Subjects = []string{"tasks.>"} }
		old := r.worker(wide)
		consumer.Handle(old, "tasks.old", doNothing[order])
		r.run(old)
		r.order("o", "o", "p")
		r.waitAcked()
		r.wantParked("p", "retrying", "no_handler", placeOrder)

		r.run(m.handle(r.worker(wide), place))
		r.wantOnce(2)
		r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
		r.wantNoAttemptSpent()
	})
}

func TestTaskWithNoHandlerIsDeadAfterTheGracePeriod(t *testing.T) {
	r := newRig(t)
	dead := make(chan consumer.DeadTask, 1)
	r.run(each.handle(r.worker(leaseOf(time.Second), func(cfg *consumer.Config) {
		cfg.Subjects, cfg.NoHandlerGrace = []string{"tasks.>"}, 100*time.Millisecond
		cfg.OnDead = func(_ context.Context, _ pgx.Tx, task consumer.DeadTask) error { dead <- task; return nil }
	}), place))
	r.submit("tasks.unheard", "k", 7)
	wantEqual(t, "payload", string(r.wantParked("k", "dead", "no_handler", "tasks.unheard").Payload), "7")
	wantEqual(t, "the reason for OnDead", testenv.Receive(t, "OnDead", dead).Reason, "no_handler")
	r.wantCount(1, `SELECT count(*) FROM semel.task_pending`)
}

func doNothing[In any](context.Context, pgx.Tx, *consumer.Task[In]) (struct{}, error) {
	return struct{}{}, nil
}
