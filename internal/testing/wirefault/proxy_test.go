package wirefault_test

import (
	"context"
	"errors"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func connect(t *testing.T, url string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

// plainProxy returns a proxy for the database, and the URL that leads through it.
func plainProxy(t *testing.T) (*wirefault.Proxy, string) {
	t.Helper()
	u, err := url.Parse(testenv.Database(t))
	must(t, err)
	proxy, err := wirefault.Start(u.Host)
	must(t, err)
	t.Cleanup(proxy.Close)
	u.Host = proxy.Addr()
	return proxy, u.String()
}

func TestCutEndsAndRefusesConnectionsUntilHealed(t *testing.T) {
	t.Parallel()
	proxy, url := plainProxy(t)
	conn := connect(t, url)
	if s := proxy.Stats(); s.Accepted != 1 || s.Open != 1 || s.ToServer == 0 || s.ToClient == 0 {
		t.Fatalf("after one connection: %+v", s)
	}

	cut := proxy.Cut()
	equal(t, "connections cut", cut.Fired(), 1)
	if conn.Ping(t.Context()) == nil {
		t.Fatal("the open connection survived")
	}
	if _, err := pgx.Connect(t.Context(), url); err == nil {
		t.Fatal("a new connection got through")
	}
	testenv.Eventually(t, "the refusal is counted", func() bool { return cut.Fired() >= 2 })

	proxy.Heal()
	must(t, connect(t, url).Ping(t.Context()))
}

func TestBlackHoleIsSilentAndDeliversLate(t *testing.T) {
	t.Parallel()
	proxy, url := plainProxy(t)
	conn := connect(t, url)
	hole := proxy.BlackHole()
	sent := proxy.Stats().ToServer
	pinged := make(chan error, 1)
	go func() { pinged <- conn.Ping(context.Background()) }()
	testenv.Receive(t, "the ping is held up", hole.Hit())

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := pgx.Connect(ctx, url); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a new connection got %v, want silence", err)
	}
	equal(t, "bytes that reached the server", proxy.Stats().ToServer, sent)

	hole.Stop()
	must(t, testenv.Receive(t, "the answer to the ping", pinged))
}

func TestCloseEndsABlackHole(t *testing.T) {
	t.Parallel()
	proxy, url := plainProxy(t)
	hole := proxy.BlackHole()
	failed := make(chan error, 1)
	go func() {
		_, err := pgx.Connect(context.Background(), url)
		failed <- err
	}()
	testenv.Receive(t, "the connection is held up", hole.Hit())
	proxy.Close()
	if testenv.Receive(t, "the connection ends", failed) == nil {
		t.Fatal("it connected")
	}
	equal(t, "open connections", proxy.Stats().Open, 0)
}

func TestRetargetMovesClients(t *testing.T) {
	t.Parallel()
	first, second := testenv.New(t).NATS, testenv.New(t).NATS
	proxy, err := wirefault.Start(first.Addr())
	must(t, err)
	t.Cleanup(proxy.Close)
	conn, _ := testenv.Connect(t, "nats://"+proxy.Addr())
	equal(t, "server", conn.ConnectedServerId(), first.Server().ID())

	proxy.Retarget(second.URL())
	testenv.Eventually(t, "the client is on the second server", func() bool {
		return conn.ConnectedServerId() == second.Server().ID()
	})
}

func TestATargetWithoutAPortIsRefused(t *testing.T) {
	t.Parallel()
	if _, err := wirefault.StartPostgres("postgres://127.0.0.1/semel"); err == nil {
		t.Fatal("no error")
	}
}
