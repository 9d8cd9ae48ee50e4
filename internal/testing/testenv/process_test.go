package testenv_test

import (
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestBuildCompilesAProgramOnce(t *testing.T) {
	t.Parallel()
	path := testenv.Build(t, "./testdata/greet")
	if again := testenv.Build(t, "./testdata/greet"); again != path {
		t.Errorf("built at %s and again at %s", path, again)
	}
	p := testenv.Start(t, process.Options{Path: path})
	if code := testenv.Wait(t, p); code != 0 || p.Output() != "hello" {
		t.Errorf("exit code %d, output %q", code, p.Output())
	}
}
