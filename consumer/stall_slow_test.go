//go:build slow || deployment

package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

// transcript is a log that a test can read.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *transcript) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *transcript) keep(cfg *consumer.Config) { cfg.Logger = slog.New(slog.NewTextHandler(l, nil)) }

func (l *transcript) has(part string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), part)
}

func (r *rig) poolOfSize(n int32) func(*consumer.Config) {
	return r.ownPool(func(config *pgxpool.Config) { config.MaxConns = n })
}

func TestHandlersThatIgnoreTheirTimeoutAreLeftBehind(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		released, log := make(chan struct{}), new(transcript)
		var late atomic.Int32
		r.order("blocks", "sleeps in SQL", "wakes late")
		r.order(orderIDs(10)...)
		r.run(m.handle(r.worker(attemptsOf(1), r.poolOfSize(4), log.keep), placeThen(func(_ context.Context, tx pgx.Tx, task *orderTask) (err error) {
			switch task.Key {
			case "blocks":
				<-released
			case "sleeps in SQL":
				_, err = tx.Exec(context.Background(), `SELECT pg_sleep(600)`)
			case "wakes late":
				late.Add(1)
				defer late.Add(-1)
				<-released
				_, err = tx.Exec(context.Background(), `INSERT INTO orders (id) VALUES ('late')`)
			}
			return err
		}), consumer.Timeout(time.Second)))
		release := sync.OnceFunc(func() { close(released) })
		defer release()
		for _, key := range []string{"blocks", "sleeps in SQL", "wakes late"} {
			wantEqual(t, key+": attempts", r.wantParked(key, "dead", "failed", "did not return").Attempts, 1)
		}
		r.wantOnce(10)
		release()
		testenv.Eventually(t, "the late handler has returned", func() bool { return late.Load() == 0 })
		r.wantOnce(10)
		wantEqual(t, "logged", log.has("left behind"), true)
	}, each, group)
}

func TestLongHandlerThatIgnoresItsTimeoutIsLeftBehind(t *testing.T) {
	r, released := newRig(t), make(chan struct{})
	defer close(released)
	w := r.worker(concurrencyOf(1))
	consumer.HandleLong(w, placeOrder, func(_ context.Context, task *longTask) (struct{}, error) {
		if task.Key == "hangs" {
			<-released
		}
		return struct{}{}, nil
	}, consumer.Timeout(100*time.Millisecond))
	r.run(w)
	r.order("hangs", "next")
	r.wantParked("hangs", "held", "unclassified", "did not return") // It may be in the middle of a call.
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
}

func TestMemoThatIgnoresItsContextIsLeftBehindAndLosesItsPermit(t *testing.T) {
	r, released := newRig(t), make(chan struct{})
	defer close(released)
	w := r.worker(concurrencyOf(1), leaseOf(2*time.Second))
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *longTask) (int, error) {
		return effect.LimitedMemo(ctx, effect.Limit{Name: "model", AtOnce: 1}, "plan", func(context.Context) (int, error) {
			if task.Key == "hangs" {
				<-released
			}
			return 1, nil
		})
	}, consumer.Timeout(2*time.Second))
	r.run(w)
	r.order("hangs", "next")
	r.wantParked("hangs", "held", "unclassified", "did not return")
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
}

func TestHealthFailsWhileNoConnectionComesBack(t *testing.T) {
	r, g := newRig(t), newGate()
	w := each.handle(r.worker(r.poolOfSize(2), leaseOf(time.Second)), placeThen(g.pass), consumer.Timeout(0))
	r.run(w)
	r.order("first")
	g.waitEntered(t, 1)
	r.order("second")
	r.waitUnhealthy(w, "has come back")
	g.open()
	r.wantOnce(2)
	r.waitHealthy(w)
}

func TestWorkersOnOnePoolLeaveAConnectionForLeases(t *testing.T) {
	r, thinking, writing := newRig(t), newGate(), newGate()
	pool := r.poolOfSize(3)
	long := r.worker(pool, leaseOf(2*time.Second), func(cfg *consumer.Config) { cfg.Name = "thinker" })
	consumer.HandleLong(long, "tasks.think", func(ctx context.Context, _ *longTask) (struct{}, error) {
		return struct{}{}, thinking.pass(ctx, nil, nil)
	})
	r.run(long)
	r.submit("tasks.think", "thought", order{})
	thinking.waitEntered(t, 1)
	for _, name := range []string{"orders", "copies"} {
		r.run(each.handle(r.worker(pool, func(cfg *consumer.Config) { cfg.Name = name }), writing.pass))
	}
	r.order(orderIDs(4)...)
	writing.waitEntered(t, 2)
	for range 3 {
		due := testenv.Value[time.Time](r.Env, `SELECT due_at FROM semel.task_pending WHERE key = 'thought'`)
		r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE key = 'thought' AND due_at > $1`, due)
	}
	wantEqual(t, "handlers with a connection", writing.entered.Load(), 2)
	writing.open()
	thinking.open()
}

func TestSilentPostgresSpendsNoAttempt(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.postgresProxy()
		var silenced sync.Once
		var running atomic.Int32
		timedOut := make(chan struct{}, 100)
		r.order(orderIDs(4)...)
		r.run(m.handle(r.worker(proxied, attemptsOf(1)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			running.Add(1)
			defer running.Add(-1)
			silenced.Do(func() { proxy.BlackHole() })
			err := place(ctx, tx, task)
			if err != nil {
				timedOut <- struct{}{}
				return fmt.Errorf("flattened: %v", err) //nolint:errorlint // Handlers do this.
			}
			return nil
		}, consumer.Timeout(2*time.Second)))
		testenv.Receive(t, "a handler's time runs out", timedOut)
		// A handler that got its answer with no time left would have timed out on a Postgres that answers.
		testenv.Eventually(t, "the other handlers' time runs out", func() bool { return running.Load() == 0 })
		proxy.Heal()
		r.wantOnce(4)
		r.wantNoAttemptSpent()
	})
}

func TestTimeoutBesideTheTransactionSpendsNoAttemptWhilePostgresIsSilent(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.postgresProxy()
	var runs atomic.Int32
	r.order("o")
	r.run(each.handle(r.worker(proxied, attemptsOf(1)), placeThen(func(ctx context.Context, _ pgx.Tx, _ *orderTask) error {
		if runs.Add(1) > 1 {
			return nil
		}
		proxy.BlackHole()
		<-ctx.Done()
		time.AfterFunc(9*time.Second, proxy.Heal) // After the rollback and the question to Postgres have had their time.
		return ctx.Err()
	}), consumer.Timeout(time.Second)))
	r.wantOnce(1)
	r.wantNoAttemptSpent()
}

func TestRunThatIsCutOffGetsItsSecondChanceAfterADeadlock(t *testing.T) {
	r := newRig(t)
	r.order("o")
	var runs atomic.Int32
	w := r.worker(func(cfg *consumer.Config) { cfg.MaxAttempts = 1 })
	consumer.Handle(w, placeOrder, func(ctx context.Context, tx pgx.Tx, task *orderTask) (string, error) {
		switch runs.Add(1) {
		case 1:
			return "", &pgconn.PgError{Code: "40P01"}
		case 2:
			_, err := tx.Exec(ctx, `SELECT pg_sleep(60)`)
			return "", err
		}
		return "", place(ctx, tx, task)
	}, consumer.Timeout(2*time.Second))
	r.run(w)
	r.wantOnce(1)
}

func TestTransactionTimeoutIsTheTasksFault(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		// The setting came with Postgres 17. An older server is made to answer as that does.
		slow := executing(`DO 'BEGIN RAISE SQLSTATE ''25P04''; END'`)
		if r.Count(`SELECT count(*) FROM pg_settings WHERE name = 'transaction_timeout'`) == 1 {
			slow = executing(`SET LOCAL transaction_timeout = '200ms'`, `SELECT pg_sleep(60)`)
		}
		var runs atomic.Int32
		r.order("slow")
		r.run(m.handle(r.worker(attemptsOf(1)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			runs.Add(1)
			err := slow(ctx, tx, task)
			_ = tx.Conn().Close(ctx)
			return err
		}))
		r.wantParked("slow", "dead", "failed", "25P04")
		wantEqual(t, "runs", runs.Load(), 1)
	})
}

func TestSessionsThatWereOpenedReadOnlyAreClosed(t *testing.T) {
	r := newRig(t)
	var readOnly atomic.Bool
	readOnly.Store(true)
	var pool *pgxpool.Pool
	w := each.handle(r.worker(attemptsOf(1), r.ownPool(func(config *pgxpool.Config) {
		config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, fmt.Sprintf(`SET default_transaction_read_only = %t`, readOnly.Load()))
			return err
		}
	}), func(cfg *consumer.Config) { pool = cfg.Pool }), place)
	r.order(orderIDs(5)...)
	r.run(w)
	r.waitUnhealthy(w, "read-only")
	must(t, pool.Ping(t.Context())) // So that the pool has such a session.
	readOnly.Store(false)
	r.wantOnce(5)
	r.wantNoAttemptSpent()
}

func TestWorkerMakesDoWithTheConnectionsThatItsRoleMayOpen(t *testing.T) {
	r, log := newRig(t), new(transcript)
	role := testenv.Value[string](r.Env, `SELECT 'few_' || md5(current_database())`)
	r.Exec(`CREATE ROLE ` + role + ` LOGIN PASSWORD 'few' CONNECTION LIMIT 4; GRANT USAGE ON SCHEMA semel TO ` + role + `;
		GRANT ALL ON ALL TABLES IN SCHEMA semel, public TO ` + role)
	t.Cleanup(func() { r.Exec(`DROP OWNED BY ` + role + `; DROP ROLE ` + role) })
	var dials atomic.Int32
	pool := r.ownPool(func(config *pgxpool.Config) {
		config.MaxConns, config.ConnConfig.User, config.ConnConfig.Password = 16, role, "few"
		config.BeforeConnect = func(context.Context, *pgx.ConnConfig) error { dials.Add(1); return nil }
	})
	const orders = 300
	r.order(orderIDs(orders)...)
	r.run(each.handle(r.worker(pool, attemptsOf(1), log.keep), placeThen(executing(`SELECT pg_sleep(0.005)`))))
	r.wantOnce(orders)
	r.wantNoAttemptSpent()
	wantEqual(t, "warned", log.has("fewer connections than the pool's size"), true)
	if n := dials.Load(); n > 100 {
		t.Errorf("%d attempts to connect", n)
	}
}

func TestOneTimeoutClearsAPoolOfSilentConnections(t *testing.T) {
	const size = 5
	r := newRig(t)
	proxy, _ := r.postgresProxy()
	pool := testenv.Pool(t, fmt.Sprintf("%s&pool_max_conns=%d", proxy.URL(), size))
	var held []*pgxpool.Conn
	for range size {
		conn, err := pool.Acquire(r.ctx())
		must(t, err)
		held = append(held, conn)
	}
	for _, conn := range held {
		conn.Release()
	}
	db, err := pg.New(pool, "")
	must(t, err)

	defer proxy.Forget().Stop()
	brief, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	wantEqual(t, "the first ping times out", errors.Is(db.Ping(brief), context.DeadlineExceeded), true)
	must(t, db.Ping(r.ctx()))
}
