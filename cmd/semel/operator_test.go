package main

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/parkedcases"
)

// opShell runs commands against a lab.
type opShell struct {
	*parkedcases.Lab
	t *testing.T
}

func newOpShell(t *testing.T) opShell {
	t.Parallel()
	return opShell{parkedcases.New(t), t}
}

// typed runs a command with some input, requires a status, and returns both outputs.
func (o opShell) typed(input string, status int, args ...string) (stdout, stderr string) {
	o.t.Helper()
	return o.fed(strings.NewReader(input), status, args...)
}

// lateYes answers a question with yes, once it has made a change.
type lateYes func()

func (change lateYes) Read(p []byte) (int, error) {
	change()
	return copy(p, "y\n"), io.EOF
}

// confirmAfter runs a command, and makes a change between its preview and the yes.
func (o opShell) confirmAfter(change func(), status int, args ...string) string {
	o.t.Helper()
	stdout, stderr := o.fed(lateYes(change), status, args...)
	return stdout + stderr
}

func (o opShell) fed(input io.Reader, status int, args ...string) (stdout, stderr string) {
	o.t.Helper()
	var out, errs bytes.Buffer
	servers := []string{"--database-url", o.DatabaseURL, "--nats-url", o.NATS.URL()}
	if got := run(o.t.Context(), slices.Concat(servers, args), input, &out, &errs); got != status {
		o.t.Fatalf("semel %q exited with %d, want %d:\n%s%s", args, got, status, &out, &errs)
	}
	return out.String(), errs.String()
}

func (o opShell) semel(status int, args ...string) string {
	o.t.Helper()
	stdout, stderr := o.typed("", status, args...)
	return stdout + stderr
}

func opJSON[T any](o opShell, status int, args ...string) (value T) {
	o.t.Helper()
	stdout, _ := o.typed("", status, append(args, "--json")...)
	if err := json.Unmarshal([]byte(stdout), &value); err != nil {
		o.t.Fatalf("semel %q: %v:\n%s", args, err, stdout)
	}
	return value
}

func (o opShell) says(output string, phrases ...string) {
	o.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(output, phrase) {
			o.t.Errorf("the output lacks %q:\n%s", phrase, output)
		}
	}
}
