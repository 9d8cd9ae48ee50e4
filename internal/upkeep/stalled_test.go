package upkeep

import (
	"context"
	"io"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/migrations"
)

const lockKeys = `LOCK "public".task_keys IN ROW EXCLUSIVE MODE`

// Semel shares the application's schema here, and the sessions log in as one role and take another.
func TestOnlySemelsOwnTransactionsWithHalfARoundTripAreEnded(t *testing.T) {
	env := testenv.NewPrivate(t)
	must(t, migrations.Up(t.Context(), env.Pool, "public"))
	env.Exec(`CREATE TABLE public.mine (n int); CREATE ROLE shop; CREATE ROLE person LOGIN PASSWORD 'secret' IN ROLE shop;
		GRANT ALL ON ALL TABLES IN SCHEMA public TO shop`)
	address, err := url.Parse(env.DatabaseURL + "&role=shop")
	must(t, err)
	address.User = url.UserPassword("person", "secret")
	db, err := pg.New(testenv.Pool(t, address.String()), "public")
	must(t, err)
	proxy, err := wirefault.StartPostgres(address.String())
	must(t, err)
	proxy.HoldCommit(wirefault.Match{})
	unfed, feed := io.Pipe()
	var clients sync.WaitGroup
	defer clients.Wait()
	defer proxy.Close()
	defer feed.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()

	halfBatch := func(statement string) func(*pgx.Conn) {
		return func(conn *pgx.Conn) {
			var b pgx.Batch
			b.Queue(statement)
			b.Queue("COMMIT")
			_ = conn.SendBatch(ctx, &b).Close() // The proxy hangs up.
		}
	}
	unread := func(from string) func(*pgx.Conn) {
		return func(conn *pgx.Conn) {
			_, _ = conn.Exec(ctx, lockKeys)
			_, _ = conn.Query(ctx, `SELECT repeat('x', 1000), (SELECT count(*) FROM `+from+`) FROM generate_series(1, 200000)`)
		}
	}
	marked := func(kind string, getStuck func(*pgx.Conn)) func(*pgx.Conn) {
		return func(conn *pgx.Conn) {
			_, _ = conn.Exec(ctx, db.SQL(`SELECT `+pg.Mark(kind)))
			getStuck(conn)
		}
	}
	for name, getStuck := range map[string]func(*pgx.Conn){
		"ended: half a batch":             marked(pg.MarkShared, halfBatch(lockKeys)),
		"ended: an unread answer":         marked(pg.MarkOwn, unread(`"public".relay_outbox`)),
		"ended: an unread claim":          marked(pg.MarkShared, unread(`"public".task_keys`)),
		"kept: the application's batch":   halfBatch(`INSERT INTO mine VALUES (1)`),
		"kept: the application's export":  unread(`"public".mine`),
		"kept: a handler's unread answer": marked(pg.MarkShared, unread(`"public".mine`)),
		"kept: a handler's copy": marked(pg.MarkShared, func(conn *pgx.Conn) {
			_, _ = conn.Exec(ctx, lockKeys)
			_, _ = conn.PgConn().CopyFrom(ctx, unfed, `COPY mine FROM STDIN`)
		}),
	} {
		config, err := pgx.ParseConfig(proxy.URL())
		must(t, err)
		config.RuntimeParams["application_name"] = name
		conn, err := pgx.ConnectConfig(ctx, config)
		must(t, err)
		_, err = conn.Exec(ctx, "BEGIN")
		must(t, err)
		clients.Go(func() {
			getStuck(conn)
			<-ctx.Done()
			_ = conn.PgConn().Conn().Close()
		})
	}
	sessions := func(prefix string) int {
		return env.Count(`SELECT count(*) FROM pg_stat_activity
			WHERE datname = current_database() AND starts_with(application_name, $1) AND state = 'active' AND wait_event_type = 'Client'`, prefix)
	}
	testenv.Eventually(t, "all are stuck", func() bool { return sessions("ended") == 3 && sessions("kept") == 4 })

	var log strings.Builder
	watching, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() { watch(watching, db, 500*time.Millisecond, slog.New(slog.NewTextHandler(&log, nil))) })
	testenv.Eventually(t, "the stalled sessions are gone", func() bool { return sessions("ended") == 0 })
	stop()
	watcher.Wait()

	found, err := findStalled(ctx, db, 0)
	must(t, err)
	if kept := sessions("kept"); kept != 4 || len(found) > 0 || !strings.Contains(log.String(), "ended a session") {
		t.Errorf("%d of 4 users' sessions are left, and %d count as stalled. The log:\n%s", kept, len(found), &log)
	}
}
