//go:build deployment

package deployment_test

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func freePort(t *testing.T) int {
	port, err := devservers.FreePort()
	must(t, err)
	return port
}

// listening starts a server on a free port, and waits until it answers there.
func listening(t *testing.T, options func(port int) process.Options) (address string) {
	port := freePort(t)
	p, address := testenv.Start(t, options(port)), fmt.Sprintf("127.0.0.1:%d", port)
	testenv.Eventually(t, "a server on "+address, func() bool {
		must(t, p.Alive())
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address
}

// bounce puts PgBouncer in front of a database. It has fewer connections than
// its clients, and hands them out in turn, so that no session state survives.
func bounce(t *testing.T, database, settings string) string {
	u, err := url.Parse(database)
	must(t, err)
	password, _ := u.User.Password()
	u.Host = listening(t, func(port int) process.Options {
		config := filepath.Join(t.TempDir(), "pgbouncer.ini")
		must(t, os.WriteFile(config, fmt.Appendf(nil, `[databases]
%s = host=%s port=%s user=%s password=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
log_connections = 0
log_disconnections = 0
%s
`, u.Path[1:], u.Hostname(), u.Port(), u.User.Username(), password, port, settings), 0o600))
		args := []string{config}
		if os.Geteuid() == 0 {
			args = []string{"--user", "nobody", config} // It refuses to run as root.
		}
		return process.Options{Path: "pgbouncer", Args: args}
	})
	return u.String()
}

func TestEverythingWorksThroughPgBouncerInTransactionMode(t *testing.T) {
	t.Parallel()
	modes := map[string]string{"cache_describe": "", "exec": "", "simple_protocol": ""} // with PgBouncer's settings
	var major, minor int
	_, err := fmt.Sscanf(command(t, "", nil, "pgbouncer", "--version"), "PgBouncer %d.%d", &major, &minor)
	must(t, err)
	if tracksStatements := major > 1 || minor >= 21; tracksStatements {
		modes["cache_statement"] = "max_prepared_statements = 200"
	}
	for mode, settings := range modes {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, testenv.NewMigrated(t))
			wantDurable := s.WatchCommits()
			s.Exec(`DO 'BEGIN EXECUTE format(''ALTER DATABASE %I SET synchronous_commit = off'', current_database()); END'`)
			s.pool = testenv.Pool(t, bounce(t, s.DatabaseURL, settings)+"&default_query_exec_mode="+mode)
			s.exercise()
			wantDurable("task_keys", "journal_effects", "journal_memos", "relay_outbox_sent")
		})
	}
}
