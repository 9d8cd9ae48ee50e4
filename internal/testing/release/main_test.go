//go:build deployment

package release_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

const (
	module   = "github.com/semel/semel"
	checkout = "../../.."
)

// A release is a commit that users run, with the version of the schema that it writes.
type release struct {
	commit string
	format int
	// grants is the file in which it lists what a worker's role needs.
	grants string
}

// releases has the oldest first.
var releases = []release{
	{"a8ac3ec", 1, "internal/surroundings/testdata/grants.sql"},
	{"089d56d", 2, "internal/testing/deployment/testdata/grants.sql"},
}

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

// One test has all that need a release, so that each is built once.
func TestAgainstTheReleases(t *testing.T) {
	current := programs{source: checkout, semel: testenv.Build(t, module+"/cmd/semel"), app: testenv.Build(t, "./testdata/app")}
	for i, r := range releases {
		t.Run(r.commit, func(t *testing.T) {
			t.Parallel()
			old := r.build(t)
			t.Run("Migrations", func(t *testing.T) { compareMigrations(t, old.source) })
			t.Run("Upgrade", func(t *testing.T) { upgrade(t, r, old, current) })
			if i == len(releases)-1 {
				t.Run("Changelog", func(t *testing.T) { checkChangelog(t, old, current) })
			}
		})
	}
}

// programs has the paths of a tree of source, and of what was built from it.
type programs struct{ source, semel, app string }

// build compiles the release's command, and testdata/app against its library. Paths
// are trimmed, since the build cache would otherwise not know the new directory's packages.
func (r release) build(t testing.TB) programs {
	source, bin := t.TempDir(), t.TempDir()
	archive := filepath.Join(bin, "source.tar")
	if output, err := exec.Command("git", "-C", checkout, "archive", "--output", archive, r.commit).CombinedOutput(); err != nil {
		t.Fatalf("read the release %s from git history; a shallow clone needs git fetch --unshallow: %v\n%s", r.commit, err, output)
	}
	run(t, source, "tar", "-x", "-f", archive)
	must(t, os.CopyFS(filepath.Join(source, "testdata", "app"), os.DirFS("testdata/app")))
	run(t, source, "go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-w", "-tags", fmt.Sprint("format", r.format),
		"-o", bin, "./cmd/semel", "./testdata/app")
	return programs{source: source, semel: filepath.Join(bin, "semel"), app: filepath.Join(bin, "app")}
}

// run runs a program to its end, and returns its standard output.
func run(t testing.TB, dir, name string, args ...string) string {
	t.Helper()
	return testenv.Run(t, process.Options{Path: name, Args: args, Dir: dir})
}

func readFile(t testing.TB, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(content)
}
