package devservers

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"
)

// child is a started process.
type child struct {
	pid     int
	process *os.Process
	done    chan struct{}
	err     error // valid once done is closed
}

func startChild(cmd *exec.Cmd) (*child, error) {
	c := &child{done: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(c.done)
		// Linux signals the child when the thread that started it ends, so the
		// thread is kept for as long as the child runs.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			c.err = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	c.pid, c.process = cmd.Process.Pid, cmd.Process
	return c, nil
}

func (c *child) running() bool {
	if c == nil {
		return false
	}
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

// run runs a command to its end, or ends it and its children along with ctx.
func run(ctx context.Context, cmd *exec.Cmd) error {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	c, err := startChild(cmd)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		c.interrupt()
		select {
		case <-c.done:
		case <-time.After(5 * time.Second):
			c.kill()
		}
		return ctx.Err()
	case <-c.done:
	}
	if c.err != nil {
		return fmt.Errorf("%s: %w: %s", filepath.Base(cmd.Path), c.err, lastLines(output.Bytes()))
	}
	return nil
}

func lastLines(output []byte) string {
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	return strings.Join(lines[max(0, len(lines)-5):], "\n")
}
