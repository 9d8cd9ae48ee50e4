package devservers

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

func TestInstalledServer(t *testing.T) {
	installed(t)
	tmp := openTempDir(t)
	t.Setenv("TMPDIR", tmp)
	t.Setenv(EnvSource, "")
	t.Setenv(EnvURL, "")
	// Settings for the user's own server must have no effect.
	t.Setenv("DATABASE_URL", "not a URL")
	t.Setenv("PGDATA", filepath.Join(tmp, "theirs"))

	p := startPostgres(t, PostgresOptions{Settings: checkedSettings})
	if p.Source() != SourceInstalled {
		t.Fatalf("the source is %s", p.Source())
	}
	wantTrue(t, p.URL(), "SELECT current_setting('listen_addresses') = '127.0.0.1'")
	checkOwnServer(t, p)
	wantEmpty(t, tmp)
}

func TestACancelledStartLeavesNothing(t *testing.T) {
	installed(t)
	tmp := openTempDir(t)
	t.Setenv("TMPDIR", tmp)
	// Each file marks a stage: initdb's start, its end, and the server's start.
	for _, stage := range []string{"data/PG_VERSION", "data/base/5", "postgres.log"} {
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer cancel()
			for ctx.Err() == nil {
				if found, _ := filepath.Glob(filepath.Join(tmp, "*", stage)); len(found) > 0 {
					return
				}
				time.Sleep(time.Millisecond)
			}
		}()
		s, err := Start(ctx, Options{Postgres: PostgresOptions{Source: SourceInstalled}})
		cancel()
		if err == nil { // The start won the race.
			must(t, s.Close())
		} else if !errors.Is(err, context.Canceled) {
			t.Fatalf("cancelled at %s: %v", stage, err)
		}
		wantEmpty(t, tmp)
		if left := processesIn(tmp); len(left) > 0 {
			t.Fatalf("cancelled at %s: processes %v still run", stage, left)
		}
	}
}

// processesIn lists the processes that work under dir, where /proc tells.
func processesIn(dir string) []string {
	links, _ := filepath.Glob("/proc/[0-9]*/cwd")
	return slices.DeleteFunc(links, func(link string) bool {
		target, _ := os.Readlink(link)
		return !strings.HasPrefix(target, dir)
	})
}

func TestADirKeepsItsDataForTheNextStart(t *testing.T) {
	t.Parallel()
	installed(t)
	port, err := FreePort()
	must(t, err)
	opts := PostgresOptions{Source: SourceInstalled, Port: port, Dir: filepath.Join(openTempDir(t), "it's a", "dir"), Password: "semel"}
	first := startPostgres(t, opts)
	if want := serverURL("semel", port); first.URL() != want {
		t.Fatalf("the URL is %s, want %s", first.URL(), want)
	}
	must(t, execute(t.Context(), first.URL(), "CREATE UNLOGGED TABLE kept AS SELECT 1"))

	_, err = StartPostgres(t.Context(), PostgresOptions{Source: SourceInstalled, Dir: opts.Dir})
	wantError(t, err, "lock file")
	wantTrue(t, first.URL(), "SELECT true")

	must(t, first.Close())
	opts.Password = ""
	wantTrue(t, startPostgres(t, opts).URL(), "SELECT EXISTS (TABLE kept)")
	wantError(t, execute(t.Context(), first.URL(), "SELECT"), "password authentication failed")
}

func TestBadOptionsAreNamed(t *testing.T) {
	t.Parallel()
	installed(t)
	taken, err := net.Listen("tcp", address(0))
	must(t, err)
	defer func() { must(t, taken.Close()) }()
	for want, opts := range map[string]PostgresOptions{
		"the port is in use":      {Source: SourceInstalled, Port: taken.Addr().(*net.TCPAddr).Port},
		"not between 1 and 65535": {Source: SourceInstalled, Port: 70000},
		`"no_such_setting"`:       {Source: SourceInstalled, Settings: map[string]string{"no_such_setting": "1"}},
		`"sqlite"`:                {Source: "sqlite"},
		"must have the form":      {Source: SourceURL, URL: "host=127.0.0.1 password=secret"},
	} {
		_, err := StartPostgres(t.Context(), opts)
		wantError(t, err, want)
		if strings.Contains(err.Error(), "secret") {
			t.Fatalf("the error shows the password: %v", err)
		}
	}
}

func TestAGivenServerIsUsedThroughPrivateDatabasesOnly(t *testing.T) {
	theirs := startPostgres(t, PostgresOptions{Own: true})
	ctx := t.Context()
	must(t, execute(ctx, theirs.URL(), "CREATE TABLE precious AS SELECT 1", "CREATE ROLE plain LOGIN PASSWORD 'plain'"))
	t.Setenv(EnvSource, "")

	for _, suffix := range []string{"", "&dbname=semel", "&%64atabase=semel"} {
		t.Setenv(EnvURL, theirs.URL()+suffix)
		p := startPostgres(t, PostgresOptions{})
		another, _, err := p.NewDatabase(ctx)
		must(t, err)
		for _, url := range []string{p.URL(), another} {
			wantTrue(t, url, "SELECT to_regclass('precious') IS NULL")
		}
		if err := p.Crash(); !errors.Is(err, ErrUnsupported) {
			t.Fatalf("Crash gave %v", err)
		}
		must(t, p.Close())
		wantTrue(t, theirs.URL(), `SELECT EXISTS (TABLE precious)
			AND NOT EXISTS (SELECT FROM pg_database WHERE datname LIKE 'semel_tmp%')`)
	}

	_, host, _ := strings.Cut(theirs.URL(), "@")
	_, err := StartPostgres(ctx, PostgresOptions{URL: "postgres://plain:plain@" + host})
	wantError(t, err, "CREATEDB")
}

func TestChoiceOfSources(t *testing.T) {
	own := []Source{SourceInstalled, SourceDocker, SourceDownload}
	for _, c := range []struct {
		env  string
		opts PostgresOptions
		want []Source
	}{
		{"", PostgresOptions{}, own},
		{"", PostgresOptions{URL: "u"}, []Source{SourceURL}},
		{"", PostgresOptions{URL: "u", Own: true}, own},
		{"url", PostgresOptions{URL: "u", Own: true}, own},
		{"url", PostgresOptions{}, nil},
		{"docker", PostgresOptions{URL: "u"}, []Source{SourceDocker}},
		{"docker", PostgresOptions{Source: SourceDownload}, []Source{SourceDownload}},
	} {
		t.Setenv(EnvSource, c.env)
		if got, err := c.opts.sources(); !slices.Equal(got, c.want) || (err == nil) != (c.want != nil) {
			t.Errorf("%q and %+v: got %v, %v; want %v", c.env, c.opts, got, err, c.want)
		}
	}
}

func TestTheNewestInstallationComesFirst(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	var want []string
	for _, version := range []string{"17", "13", "9.6"} {
		want = append(want, filepath.Join(root, version, "bin"))
		must(t, os.MkdirAll(want[len(want)-1], 0o755))
	}
	if got := newestFirst(filepath.Join(root, "*", "bin")); !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestAPromotedStandbyHasEveryCommit(t *testing.T) {
	t.Parallel()
	installed(t)
	ctx := t.Context()
	primary := startPostgres(t, PostgresOptions{Source: SourceInstalled})
	must(t, execute(ctx, primary.URL(), "CREATE TABLE orders (id int)"))

	// Twice, since a promoted server must be able to take a standby in turn.
	for range 2 {
		standby, err := primary.StartStandby(ctx)
		must(t, err)
		t.Cleanup(func() { must(t, standby.Close()) })

		must(t, standby.Crash())
		committed := make(chan error, 1)
		go func(url string) { committed <- execute(ctx, url, "INSERT INTO orders VALUES (1)") }(primary.URL())
		eventually(t, "the commit to wait for the standby", func() bool {
			waits, _ := holds(ctx, primary.URL(), "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')")
			return waits
		})
		must(t, standby.Start(ctx))
		must(t, <-committed)

		must(t, primary.Crash())
		must(t, standby.Promote(ctx))
		primary = standby
	}
	must(t, connected(ctx, primary.URL(), func(conn *pgx.Conn) error {
		deleted, err := conn.Exec(ctx, "DELETE FROM orders")
		if err == nil && deleted.RowsAffected() != 2 {
			t.Errorf("%d of 2 commits survived", deleted.RowsAffected())
		}
		return err
	}))
}
