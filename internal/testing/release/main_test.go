//go:build deployment

package release_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/semel/semel/internal/testing/release"
	"github.com/semel/semel/internal/testing/testenv"
)

const (
	module   = "github.com/semel/semel"
	checkout = "../../.."
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

// run runs a program to its end, and returns its output.
func run(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, output)
	}
	return string(output)
}

// releasedSource returns a directory with the files of the release.
func releasedSource(t *testing.T) string {
	dir := t.TempDir()
	must(t, release.Extract(t.Context(), dir))
	return dir
}

// programs is a directory with semel, orders and booking.
type programs string

func (p programs) path(name string) string { return filepath.Join(string(p), name) }

func build(t *testing.T, source string) programs {
	dir := t.TempDir()
	run(t, source, nil, "go", "build", "-buildvcs=false", "-o", dir, "./cmd/semel", "./examples/orders", "./examples/booking")
	return programs(dir)
}

func TestAgainstTheRelease(t *testing.T) {
	source := releasedSource(t)
	old, current := build(t, source), build(t, checkout)
	t.Run("GoAPI", func(t *testing.T) { compareAPI(t, source) })
	t.Run("CommandsAndFlags", func(t *testing.T) { compareCommands(t, old, current) })
	t.Run("Migrations", func(t *testing.T) { compareMigrations(t, source) })
	t.Run("Upgrade", func(t *testing.T) { upgrade(t, old, current) })
	t.Run("Bundles", func(t *testing.T) { relayBundle(t, old) })
	t.Run("Requests", func(t *testing.T) { shareRequests(t, old, current) })
}
