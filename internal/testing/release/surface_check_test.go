//go:build deployment

package release_test

import (
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/spf13/cobra"
)

// wantEachNeedsItsName requires that exactly these breaks were found, that a changelog
// which names them all passes, and that one which leaves any out fails.
func wantEachNeedsItsName(t *testing.T, found breaks, names ...string) {
	t.Helper()
	if got := slices.Sorted(maps.Keys(found)); !slices.Equal(got, slices.Sorted(slices.Values(names))) {
		t.Fatalf("found %q, want %q", got, names)
	}
	changelog := func(next []string) string {
		return "# Changelog\n\n## Unreleased\n\n### Changed\n\n`" + strings.Join(next, "`, `") + "`\n\n## Earlier\n\n`" + strings.Join(names, "`, `") + "`\n"
	}
	if complaints := found.unnamed(changelog(names)); len(complaints) > 0 {
		t.Errorf("with every name: %q", complaints)
	}
	for i, name := range names {
		// A longer name is another's, and an earlier release's entry is about another change.
		others := slices.Concat(names[:i], names[i+1:], []string{name + "s"})
		if complaints := found.unnamed(changelog(others)); len(complaints) != 1 || !strings.HasPrefix(complaints[0], "`"+name+"`") {
			t.Errorf("without %s: %q", name, complaints)
		}
	}
}

func tree(files map[string]string) fstest.MapFS {
	tree := fstest.MapFS{}
	for path, content := range files {
		tree[path] = &fstest.MapFile{Data: []byte(content)}
	}
	return tree
}

func TestTheChangelogMustNameABreakInTheAPI(t *testing.T) {
	t.Parallel()
	source := func(files map[string]string) string {
		dir := t.TempDir()
		files["go.mod"] = "module " + module + "\n\ngo 1.24\n"
		must(t, os.CopyFS(dir, tree(files)))
		return dir
	}
	old := source(map[string]string{
		"a.go": "package semel; func Gone() {}; func Kept() {}",
		"consumer/a.go": `package consumer; type Config struct{ Gone, Kept int }; type Worker struct{}; func (*Worker) Run() {}
			type Task[T any] struct{}; func (*Task[T]) Emit() {}`,
		"dedupe/httpkey/a.go": "package httpkey; func New() {}",
		"gone/a.go":           "package gone",
		"internal/a/a.go":     "package a; func Gone() {}",
		"cmd/a/a.go":          "package main; func Gone() {}; func main() {}",
		"examples/gone/a.go":  "package main; func main() {}",
	})
	current := source(map[string]string{
		"a.go": "package semel; func Kept() {}; func Added() {}",
		"consumer/a.go": `package consumer; type Config struct{ Kept, Added int }; type Worker struct{}; func (*Worker) Run(int) {}
			type Task[T any] struct{}`,
		"dedupe/httpkey/a.go": "package httpkey; func New(int) {}",
		"internal/a/a.go":     "package a",
		"cmd/a/a.go":          "package main; func main() {}",
	})
	wantEachNeedsItsName(t, apiBreaks(t, old, current),
		"semel.Gone", "consumer.Config.Gone", "consumer.Worker.Run", "consumer.Task.Emit", "dedupe/httpkey.New", "gone")
	wantEachNeedsItsName(t, apiBreaks(t, old, old))
}

func TestTheChangelogMustNameALostCommandOrFlag(t *testing.T) {
	t.Parallel()
	add := func(parent *cobra.Command, name string) *cobra.Command {
		command := &cobra.Command{Use: name, Short: "Does it", Run: func(*cobra.Command, []string) {}}
		parent.AddCommand(command)
		return command
	}
	uses := func(define func(root *cobra.Command)) map[use]bool {
		return usesOf(func(args ...string) string {
			var output strings.Builder
			root := &cobra.Command{Use: "semel"}
			define(root)
			root.SetOut(&output)
			root.SetArgs(append(args, "--help"))
			must(t, root.Execute())
			return output.String()
		})
	}
	was := uses(func(root *cobra.Command) {
		root.PersistentFlags().String("schema", "", "The schema")
		add(add(root, "gone"), "below").Flags().Bool("all", false, "All")
		list := add(root, "list")
		add(list, "audit")
		flags := add(list, "tasks").Flags()
		flags.String("gone", "", "Gone")
		flags.Bool("json", false, "As JSON")
		flags.BoolP("yes", "y", false, "Do not ask")
	})
	is := uses(func(root *cobra.Command) {
		add(root, "added")
		flags := add(add(root, "list"), "tasks").Flags()
		flags.String("added", "", "Added")
		flags.String("json", "", "As JSON")
		flags.Bool("yes", false, "Do not ask")
	})
	wantEachNeedsItsName(t, commandBreaks(was, is),
		"semel --schema", "semel gone", "semel list audit", "semel list tasks --gone", "semel list tasks --json", "semel list tasks -y")
	wantEachNeedsItsName(t, commandBreaks(was, was))
}

func TestAnEditedMigrationIsFound(t *testing.T) {
	t.Parallel()
	const dir = "migrations/sql/"
	released := tree(map[string]string{dir + "001_kept.sql": "a", dir + "002_edited.sql": "b", dir + "002_gone.sql": "c"})
	current := tree(map[string]string{dir + "001_kept.sql": "a", dir + "002_edited.sql": "b ", dir + "002_slipped_in.sql": "d", dir + "003_new.sql": "e"})
	want := []string{"002_edited.sql", "002_gone.sql", "002_slipped_in.sql"}
	if got := editedMigrations(t, released, current); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
