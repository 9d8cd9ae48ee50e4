//go:build deployment

package semel_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestWireVectorsInPython(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "python3", "testdata/wire.py", "docs/wire.md").CombinedOutput()
	if err != nil || !strings.HasSuffix(strings.TrimSpace(string(out)), " vectors") {
		t.Fatalf("%v: %s", err, out)
	}
}

func TestPythonProducer(t *testing.T) {
	env := testenv.New(t, func(o *devservers.Options) { o.NATS.Token = "secret" }) // As semel dev has.
	env.Stream("TASKS", "tasks.>")
	page, err := os.ReadFile("docs/wire.md")
	if err != nil {
		t.Fatal(err)
	}
	var program string
	for _, block := range regexp.MustCompile("(?s)```python\n(.*?)```").FindAllSubmatch(page, -1) {
		program += string(block[1])
	}
	python := exec.CommandContext(t.Context(), "python3", "-c", program)
	python.Env = append(os.Environ(), env.Environ()...)
	if out, err := python.CombinedOutput(); err != nil || !strings.Contains(string(out), `"stream":"TASKS"`) {
		t.Fatalf("%v: %s", err, out)
	}
	for _, m := range env.Messages("TASKS") {
		if id, err := semel.FromHeader(m.Header); err != nil || id.Key != semel.DeriveKey("place-order", "o1") {
			t.Errorf("the task has the identity %+v (%v)", id, err)
		}
	}
}
