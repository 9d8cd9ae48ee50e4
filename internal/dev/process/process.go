// Package process starts the child processes of the throwaway servers, the demo,
// the benchmark and the tests, so that they can be killed, frozen and inspected.
package process

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// maxOutput is how much of a process's latest output is kept, per stream.
const maxOutput = 4 << 20

// Options describes a process.
type Options struct {
	Path string
	Args []string
	// Env holds NAME=value pairs that add to, and win over, our own environment.
	Env []string
	// Hide, if set, withholds those of our variables whose names start with it.
	Hide string
	// Dir is the working directory. Default: ours.
	Dir string
	// Stdin is the standard input. Default: empty.
	Stdin io.Reader
	// Tee, if set, also gets both output streams as they are written.
	Tee io.Writer
	// Log, if set, gets both output streams in place of Output and Tee. The
	// process writes to it directly, and so does not wait for us when we are frozen.
	Log *os.File
	// User runs the process. Default: ours.
	User *User
	// Orphaned is the signal that Linux sends it when we die. Default: SIGKILL.
	Orphaned syscall.Signal
}

func (o Options) environment() []string {
	hidden := func(variable string) bool { return o.Hide != "" && strings.HasPrefix(variable, o.Hide) }
	return append(slices.DeleteFunc(os.Environ(), hidden), o.Env...)
}

// Process is a started process. It has its own process group, so Ctrl-C does
// not reach it, and on Linux it dies with us. It is safe for concurrent use.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}

	mu                   sync.Mutex
	stdout, stderr, both []byte
	tee                  io.Writer
}

// Start starts a process.
func Start(opts Options) (*Process, error) {
	p := &Process{cmd: exec.Command(opts.Path, opts.Args...), done: make(chan struct{}), tee: opts.Tee}
	p.cmd.Env, p.cmd.Dir, p.cmd.Stdin = opts.environment(), opts.Dir, opts.Stdin
	p.cmd.Stdout, p.cmd.Stderr = capture{p, &p.stdout}, capture{p, &p.stderr}
	if opts.Log != nil {
		p.cmd.Stdout, p.cmd.Stderr = opts.Log, opts.Log
	}
	p.cmd.SysProcAttr = attributes(opts.User, cmp.Or(opts.Orphaned, syscall.SIGKILL))
	p.cmd.WaitDelay = 10 * time.Second // A grandchild may hold the output open.

	started := make(chan error)
	go p.supervise(started)
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", opts.Path, err)
	}
	return p, nil
}

// Run runs a program to its end, and returns its standard output. If ctx ends
// first, so do the program and its children.
func Run(ctx context.Context, opts Options) (string, error) {
	p, err := Start(opts)
	if err != nil {
		return "", err
	}
	code, err := p.Wait(ctx)
	if err != nil {
		// Asked first, so that they can free what would outlive them, such as shared memory.
		p.signalGroup(terminate)
		select {
		case <-p.done:
		case <-time.After(5 * time.Second):
			p.signalGroup(syscall.SIGKILL)
			<-p.done
		}
		return "", err
	}
	if code != 0 {
		return p.Stdout(), fmt.Errorf("%s: %s: %s", filepath.Base(opts.Path), p.cmd.ProcessState, strings.TrimSpace(p.Stderr()))
	}
	return p.Stdout(), nil
}

// supervise stays on one thread, since Linux takes the end of the thread that
// started a process for the death of its parent.
func (p *Process) supervise(started chan<- error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer close(p.done)
	started <- p.cmd.Start()
	_ = p.cmd.Wait() // The outcome is in ProcessState.
}

// PID is the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal. It returns os.ErrProcessDone after the exit.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Kill ends the process at once, if it still runs, and waits until it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// Stop asks the process to end, with SIGTERM, and returns its exit code. If ctx
// ends first it kills the process. Windows cannot ask, so there it always kills.
func (p *Process) Stop(ctx context.Context) (int, error) {
	if err := p.Signal(terminate); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return -1, err
	}
	defer p.Kill()
	return p.Wait(ctx)
}

// Drain is Stop for a process that has to exit with status 0.
func (p *Process) Drain(ctx context.Context) error {
	code, err := p.Stop(ctx)
	if err == nil && code != 0 {
		return p.ended("did not drain")
	}
	return err
}

// Alive fails if the process has exited, and quotes its output.
func (p *Process) Alive() error {
	if p.Exited() {
		return p.ended("ended by itself")
	}
	return nil
}

func (p *Process) ended(how string) error {
	return fmt.Errorf("%s (pid %d) %s, with %s:\n%s", filepath.Base(p.cmd.Path), p.PID(), how, p.cmd.ProcessState, p.Tail(100))
}

// Wait returns the exit code, which is -1 if a signal ended the process. It
// fails only if ctx ends first.
func (p *Process) Wait(ctx context.Context) (int, error) {
	select {
	case <-p.done:
	case <-ctx.Done():
		if !p.Exited() {
			return -1, fmt.Errorf("wait for %s: %w", p.cmd.Path, ctx.Err())
		}
	}
	return p.cmd.ProcessState.ExitCode(), nil
}

// Done is closed when the process has exited and its output is complete.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether Done is closed.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Output is what the process has written so far, on both streams. Of a longer
// output at least the last 4 MiB are kept.
func (p *Process) Output() string { return p.read(&p.both) }

// Tail is the last lines of Output.
func (p *Process) Tail(lines int) string {
	all := strings.Split(strings.TrimSpace(p.Output()), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

// Stdout is the part of Output that went to standard output.
func (p *Process) Stdout() string { return p.read(&p.stdout) }

// Stderr is the part of Output that went to standard error.
func (p *Process) Stderr() string { return p.read(&p.stderr) }

func (p *Process) read(stream *[]byte) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return string(*stream)
}

type capture struct {
	process *Process
	stream  *[]byte
}

func (c capture) Write(data []byte) (int, error) {
	p := c.process
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, kept := range []*[]byte{c.stream, &p.both} {
		if *kept = append(*kept, data...); len(*kept) > 2*maxOutput {
			*kept = append((*kept)[:0], (*kept)[len(*kept)-maxOutput:]...)
		}
	}
	if p.tee != nil {
		_, _ = p.tee.Write(data) // A broken tee must not break the process's pipe.
	}
	return len(data), nil
}
