// Package process runs child processes that are meant to be killed, frozen and
// inspected, for the demo and the tests.
package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"sync"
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
	// Dir is the working directory. Default: ours.
	Dir string
	// Stdin is the standard input. Default: empty.
	Stdin io.Reader
	// Tee, if set, also gets both output streams as they are written.
	Tee io.Writer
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
	p.cmd.Env = append(os.Environ(), opts.Env...)
	p.cmd.Dir, p.cmd.Stdin = opts.Dir, opts.Stdin
	p.cmd.Stdout, p.cmd.Stderr = capture{p, &p.stdout}, capture{p, &p.stderr}
	p.cmd.SysProcAttr = attributes()
	p.cmd.WaitDelay = 10 * time.Second // A grandchild may hold the output open.

	started := make(chan error)
	go p.supervise(started)
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", opts.Path, err)
	}
	return p, nil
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
