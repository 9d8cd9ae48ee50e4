package wirefault_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

const insert = `INSERT INTO orders VALUES ($1)`

// commitStyles are the ways in which a client can insert a row and commit.
var commitStyles = map[string]func(ctx context.Context, conn *pgx.Conn, id string) error{
	"simple query": func(ctx context.Context, conn *pgx.Conn, id string) error {
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, insert, id)
			return err
		})
	},
	"several statements in a simple query": func(ctx context.Context, conn *pgx.Conn, id string) error {
		_, err := conn.Exec(ctx, "BEGIN; "+insert+"; /* done */ end;", pgx.QueryExecModeSimpleProtocol, id)
		return err
	},
	"prepared, in a batch": func(ctx context.Context, conn *pgx.Conn, id string) error {
		batch := &pgx.Batch{}
		batch.Queue("BEGIN")
		batch.Queue(insert, id)
		batch.Queue("COMMIT")
		return conn.SendBatch(ctx, batch).Close()
	},
	"unnamed, in the middle of a batch": func(ctx context.Context, conn *pgx.Conn, id string) error {
		pipeline := conn.PgConn().StartPipeline(ctx)
		pipeline.SendQueryParams("BEGIN", nil, nil, nil, nil)
		pipeline.SendPipelineSync()
		pipeline.SendQueryParams(insert, [][]byte{[]byte(id)}, nil, nil, nil)
		pipeline.SendQueryParams("commit", nil, nil, nil, nil)
		pipeline.SendQueryParams("SELECT 1", nil, nil, nil, nil)
		if err := pipeline.Sync(); err != nil {
			return err
		}
		return pipeline.Close()
	},
}

func postgresProxy(t *testing.T) (*testenv.Env, *wirefault.Postgres) {
	t.Helper()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE orders (id text)`)
	proxy, err := wirefault.StartPostgres(env.DatabaseURL)
	must(t, err)
	t.Cleanup(proxy.Close)
	return env, proxy
}

func rows(env *testenv.Env, id string) int {
	return env.Count(`SELECT count(*) FROM orders WHERE id = $1`, id)
}

func TestDropCommitReplyCommitsAndFailsTheClient(t *testing.T) {
	t.Parallel()
	for name, commit := range commitStyles {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, proxy := postgresProxy(t)
			conn := connect(t, proxy.URL())
			fault := proxy.DropCommitReply(wirefault.Match{Marker: "struck", Times: 1})

			must(t, commit(t.Context(), conn, "spared"))
			if commit(t.Context(), conn, "struck") == nil {
				t.Fatal("the client heard of its commit")
			}
			equal(t, "rows", rows(env, "struck"), 1)
			must(t, commit(t.Context(), connect(t, proxy.URL()), "struck"))
			equal(t, "fired and committed", [2]int{fault.Fired(), fault.Committed()}, [2]int{1, 1})
		})
	}
}

func TestHoldCommitCommitsOnlyWhenReleased(t *testing.T) {
	t.Parallel()
	for name, commit := range commitStyles {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, proxy := postgresProxy(t)
			fault := proxy.HoldCommit(wirefault.Match{Skip: 1})
			conn := connect(t, proxy.URL())

			must(t, commit(t.Context(), conn, "spared"))
			if commit(t.Context(), conn, "held") == nil {
				t.Fatal("the client heard of its commit")
			}
			equal(t, "fired", fault.Fired(), 1)
			equal(t, "rows while held", rows(env, "held"), 0)

			fault.Release()
			testenv.Eventually(t, "the server has answered", func() bool { return fault.Settled() == 1 })
			equal(t, "rows after the release", rows(env, "held"), 1)
			equal(t, "committed", fault.Committed(), 1)
		})
	}
}

func TestAHeldCommitIsLostWithItsBackend(t *testing.T) {
	t.Parallel()
	env, proxy := postgresProxy(t)
	fault := proxy.HoldCommit(wirefault.Match{})
	conn := connect(t, proxy.URL())
	backend := conn.PgConn().PID()
	if commitStyles["simple query"](t.Context(), conn, "held") == nil {
		t.Fatal("the client heard of its commit")
	}
	env.Exec(`SELECT pg_terminate_backend($1)`, backend)
	testenv.Eventually(t, "the server has hung up", func() bool { return fault.Settled() == 1 })
	fault.Release()
	equal(t, "committed and rows", [2]int{fault.Committed(), rows(env, "held")}, [2]int{})
}

func TestAMarkerCountsInItsOwnTransactionOnly(t *testing.T) {
	t.Parallel()
	_, proxy := postgresProxy(t)
	conn := connect(t, proxy.URL())
	commit := commitStyles["simple query"]
	must(t, commit(t.Context(), conn, "prepares the insert"))
	fault := proxy.DropCommitReply(wirefault.Match{Marker: "INSERT INTO orders"})

	for _, sql := range []string{
		"INSERT INTO orders VALUES ('; COMMIT')",
		"BEGIN", "INSERT INTO orders VALUES ('a')", "ROLLBACK",
		"BEGIN", "COMMIT",
	} {
		_, err := conn.Exec(t.Context(), sql)
		must(t, err)
	}
	equal(t, "fired", fault.Fired(), 0)

	if commit(t.Context(), conn, "its SQL is not on the wire again") == nil {
		t.Fatal("the marker was missed in a prepared statement")
	}
}

func TestTrafficCountsStatementsAndTransactions(t *testing.T) {
	t.Parallel()
	_, proxy := postgresProxy(t)
	conn, err := pgx.Connect(t.Context(), proxy.URL())
	must(t, err)
	defer conn.Close(t.Context())
	must(t, commitStyles["simple query"](t.Context(), conn, "a"))
	must(t, conn.Ping(t.Context()))
	if got, want := proxy.TakeTraffic(), (wirefault.Traffic{Statements: 4, Transactions: 2}); got != want {
		t.Errorf("BEGIN, INSERT, COMMIT and a ping count as %+v, want %+v", got, want)
	}
	if got := proxy.TakeTraffic(); got != (wirefault.Traffic{}) {
		t.Errorf("a second count has %+v", got)
	}
}
