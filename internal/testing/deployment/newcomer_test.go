//go:build deployment

package deployment_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

const module = "github.com/semel/semel"

// publish commits the checkout's files, as they are now, to a new
// repository. It returns the environment in which go finds the module there.
func publish(t *testing.T, checkout string) (env []string) {
	repository, cache := t.TempDir(), t.TempDir()
	for name := range strings.SplitSeq(strings.TrimSuffix(command(t, checkout, nil, "git", "ls-files", "-zco", "--exclude-standard"), "\x00"), "\x00") {
		content, err := os.ReadFile(filepath.Join(checkout, name))
		if os.IsNotExist(err) {
			continue
		}
		must(t, err)
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(repository, name)), 0o700))
		must(t, os.WriteFile(filepath.Join(repository, name), content, fs.ModePerm))
	}
	for _, args := range []string{"init -q", "add -A", "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm Release", "tag v0.1.0"} {
		command(t, repository, nil, "git", strings.Fields(args)...)
	}
	goEnv := func(name string) string { return strings.TrimSpace(command(t, checkout, nil, "go", "env", name)) }
	// A cache of its own keeps this made-up release out of the real one, which
	// still serves the dependencies.
	return []string{
		"GOMODCACHE=" + cache, "GOPROXY=file://" + goEnv("GOMODCACHE") + "/cache/download," + goEnv("GOPROXY"),
		"GOPRIVATE=" + module, "GOWORK=off", "GOFLAGS=" + goEnv("GOFLAGS") + " -modcacherw -trimpath -buildvcs=false",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_ALLOW_PROTOCOL=file",
	}
}

func TestANewcomerInstallsTheCLIAndRunsTheREADMEsWorker(t *testing.T) {
	home := t.TempDir()
	env := append(publish(t, "../../.."), "GOBIN="+home)
	must(t, os.WriteFile(filepath.Join(home, "main.go"), []byte(readmeWorker(t)), 0o600))
	for _, args := range []string{"install " + module + "/cmd/semel@latest", "mod init worker", "get " + module, "mod tidy", "build -o worker"} {
		command(t, home, env, "go", strings.Fields(args)...)
	}

	s := newSite(t, testenv.New(t))
	semel := func(args ...string) string {
		return command(t, home, s.Environ(), filepath.Join(home, "semel"), args...)
	}
	p := testenv.Start(t, process.Options{Path: filepath.Join(home, "worker"), Env: s.Environ()})
	s.await("the worker to start", func() bool {
		must(t, p.Alive())
		return testenv.Value[bool](s.Env, `SELECT to_regclass('semel.task_consumers') IS NOT NULL`) && s.Count(`SELECT count(*) FROM semel.task_consumers`) > 0
	})
	for range 2 {
		semel("submit", "--key", "order-1", "tasks.orders.place", `{"order_id":"o1","sku":"a","quantity":1,"cents":100}`)
	}
	s.awaitSQL(`EXISTS (SELECT FROM semel.task_keys WHERE outcome = 'done' AND duplicates > 0) AND NOT EXISTS (SELECT FROM semel.relay_unsent)`)
	if rows, events := s.Count(`SELECT count(*) FROM orders`), s.Count(`SELECT count(*) FROM semel.relay_sent`); rows != 1 || events != 1 {
		t.Errorf("%d rows and %d events, want one of each", rows, events)
	}
	if shown := semel("inspect", "order-1"); !strings.Contains(shown, "done") {
		t.Errorf("the CLI does not show the task as done:\n%s", shown)
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	must(t, p.Signal(os.Interrupt))
	if code, err := p.Wait(ctx); code != 0 || err != nil {
		t.Errorf("after Ctrl-C the worker's status is %d, %v", code, err)
	}
}
