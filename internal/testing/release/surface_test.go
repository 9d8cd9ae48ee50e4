//go:build deployment

package release_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// aboutAProgram is a line of apidiff's on a main package, which nobody can import.
var aboutAProgram = regexp.MustCompile(`(?m)^- (\.|package ` + regexp.QuoteMeta(module) + `)/(cmd|examples)/.*$`)

func compareAPI(t *testing.T, source string) {
	before, after := filepath.Join(t.TempDir(), "before"), filepath.Join(t.TempDir(), "after")
	run(t, source, nil, "apidiff", "-m", "-w", before, module)
	run(t, checkout, nil, "apidiff", "-m", "-w", after, module)
	// apidiff exits with 0 whatever it finds, and lists the internal packages on standard error.
	report, err := exec.Command("apidiff", "-m", "-incompatible", before, after).Output()
	must(t, err)
	report = aboutAProgram.ReplaceAll(report, nil)
	if len(bytes.TrimSpace(report)) > 0 {
		t.Errorf("programs written against the release would not compile:\n%s", report)
	}
}

var (
	helpCommands = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
	// A flag with its short form, and the first letter of its value's name if it takes one.
	helpFlag = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--?[a-z][\w-]*)( \S)?`)
)

// flagsIn lists the ways in which a help text lets flags be written.
func flagsIn(help string) (flags []string) {
	_, help, _ = strings.Cut(help, "Usage")
	for _, match := range helpFlag.FindAllStringSubmatch(help, -1) {
		for _, name := range match[1:3] {
			switch {
			case name == "":
			case match[3] == "":
				flags = append(flags, name)
			default:
				flags = append(flags, name+" VALUE")
			}
		}
	}
	return flags
}

func compareCommands(t *testing.T, old, current programs) {
	commands, flags := [][]string{{"semel"}, {"orders"}, {"booking"}}, 0
	for i := 0; i < len(commands); i++ {
		command := commands[i]
		name, args := strings.Join(command, " "), slices.Concat(command[1:], []string{"--help"})
		was, is := run(t, "", nil, old.path(command[0]), args...), run(t, "", nil, current.path(command[0]), args...)
		// Cobra answers for an unknown subcommand with its parent's help.
		if len(command) > 1 && !strings.Contains(is, "Usage:\n  "+name) {
			t.Errorf("the command %s is gone", name)
		}
		for _, flag := range flagsIn(was) {
			flags++
			if !slices.Contains(flagsIn(is), flag) {
				t.Errorf("%s no longer takes %s", name, flag)
			}
		}
		if listed := helpCommands.FindStringSubmatch(was); listed != nil {
			for line := range strings.Lines(listed[1]) {
				commands = append(commands, slices.Concat(command, strings.Fields(line)[:1]))
			}
		}
	}
	if len(commands) < 20 || flags < 200 {
		t.Errorf("only %d commands and %d flags were found in the release's help", len(commands), flags)
	}
}

func compareMigrations(t *testing.T, source string) {
	const dir = "migrations/sql"
	files, err := os.ReadDir(filepath.Join(source, dir))
	must(t, err)
	for _, file := range files {
		was, err := os.ReadFile(filepath.Join(source, dir, file.Name()))
		must(t, err)
		is, err := os.ReadFile(filepath.Join(checkout, dir, file.Name()))
		must(t, err)
		if !bytes.Equal(was, is) {
			t.Errorf("the released migration %s was edited", file.Name())
		}
	}
}
