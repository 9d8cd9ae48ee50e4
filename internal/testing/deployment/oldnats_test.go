//go:build deployment

package deployment_test

import (
	"context"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

// command runs a program to its end, and returns its output.
func command(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	return testenv.Run(t, process.Options{Path: name, Args: args, Dir: dir, Env: env})
}

// buildNATS returns the program of a release of the server.
func buildNATS(t *testing.T, version string) string {
	return testenv.Build(t, "github.com/nats-io/nats-server/v2@v"+version)
}

// newStore returns a directory for another server beside that of the Env's own, which is in memory.
// On a disk that builds are writing to, one sync can hold a server up for seconds.
func newStore(t *testing.T, env *testenv.Env) string {
	dir, err := os.MkdirTemp(env.NATS.StoreDir(), "other")
	must(t, err)
	return dir
}

func natsOptions(program, store string, port int, flags ...string) process.Options {
	return process.Options{Path: program, Args: append(flags, "-js", "-sd", store, "-a", "127.0.0.1", "-p", strconv.Itoa(port))}
}

// siteOnNATS runs a release of the server in place of ours. It also makes the test parallel.
func siteOnNATS(t *testing.T, version string) *site {
	t.Parallel()
	program, env := buildNATS(t, version), testenv.New(t)
	address := listening(t, func(port int) process.Options { return natsOptions(program, newStore(t, env), port) })
	if env.Conn, env.JS = testenv.Connect(t, "nats://"+address); env.Conn.ConnectedServerVersion() != version {
		t.Fatalf("the server is %s, not %s", env.Conn.ConnectedServerVersion(), version)
	}
	return newSite(t, env)
}

func TestEverythingWorksOnTheOldestNATS(t *testing.T) {
	siteOnNATS(t, "2.10.29").exercise()
}

func TestAnOlderNATSIsRefused(t *testing.T) {
	s := siteOnNATS(t, "2.9.25")
	must(t, migrations.Up(t.Context(), s.pool, ""))
	s.Stream("TASKS", "tasks.>")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	const want = "the server is NATS 2.9.25, and Semel needs 2.10 or later"
	if err := s.newWorker(0).Run(ctx); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the worker's error is %v", err)
	}
	// A relay waits for a better server.
	relay := s.newRelay(0)
	s.background(relay.Run)
	s.await("the relay to say why it does nothing", func() bool {
		err := relay.Health()
		return err != nil && strings.Contains(err.Error(), want)
	})
}
