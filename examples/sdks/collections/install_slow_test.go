//go:build deployment

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

// Users ignore a module's replace directives. So each of these modules must require commits
// of the others that exist, and that have all that it uses.
func TestTheModulesInstallFromGitOutsideTheCheckout(t *testing.T) {
	t.Parallel()
	const module = "github.com/semel/semel"
	run := func(dir string, env []string, program string, args ...string) string {
		return strings.TrimSpace(testenv.Run(t, process.Options{Path: program, Args: args, Dir: dir, Env: env}))
	}
	checkout, err := filepath.Abs("../../..")
	testenv.Must(t, err)

	// The repository has the checkout's history, and then its files as they are now.
	repository := t.TempDir()
	run(checkout, nil, "git", "clone", "--quiet", "--bare", "--shared", "--single-branch", ".", repository)
	git := []string{"GIT_DIR=" + repository, "GIT_WORK_TREE=" + checkout}
	for _, args := range []string{"add -A", "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --allow-empty -qm Now", "branch now"} {
		run(checkout, git, "git", strings.Fields(args)...)
	}
	// A cache of its own keeps that commit out of the real one, which still serves the dependencies.
	env := []string{
		"GOMODCACHE=" + t.TempDir(),
		"GOPROXY=file://" + run("", nil, "go", "env", "GOMODCACHE") + "/cache/download," + run("", nil, "go", "env", "GOPROXY"),
		"GOPRIVATE=" + module, "GOWORK=off", "GOFLAGS=-modcacherw -buildvcs=false", "GIT_ALLOW_PROTOCOL=file",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
	}
	var home string
	for _, pkg := range []string{module + "/eino", module + "/examples/sdks/collections"} {
		home = t.TempDir()
		run(home, env, "go", "mod", "init", "newcomer")
		run(home, env, "go", "get", pkg+"@now")
		// From the real cache, the other dependencies need not be compiled again.
		fetched := run(home, env, "go", "list", "-m", "-f", "-replace={{.Path}}={{.Dir}}", module+"...")
		run(home, env, "go", append([]string{"mod", "edit"}, strings.Split(fetched, "\n")...)...)
		run(home, []string{"GOWORK=off"}, "go", "build", "-buildvcs=false", "-ldflags=-w", pkg)
	}
	_, err = os.Stat(filepath.Join(home, "collections"))
	testenv.Must(t, err)
}
