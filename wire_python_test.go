//go:build surroundings

package semel_test

import (
	"os/exec"
	"strings"
	"testing"
)

func TestWireVectorsInPython(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "python3", "testdata/wire.py", "docs/wire.md").CombinedOutput()
	if err != nil || !strings.HasSuffix(strings.TrimSpace(string(out)), " vectors") {
		t.Fatalf("%v: %s", err, out)
	}
}
