package gateway

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"sync"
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

	writing sync.Mutex
	in      *os.File

	mu sync.Mutex
	// failure is why no more responses will come.
	failure error
	// pending is the requests that have had no response, by the id that the server knows.
	pending map[string]*pending
}

type pending struct {
	// id is the sender's. The server knows the same, unless that was still in use.
	id, sentAs json.RawMessage
	// replies is nil for a request whose response goes straight to the client.
	replies chan reply
	isWrite bool
	// abandoned is set once nobody waits. The id stays in use, since a response may still come.
	abandoned bool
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
	cmd := exec.Command(s.command.Args[0], s.command.Args[1:]...)
	cmd.Env, cmd.SysProcAttr = s.command.Environ, boundToGateway()
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = theirIn, theirOut, forgiving{s.stderr}, lingerFor
	p := &process{server: s, cmd: cmd, in: in, reaped: make(chan struct{}), exited: make(chan struct{}), pending: map[string]*pending{}}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // It is the thread that the server is bound to.
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait() // ProcessState says the same.
			close(p.reaped)
			_ = out.SetReadDeadline(time.Now().Add(lingerFor))
		}
	}()
	if err := <-started; err != nil {
		return nil, errors.Join(err, in.Close(), out.Close())
	}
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
	var owed []json.RawMessage
	for _, request := range p.pending {
		if request.replies == nil && !request.abandoned {
			owed = append(owed, request.id)
		}
	}
	p.failure = failure
	p.mu.Unlock()
	for _, id := range owed {
		p.server.fail(id, failure)
	}
	p.server.changed()
	switch {
	case p.server.stopping.Load():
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
	var request *pending
	if id := idOf(message["id"]); message.isResponse() {
		p.mu.Lock()
		request = p.pending[id]
		delete(p.pending, id)
		p.mu.Unlock()
	}
	if request != nil && !bytes.Equal(request.id, request.sentAs) {
		message = message.with("id", request.id)
		line = encode(message)
	}
	if request == nil || request.replies == nil {
		p.server.toClient(line)
		return
	}
	response := reply{object: message, raw: line}
	if request.isWrite {
		p.server.reserve(&response)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if request.abandoned {
		response.release()
	} else {
		request.replies <- response
	}
}

// isProtocol is false for what a server prints by mistake, such as its log.
func isProtocol(message object, line []byte) bool {
	has := func(message object) bool { return message.has("jsonrpc") }
	_, found := batchHas(line, has)
	return found || has(message)
}

// register notes a request, and returns its line. That has another id only if the
// request's is in use, as it may be if a client has given up on a call.
func (p *process) register(request *pending, line []byte) ([]byte, error) {
	message := split(line)
	request.id = bytes.Clone(message["id"])
	request.sentAs = request.id
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failure != nil || message == nil {
		return line, p.failure
	}
	for p.pending[idOf(request.sentAs)] != nil {
		request.sentAs = ownID(request.id)
		line = encode(message.with("id", request.sentAs))
	}
	p.pending[idOf(request.sentAs)] = request
	return line, nil
}

func (p *process) exchange(ctx context.Context, line []byte, turn *turn) (reply, error) {
	request := &pending{replies: make(chan reply, 1), isWrite: turn != nil}
	line, err := p.register(request, line)
	if err != nil {
		return reply{}, semel.Definite(err)
	}
	err = p.write(ctx, line)
	turn.leave()
	if err == nil {
		select {
		case response := <-request.replies:
			return response, nil
		case <-ctx.Done():
		case <-p.exited:
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if request.abandoned = true; len(request.replies) > 0 {
		return <-request.replies, nil
	}
	return reply{}, cmp.Or(err, ctx.Err(), p.failure)
}

// pass sends a client's request or batch, and sees to it that a request is answered.
func (p *process) pass(line []byte) {
	request := new(pending)
	line, err := p.register(request, line)
	if err != nil {
		p.server.fail(request.id, err)
		return
	}
	_ = p.write(context.Background(), line) // A failure ends the process, and watch then answers.
}

func (p *process) cancel(notification object, line []byte) (found bool) {
	params := notification.child("params")
	id := idOf(params["requestId"])
	p.mu.Lock()
	for _, request := range p.pending {
		if request.replies == nil && !request.abandoned && idOf(request.id) == id {
			found, request.abandoned = true, true
			if !bytes.Equal(request.id, request.sentAs) {
				line = encode(notification.with("params", encode(params.with("requestId", request.sentAs))))
			}
		}
	}
	p.mu.Unlock()
	if found {
		_ = p.write(context.Background(), line) // A process that has exited has no use for it.
	}
	return found
}

// busy reports whether anyone waits for the server.
func (p *process) busy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, request := range p.pending {
		if !request.abandoned {
			return true
		}
	}
	return false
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

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
