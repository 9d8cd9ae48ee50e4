//go:build unix

package process_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func shell(t *testing.T, script string, opts process.Options) *process.Process {
	t.Helper()
	opts.Path, opts.Args = "sh", []string{"-c", script}
	return testenv.Start(t, opts)
}

func awaitOutput(t *testing.T, p *process.Process, text string) {
	t.Helper()
	testenv.Eventually(t, "the output "+text, func() bool { return strings.Contains(p.Output(), text) })
}

func TestExitCodeAndOutput(t *testing.T) {
	t.Parallel()
	var tee strings.Builder
	p := shell(t, `cat; printf %s "$HOME" >&2; exit 3`,
		process.Options{Env: []string{"HOME=err"}, Stdin: strings.NewReader("out"), Tee: &tee})
	if code := testenv.Wait(t, p); code != 3 {
		t.Errorf("exit code %d", code)
	}
	if p.Stdout() != "out" || p.Stderr() != "err" || len(p.Output()) != 6 || tee.String() != p.Output() {
		t.Errorf("stdout %q, stderr %q, both %q, tee %q", p.Stdout(), p.Stderr(), p.Output(), tee.String())
	}
	if err := p.Signal(syscall.SIGTERM); !errors.Is(err, os.ErrProcessDone) {
		t.Errorf("a signal after the exit gave %v", err)
	}
}

func TestLongOutputKeepsItsEnd(t *testing.T) {
	t.Parallel()
	p := shell(t, `head -c 20000000 /dev/zero; printf end`, process.Options{})
	testenv.Wait(t, p)
	if out := p.Output(); len(out) < 4<<20 || len(out) > 8<<20 || !strings.HasSuffix(out, "end") {
		t.Fatalf("kept %d bytes", len(out))
	}
}

func TestStopAsksFirstAndKillsWhenTimeIsUp(t *testing.T) {
	t.Parallel()
	p := shell(t, `trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done`, process.Options{})
	awaitOutput(t, p, "ready")
	if group, err := syscall.Getpgid(p.PID()); err != nil || group != p.PID() {
		t.Errorf("process %d is in group %d (%v)", p.PID(), group, err)
	}
	if err := errors.Join(p.Freeze(), p.Thaw()); err != nil {
		t.Fatal(err)
	}
	if code, err := p.Stop(t.Context()); code != 7 || err != nil {
		t.Errorf("got %d, %v", code, err)
	}

	frozen := shell(t, `trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done`, process.Options{})
	awaitOutput(t, frozen, "ready")
	if err := frozen.Freeze(); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := frozen.Stop(ctx); !errors.Is(err, context.DeadlineExceeded) || !frozen.Exited() {
		t.Errorf("got %v; exited: %v", err, frozen.Exited())
	}
	if code := testenv.Wait(t, frozen); code != -1 {
		t.Errorf("a killed process has exit code %d", code)
	}
}

func TestAMissingProgramIsAnError(t *testing.T) {
	t.Parallel()
	if _, err := process.Start(process.Options{Path: "./missing"}); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("got %v", err)
	}
}
