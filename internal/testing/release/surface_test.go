//go:build deployment

package release_test

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// breaks has the incompatible changes between two versions. Each is under the name that
// the changelog must give in backticks, such as consumer.Config.Lease, consumer.Worker.Run,
// semel list tasks, or semel proxy --listen.
type breaks map[string]string

// unnamed lists the breaks that the changelog's first section, the next release's, does not name.
func (b breaks) unnamed(changelog string) (complaints []string) {
	_, next, _ := strings.Cut(changelog, "\n## ")
	next, _, _ = strings.Cut(next, "\n## ")
	for _, name := range slices.Sorted(maps.Keys(b)) {
		if !strings.Contains(next, "`"+name+"`") {
			complaints = append(complaints, fmt.Sprintf("`%s`: %s", name, b[name]))
		}
	}
	return complaints
}

func checkChangelog(t *testing.T, old, current programs) {
	helpOf := func(p programs) help {
		return func(args ...string) string { return run(t, "", p.semel, append(args, "--help")...) }
	}
	was := usesOf(helpOf(old))
	if len(was) < 200 {
		t.Errorf("only %d commands and flags were found in the release's help", len(was))
	}
	found := commandBreaks(was, usesOf(helpOf(current)))
	maps.Copy(found, apiBreaks(t, old.source, current.source))
	for _, complaint := range found.unnamed(readFile(t, checkout, "CHANGELOG.md")) {
		t.Errorf("an incompatible change is not in CHANGELOG.md; take it back, or name it there with what users must do: %s", complaint)
	}
}

var (
	// apiChange is a line of apidiff's. It names a package by its path from the module's root.
	apiChange = regexp.MustCompile(`^- (?:package ` + regexp.QuoteMeta(module) + `/(\S+)|(\./)?(.+?)): (.*)`)
	// Nobody can import a main package.
	inAProgram = regexp.MustCompile(`^(cmd|examples)/`)
	receiver   = strings.NewReplacer("(*", "", ")", "")
	typeParams = regexp.MustCompile(`\[.*?\]`)
)

func apiBreaks(t *testing.T, oldSource, newSource string) breaks {
	before, after := filepath.Join(t.TempDir(), "before"), filepath.Join(t.TempDir(), "after")
	// It compiles the packages. With the flag of the release's build, it finds them in the cache.
	run(t, oldSource, "env", "GOFLAGS=-trimpath -buildvcs=false", "apidiff", "-m", "-w", before, module)
	run(t, newSource, "apidiff", "-m", "-w", after, module)
	found := breaks{}
	// apidiff exits with 0 whatever it finds.
	for line := range strings.Lines(run(t, "", "apidiff", "-m", "-incompatible", before, after)) {
		match := apiChange.FindStringSubmatch(line)
		if match == nil {
			t.Fatalf("apidiff printed a line that is not understood: %s", line)
		}
		name := match[1] + match[3]
		if inRoot := match[1]+match[2] == ""; inRoot {
			name = "semel." + name
		}
		if !inAProgram.MatchString(name) {
			name, _, _ = strings.Cut(typeParams.ReplaceAllString(receiver.Replace(name), ""), ",")
			found[name] = match[4]
		}
	}
	return found
}

// help returns the help of a subcommand of semel.
type help func(args ...string) string

// A use is a command, or one of its flags in either form.
type use struct {
	command, flag string
	takesValue    bool
}

var (
	// A flag with its short form, and the first letter of its value's name if it takes one.
	helpFlag = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[a-z][\w-]*)( \S)?`)
	listed   = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
)

func usesOf(help help, args ...string) map[use]bool {
	command := strings.Join(append([]string{"semel"}, args...), " ")
	uses := map[use]bool{{command: command}: true}
	_, usage, _ := strings.Cut(help(args...), "Usage:")
	for _, match := range helpFlag.FindAllStringSubmatch(usage, -1) {
		for _, flag := range match[1:3] {
			if flag != "" {
				uses[use{command, flag, match[3] != ""}] = true
			}
		}
	}
	if commands := listed.FindStringSubmatch(usage); commands != nil {
		for line := range strings.Lines(commands[1]) {
			maps.Copy(uses, usesOf(help, slices.Concat(args, strings.Fields(line)[:1])...))
		}
	}
	return uses
}

// commandBreaks leaves out what goes with a command, and a flag that goes with its parent's.
func commandBreaks(was, is map[use]bool) breaks {
	lost := func(u use) bool { return was[u] && !is[u] }
	found := breaks{}
	for u := range was {
		inParent := u
		inParent.command = u.command[:max(strings.LastIndex(u.command, " "), 0)]
		switch {
		case !lost(u), lost(inParent):
		case u.flag == "":
			found[u.command] = "the command is gone"
		case !lost(use{command: u.command}):
			found[u.command+" "+u.flag] = "the flag is gone, or has changed in whether it takes a value"
		}
	}
	return found
}

// editedMigrations lists the released migrations that are changed or gone, and the files
// that were added to a released version. No changelog excuses those.
func editedMigrations(t *testing.T, released, current fs.FS) (edited []string) {
	was, is := migrationsIn(t, released), migrationsIn(t, current)
	newest, _, _ := strings.Cut(slices.Max(slices.Collect(maps.Keys(was))), "_")
	for name, sql := range was {
		if is[name] != sql {
			edited = append(edited, name)
		}
	}
	for name := range is {
		version, _, _ := strings.Cut(name, "_")
		if _, known := was[name]; !known && version <= newest {
			edited = append(edited, name)
		}
	}
	slices.Sort(edited)
	return edited
}

func migrationsIn(t *testing.T, source fs.FS) map[string]string {
	paths, err := fs.Glob(source, "migrations/sql/*.sql")
	must(t, err)
	files := map[string]string{}
	for _, path := range paths {
		sql, err := fs.ReadFile(source, path)
		must(t, err)
		files[filepath.Base(path)] = string(sql)
	}
	return files
}

func compareMigrations(t *testing.T, released string) {
	for _, name := range editedMigrations(t, os.DirFS(released), os.DirFS(checkout)) {
		t.Errorf("%s changes a released version of the schema; put the change in a new version", name)
	}
}
