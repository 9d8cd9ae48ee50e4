//go:build unix

package process_test

import (
	"context"
	"errors"
	"io"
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

func TestRunGivesTheOutputOrTheComplaint(t *testing.T) {
	t.Setenv("HIDDEN_ONE", "ours")
	opts := process.Options{Path: "sh", Args: []string{"-c", `printf %s "$HIDDEN_ONE$HIDDEN_TWO"`}, Hide: "HIDDEN", Env: []string{"HIDDEN_TWO=given"}}
	if output, err := process.Run(t.Context(), opts); output != "given" || err != nil {
		t.Errorf("got %q, %v", output, err)
	}
	opts.Args[1] = `echo broken >&2; exit 3`
	if _, err := process.Run(t.Context(), opts); err == nil || err.Error() != "sh: exit status 3: broken" {
		t.Errorf("got %v", err)
	}
}

func TestACancelledRunEndsTheProgramsChildren(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	output, tee := io.Pipe()
	said := make(chan []byte)
	go func() {
		_, _ = output.Read(make([]byte, 1))
		cancel()
		rest, _ := io.ReadAll(output)
		said <- rest
	}()
	const script = `(trap 'echo asked; exit' TERM; echo; while :; do sleep 0.05; done) & wait`
	_, err := process.Run(ctx, process.Options{Path: "sh", Args: []string{"-c", script}, Tee: tee})
	_ = tee.Close()
	if rest := string(<-said); !errors.Is(err, context.Canceled) || !strings.Contains(rest, "asked") {
		t.Errorf("got %v, and the child said %q", err, rest)
	}
}

func TestAnUncleanEndIsAnErrorThatQuotesTheOutput(t *testing.T) {
	t.Parallel()
	p := shell(t, `trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done`, process.Options{})
	awaitOutput(t, p, "ready")
	testenv.Must(t, p.Alive())
	for _, err := range []error{p.Drain(t.Context()), p.Alive()} {
		if err == nil || !strings.Contains(err.Error(), "exit status 7:\nready") {
			t.Errorf("got %v", err)
		}
	}
}

func TestAMissingProgramIsAnError(t *testing.T) {
	t.Parallel()
	if _, err := process.Start(process.Options{Path: "./missing"}); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("got %v", err)
	}
}
