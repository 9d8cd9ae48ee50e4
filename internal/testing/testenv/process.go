package testenv

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
)

// Build compiles a main package, once per test binary, and returns the program's
// path. pkg is an import path, a path from the test's directory, or a path@version.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	needMain(t)
	// One at a time: a build uses every core by itself.
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if path, ok := shared.programs[pkg]; ok {
		return path
	}
	dir, err := os.MkdirTemp("", "semel-build-")
	check(t, "build "+pkg, err)
	shared.buildDirs = append(shared.buildDirs, dir)
	build := process.Options{Path: "go", Args: []string{"build", "-race=" + strconv.FormatBool(buildWithRace), "-ldflags=-w", "-o", dir, pkg}}
	if strings.Contains(pkg, "@") {
		build.Args, build.Env = []string{"install", "-ldflags=-w", pkg}, []string{"GOBIN=" + dir}
	}
	Run(t, build)
	built, err := os.ReadDir(dir)
	check(t, "build "+pkg, err)
	path := filepath.Join(dir, built[0].Name())
	shared.programs[pkg] = path
	return path
}

// Run runs a program that has to succeed, and returns its standard output.
func Run(t testing.TB, opts process.Options) string {
	t.Helper()
	output, err := process.Run(t.Context(), opts)
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", opts.Path, opts.Args, err, output)
	}
	return output
}

// RaceOptions is for the environment of a program from Build. It ends the program at
// a data race, which its test then notices, and spares it a second's pause on exit.
const RaceOptions = "GORACE=halt_on_error=1 atexit_sleep_ms=0"

// Start starts a process that is killed when the test ends. A failed test shows
// its output.
func Start(t testing.TB, opts process.Options) *process.Process {
	t.Helper()
	opts.Env = append([]string{RaceOptions}, opts.Env...)
	p, err := process.Start(opts)
	check(t, "start a process", err)
	t.Cleanup(func() {
		p.Kill()
		showOnFailure(t, fmt.Sprintf("output of %s (pid %d)", filepath.Base(opts.Path), p.PID()), p.Output())
	})
	return p
}

// Drain stops processes with SIGTERM, and requires status 0 of each within Timeout.
func Drain(t testing.TB, processes ...*process.Process) {
	t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	check(t, "drain", process.Fleet(processes).Drain(ctx))
}

// Wait returns a process's exit code, and fails the test after Timeout.
func Wait(t testing.TB, p *process.Process) int {
	t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	code, err := p.Wait(ctx)
	check(t, "wait for a process", err)
	return code
}
