package gateway

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

const (
	// stopGrace is how long a process gets after its input is closed, and again after SIGTERM.
	stopGrace = 5 * time.Second
	// lingerFor is how long the output of a process that has exited may stay
	// silent and open, as it does if the process has left a child behind.
	lingerFor = time.Second
)

// process is one run of a server's command.
type process struct {
	server *server
	cmd    *exec.Cmd
	// reaped is closed when the process has ended, and exited when its output has been read too.
	reaped, exited chan struct{}
	stopping       atomic.Bool

	writing sync.Mutex
	in      *os.File

	mu sync.Mutex
	// failure is why no more responses will come.
	failure error
	// The requests that wait for a response, by id: the gateway's and the client's.
	own    map[string]chan object
	passed map[string]json.RawMessage
}

func startProcess(s *server) (*process, error) {
	theirIn, in, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirIn.Close()
	out, theirOut, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, in.Close())
	}
	defer theirOut.Close()
	cmd := exec.Command(s.command[0], s.command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = theirIn, theirOut, forgiving{s.stderr}, lingerFor
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, in.Close(), out.Close())
	}
	p := &process{
		server: s, cmd: cmd, in: in, reaped: make(chan struct{}), exited: make(chan struct{}),
		own: map[string]chan object{}, passed: map[string]json.RawMessage{},
	}
	go func() {
		_ = cmd.Wait() // ProcessState says the same.
		close(p.reaped)
		_ = out.SetReadDeadline(time.Now().Add(lingerFor))
	}()
	go p.watch(out)
	return p, nil
}

// forgiving keeps a server alive, in the middle of a call, after the reader of its log has gone.
type forgiving struct{ io.Writer }

func (w forgiving) Write(b []byte) (int, error) {
	_, _ = w.Writer.Write(b)
	return len(b), nil
}

// watch reads the process's output to its end, and then fails all that waits.
func (p *process) watch(out *os.File) {
	defer close(p.exited)
	defer out.Close()
	var err error
	for reader := bufio.NewReaderSize(out, 64<<10); err == nil; {
		if closed(p.reaped) {
			_ = out.SetReadDeadline(time.Now().Add(lingerFor))
		}
		var line []byte
		line, err = readLine(reader)
		p.dispatch(bytes.TrimSpace(canon.TrimBOM(line)))
	}
	p.mu.Lock()
	p.failure = errExited
	p.mu.Unlock()
	p.kill()
	_ = p.in.Close()
	failure := fmt.Errorf("%w (%s)", errExited, p.cmd.ProcessState)
	if errors.Is(err, errTooLarge) {
		// Nobody can tell which request that message answered.
		failure = fmt.Errorf("the server was stopped, because %w", err)
	}

	p.mu.Lock()
	passed := p.passed
	p.failure, p.passed = failure, nil
	p.mu.Unlock()
	for _, id := range passed {
		p.server.fail(id, failure)
	}
	p.server.changed()
	switch {
	case p.stopping.Load():
	case !p.server.spoke.Load():
		p.server.unusable(failure)
	default:
		p.server.logger.Warn("semel: the server will be started again for the next request", "error", failure)
	}
}

func (p *process) dispatch(line []byte) {
	if len(line) == 0 {
		return
	}
	message := parse(line)
	if !isProtocol(message, line) {
		_, _ = p.server.stderr.Write(append(line, '\n'))
		return
	}
	p.server.spoke.Store(true)
	if message.method() == methodListChanged {
		p.server.changed()
	}
	if id := idOf(message["id"]); message.isResponse() && !p.release(id) && strings.HasPrefix(id, `"`+ownPrefix) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if waiting := p.own[id]; waiting != nil {
			waiting <- message
			delete(p.own, id)
		}
		return
	}
	p.server.toClient(line)
}

// isProtocol is false for what a server prints by mistake, such as its log.
func isProtocol(message object, line []byte) bool {
	if message != nil {
		return message.has("jsonrpc")
	}
	var batch []object
	return json.Unmarshal(line, &batch) == nil && len(batch) > 0 && batch[0].has("jsonrpc")
}

// exchange sends a request under an id of the gateway's own, since a client that
// has given up may use its id again.
func (p *process) exchange(ctx context.Context, request object) (object, error) {
	id, reply := ownID(), make(chan object, 1)
	p.mu.Lock()
	p.own[string(id)] = reply
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.own, string(id))
	}()
	if err := p.write(ctx, encode(request.with("id", id))); err != nil {
		return nil, err
	}
	select {
	case response := <-reply:
		return response, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-p.exited:
	}
	if len(reply) > 0 {
		return <-reply, nil
	}
	return nil, p.failure
}

// pass sends a client's request, and sees to it that it is answered.
func (p *process) pass(id json.RawMessage, line []byte) {
	p.mu.Lock()
	failure := p.failure
	if failure == nil && id != nil {
		p.passed[idOf(id)] = id
	}
	p.mu.Unlock()
	if failure != nil {
		p.server.fail(id, failure)
		return
	}
	_ = p.write(context.Background(), line) // A failure ends the process, and watch then answers.
}

func (p *process) release(id string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, found := p.passed[id]
	delete(p.passed, id)
	return found
}

// write ends a process that does not take the line, since half a line would
// spoil the next. Its error is definite if the message cannot have been read whole.
func (p *process) write(ctx context.Context, line []byte) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	// A restart or another write may have outlasted a call's timeout, after which a lookup is believed.
	if ctx.Err() != nil {
		return semel.Definite(context.Cause(ctx))
	}
	_ = p.in.SetWriteDeadline(time.Now().Add(defaultTimeout)) // Not every system's pipes have deadlines.
	n, err := p.in.Write(append(line, '\n'))
	if err == nil {
		return nil
	}
	p.kill()
	err = fmt.Errorf("the server does not read its input: %w", err)
	if n < len(line) {
		return semel.Definite(err)
	}
	return err
}

func (p *process) hasExited() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failure != nil || closed(p.reaped)
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // It may have ended already.
	<-p.reaped
}

// stop ends the process in the steps that the protocol asks of a client.
func (p *process) stop() {
	p.stopping.Store(true)
	for _, step := range []func() error{p.in.Close, func() error { return p.cmd.Process.Signal(syscall.SIGTERM) }} {
		_ = step()
		select {
		case <-p.exited:
			return
		case <-time.After(stopGrace):
		}
	}
	p.kill()
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
