package devservers

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
)

// envParent makes the test binary a program that starts Postgres and waits.
const envParent = "STACK_TEST_PARENT"

func TestMain(m *testing.M) {
	if os.Getenv(envParent) == "" {
		os.Exit(m.Run())
	}
	p, err := StartPostgres(context.Background(), PostgresOptions{Source: SourceInstalled})
	if err != nil {
		panic(err)
	}
	fmt.Println(p.URL())
	_, _ = os.Stdin.Read(make([]byte, 1))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
}

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	must(t, waitFor(t.Context(), what, func(context.Context) (bool, error) { return cond(), nil }))
}

// installed returns the directory of the installed binaries. A developer whose
// Postgres comes from elsewhere cannot run the test; CI must.
func installed(t *testing.T) string {
	t.Helper()
	bin, err := findBinaries(t.Context())
	if err != nil && os.Getenv("CI") == "" {
		t.Skip("this test needs an installed Postgres:", err)
	}
	must(t, err)
	return bin
}

func startPostgres(t *testing.T, opts PostgresOptions) *Postgres {
	t.Helper()
	p, err := StartPostgres(t.Context(), opts)
	must(t, err)
	t.Cleanup(func() { must(t, p.Close()) })
	return p
}

func wantTrue(t *testing.T, url, query string) {
	t.Helper()
	if ok, err := holds(t.Context(), url, query); !ok {
		t.Fatalf("not true: %s (error: %v)", query, err)
	}
}

// listening reports whether anything accepts connections at the URL's address.
func listening(t *testing.T, rawURL string) bool {
	t.Helper()
	u, err := url.Parse(rawURL)
	must(t, err)
	conn, err := net.Dial("tcp", u.Host)
	if err == nil {
		must(t, conn.Close())
	}
	return err == nil
}

// openTempDir returns a directory that the server's account can enter, which
// that of t.TempDir is not.
func openTempDir(t *testing.T) string {
	t.Helper()
	a, err := serverAccount()
	must(t, err)
	dir, err := a.tempDir("semel-test-", false)
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	if len(entries) > 0 {
		t.Fatalf("left behind in %s: %v", dir, entries)
	}
}

// checkOwnServer checks what every source but a URL promises, and closes p. The
// server must have been started with work_mem set to 7MB.
func checkOwnServer(t *testing.T, p *Postgres) {
	t.Helper()
	ctx := t.Context()
	wantTrue(t, p.URL(), `SELECT current_setting('fsync') = 'on' AND current_setting('synchronous_commit') = 'on'
		AND current_setting('work_mem') = '7MB' AND current_setting('server_encoding') = 'UTF8'`)
	must(t, execute(ctx, p.URL(), "CREATE TABLE logged AS SELECT 1", "CREATE UNLOGGED TABLE unlogged AS SELECT 1"))

	must(t, p.Crash())
	must(t, p.Crash())
	if listening(t, p.URL()) {
		t.Fatal("the server listens after a crash")
	}
	must(t, p.Start(ctx))
	must(t, p.Start(ctx))
	// Only recovery from a crash empties an unlogged table.
	wantTrue(t, p.URL(), "SELECT EXISTS (TABLE logged) AND NOT EXISTS (TABLE unlogged)")

	private, drop, err := p.NewDatabase(ctx)
	must(t, err)
	wantTrue(t, private, "SELECT to_regclass('logged') IS NULL")
	open, err := pgx.Connect(ctx, private)
	must(t, err)
	drop()
	_ = open.Close(ctx)
	wantError(t, execute(ctx, private), "does not exist")

	must(t, p.Close())
	if listening(t, p.URL()) {
		t.Fatal("the server listens after Close")
	}
	wantError(t, p.Start(ctx), "closed")
}

var checkedSettings = map[string]string{"work_mem": "7MB"}
