//go:build deployment

package gateway_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

// TestPublishedPrograms puts the gateway between programs from npm. It needs Node 22.
// The lock file keeps a new release of any of their dependencies from changing the result.
func TestPublishedPrograms(t *testing.T) {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("testdata/npm")))
	install := exec.CommandContext(t.Context(), "npm", "ci", "--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts", "--engine-strict")
	install.Dir = dir
	if output, err := install.CombinedOutput(); err != nil {
		t.Fatalf("npm ci: %v\n%s", err, output)
	}
	n := npm{dir}
	for _, sdk := range []string{"1", "2"} {
		for _, server := range []string{"everything", "filesystem", "memory"} {
			t.Run("sdk"+sdk+"/"+server, func(t *testing.T) { n.seesTheSame(t, sdk, server) })
		}
		t.Run("sdk"+sdk+"/retry", func(t *testing.T) { n.retries(t, sdk) })
		t.Run("sdk"+sdk+"/two memories", func(t *testing.T) { n.losesNoWrite(t, sdk) })
	}
	for _, revision := range []string{previous, current} {
		t.Run("conformance/"+revision, func(t *testing.T) { n.conforms(t, revision) })
	}
}

// npm is a directory in which the packages are installed.
type npm struct{ dir string }

func (n npm) program(name string) string {
	return filepath.Join(n.dir, "node_modules/@modelcontextprotocol", name, "dist/index.js")
}

func (n npm) client(t *testing.T, environ []string, args ...string) string {
	t.Helper()
	p := testenv.Start(t, process.Options{Path: "node", Args: append([]string{filepath.Join(n.dir, "client.js")}, args...), Env: environ})
	if status := testenv.Wait(t, p); status != 0 {
		t.Fatalf("the client's exit status is %d", status)
	}
	return p.Stdout()
}

func (n npm) seesTheSame(t *testing.T, sdk, name string) {
	t.Parallel()
	files := t.TempDir()
	environ := append(testenv.New(t).Environ(), "MEMORY_FILE_PATH="+filepath.Join(files, "memory.jsonl"))
	server := []string{"node", n.program("server-" + name)}
	if name == "filesystem" {
		server = append(server, files)
	}
	direct := n.client(t, environ, append([]string{sdk, name}, server...)...)
	guarded := n.client(t, environ, append([]string{sdk, name, semelProgram(t), "mcp", "--"}, server...)...)
	if guarded != direct || strings.Count(direct, "\n") < 5 {
		t.Errorf("without the gateway:\n%s\nwith it:\n%s", direct, guarded)
	}
}

func (n npm) retries(t *testing.T, sdk string) {
	t.Parallel()
	env, config := testenv.New(t), filepath.Join(t.TempDir(), "tools.yaml")
	must(t, os.WriteFile(config, []byte("tools: {trigger-long-running-operation: {policy: write}}"), 0o600))
	got := n.client(t, env.Environ(), sdk, "retry", semelProgram(t), "mcp", "--config", config, "--", "node", n.program("server-everything"))
	calls := env.Count(`SELECT sum(attempt)::int FROM semel.journal_effects`)
	if !strings.Contains(got, "timed out") || !strings.Contains(got, "operation completed") || calls != 1 {
		t.Errorf("after %d calls, the client saw:\n%s", calls, got)
	}
}

// losesNoWrite has two servers with files of their own, which get equal writes at the same moments.
func (n npm) losesNoWrite(t *testing.T, sdk string) {
	t.Parallel()
	env, files := testenv.New(t), t.TempDir()
	got := n.client(t, append(env.Environ(), "MEMORY_FILE_PATH="+filepath.Join(files, "first"), "SECOND_FILE="+filepath.Join(files, "second")),
		sdk, "twins", semelProgram(t), "mcp", "--", "node", n.program("server-memory"))
	if calls := env.Count(`SELECT count(*) FROM semel.journal_effects WHERE state = 'done'`); got != "10\n10\n" || calls != 20 {
		t.Errorf("after %d of 20 writes, the servers have these numbers of entities:\n%s", calls, got)
	}
}

// conforms runs the official suite on the Go SDK's server for it, with and without the gateway.
func (n npm) conforms(t *testing.T, revision string) {
	t.Parallel()
	program := testenv.Build(t, "github.com/modelcontextprotocol/go-sdk/conformance/everything-server")
	start := func() string {
		port, err := devservers.FreePort()
		must(t, err)
		address := fmt.Sprint("127.0.0.1:", port)
		testenv.Start(t, process.Options{Path: program, Args: []string{"-http", address, fmt.Sprint("-stateless=", revision == current)}})
		testenv.Eventually(t, "the server listens", func() bool {
			conn, err := net.Dial("tcp", address)
			return err == nil && conn.Close() == nil
		})
		return "http://" + address + "/mcp"
	}
	direct := n.passedChecks(t, revision, start())
	_, url := listen(t, testenv.New(t).Environ(), "mcp", "--upstream", start())
	guarded := n.passedChecks(t, revision, url+"/mcp")
	for check := range direct {
		if !guarded[check] {
			t.Errorf("%s passes only without the gateway", check)
		}
	}
	t.Logf("%d checks pass without the gateway, and %d with it", len(direct), len(guarded))
	if len(direct) < 30 {
		t.Error("the suite hardly ran")
	}

	for _, sdk := range []string{"1", "2"} {
		if got := n.client(t, nil, sdk, "simple", url); !strings.Contains(got, "simple text") {
			t.Errorf("over HTTP, version %s of the client saw %s", sdk, got)
		}
	}
}

func (n npm) passedChecks(t *testing.T, revision, url string) map[string]bool {
	results := t.TempDir()
	testenv.Wait(t, testenv.Start(t, process.Options{
		Path: "node", Args: []string{n.program("conformance"), "server", "--url", url, "--requirements", revision, "--output-dir", results},
	}))
	files, err := filepath.Glob(filepath.Join(results, "*/checks.json"))
	must(t, err)
	passed := map[string]bool{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		must(t, err)
		var checks []struct{ ID, Status string }
		must(t, json.Unmarshal(data, &checks))
		scenario := timestamp.ReplaceAllString(filepath.Base(filepath.Dir(file)), "")
		seen := map[string]int{}
		for _, check := range checks {
			seen[check.ID]++
			if check.Status == "SUCCESS" {
				passed[fmt.Sprint(scenario, " ", check.ID, " ", seen[check.ID])] = true
			}
		}
	}
	return passed
}

var timestamp = regexp.MustCompile(`-\d{4}-\d\d-\d\dT.*`)
