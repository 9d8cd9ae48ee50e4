package main

import (
	"context"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

// devOutcome is how one command ended.
type devOutcome struct {
	status         int
	stdout, stderr string
}

// devRun runs a command in this process, against env.
func devRun(ctx context.Context, env *testenv.Env, stdin string, args ...string) devOutcome {
	var stdout, stderr strings.Builder
	args = append([]string{"--database-url", env.DatabaseURL, "--nats-url", env.NATS.URL()}, args...)
	status := run(ctx, args, strings.NewReader(stdin), &stdout, &stderr)
	return devOutcome{status, stdout.String(), stderr.String()}
}

func (o devOutcome) require(t *testing.T, status int, phrases ...string) {
	t.Helper()
	if o.status != status {
		t.Errorf("status %d, want %d:\n%s%s", o.status, status, o.stdout, o.stderr)
	}
	for _, phrase := range phrases {
		if !strings.Contains(o.stdout+o.stderr, phrase) {
			t.Errorf("no %q in:\n%s%s", phrase, o.stdout, o.stderr)
		}
	}
}

// devStart starts the real binary, with a temporary directory of its own.
func devStart(t *testing.T, args ...string) (p *process.Process, tmp string) {
	t.Helper()
	// Not t.TempDir, which the account of Postgres cannot enter under root.
	tmp, err := os.MkdirTemp("", "semel-cli-")
	devMust(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(tmp) })
	devMust(t, os.Chmod(tmp, 0o755))
	return testenv.Start(t, process.Options{Path: testenv.Build(t, "."), Args: args, Dir: tmp, Env: append(devHome(t.TempDir()), "TMPDIR="+tmp)}), tmp
}

// devHome is the environment of a user with that home, who has named no servers.
func devHome(dir string) []string {
	return []string{"HOME=" + dir, "XDG_CONFIG_HOME=" + dir, "AppData=" + dir, "DATABASE_URL=", "NATS_URL="}
}

// devAwait waits for a pattern in the output, and returns its submatches.
func devAwait(t *testing.T, p *process.Process, pattern string) (match []string) {
	t.Helper()
	re := regexp.MustCompile(pattern)
	testenv.Eventually(t, pattern, func() bool {
		exited := p.Exited()
		if match = re.FindStringSubmatch(p.Output()); match == nil && exited {
			t.Fatalf("the command ended without %s", pattern)
		}
		return match != nil
	})
	return match
}

func devInterrupt(t *testing.T, p *process.Process, want int) {
	t.Helper()
	devMust(t, p.Signal(os.Interrupt))
	if status := testenv.Wait(t, p); status != want {
		t.Errorf("status %d after Ctrl-C, want %d", status, want)
	}
}

func devRequireEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

var devMust = testenv.Must

const devURLs = `export DATABASE_URL='(.+)'\nexport NATS_URL='(.+)'\n`
