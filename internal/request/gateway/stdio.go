package gateway

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

const (
	// A client that has closed its end and sent SIGTERM sends SIGKILL two seconds
	// later. Writes get lastWrites to finish, and the server is killed after lastBreath.
	lastWrites, lastBreath = 1400 * time.Millisecond, 1700 * time.Millisecond
	// overtakeAfter is how long a response or a ping stays behind a call that waits.
	// That call may be waiting for a server which needs the response first.
	overtakeAfter = time.Second
	// roomWithin is how long a client's input stays unread for want of memory, before a message is refused.
	roomWithin = 10 * time.Second
)

// Command is a server that speaks stdio.
type Command struct {
	Args, Environ []string
}

// Streams is the standard streams of the gateway's process.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// stdio serves one client, on behalf of one server process.
type stdio struct {
	*gateway
	caller caller
	server *server
	// closing ends when the gateway is told to stop. hungUp is closed at the end of the client's input.
	closing context.Context
	hungUp  chan struct{}

	inbound, outbound order

	admitting sync.Mutex
	// busy counts the messages that have been read and are not yet served or passed on.
	busy sync.WaitGroup

	writing sync.Mutex
	out     io.Writer
}

// ServeStdio runs command, and stands between it and the client on streams. It
// returns when the client has closed its input or ctx has ended, the calls in
// flight have been recorded, and the server has ended.
func ServeStdio(ctx context.Context, cfg Config, command Command, streams Streams) error {
	dir, err := os.Getwd()
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return fmt.Errorf("find the working directory: %w", err)
	}
	g, err := newGateway(ctx, cfg, defaultName(filepath.Base(command.Args[0]), append([]string{"stdio", dir}, command.Args...)...))
	if err != nil {
		return err
	}
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	s := &stdio{
		gateway: g, caller: cfg.Rules.callerOfProcess(os.Environ(), command.Environ, semel.NewKey()),
		closing: ctx, hungUp: make(chan struct{}), out: streams.Out,
	}
	s.server = &server{
		command: command, stderr: streams.Err, logger: g.Logger, toClient: s.relay, reserve: s.reserve,
		changed: g.catalog.forget, unusable: leave,
	}
	if _, err := s.server.process(ctx); err != nil {
		return err
	}
	go s.listen(streams.In)
	s.shutDown()
	if cause := context.Cause(ctx); errors.Is(cause, errExited) {
		return cause
	}
	return nil
}

// shutDown waits for the end, lets the writes in flight finish, and then ends the server.
func (s *stdio) shutDown() {
	select {
	case <-s.hungUp:
	case <-s.closing.Done():
	}
	drained, hurry, lastMoment := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		s.admitting.Lock()   // Whoever has it next sees that the gateway is ending, and adds nothing to busy.
		s.admitting.Unlock() //nolint:staticcheck // It is a barrier.
		s.busy.Wait()
		close(drained)
	}()
	defer context.AfterFunc(s.closing, func() {
		s.server.loseTime()
		<-s.hungUp
		time.AfterFunc(lastWrites, func() { close(hurry) })
		time.AfterFunc(lastBreath, func() { close(lastMoment) })
	})()
	select {
	case <-drained:
	case <-hurry:
	}
	s.server.stop(s.closing.Done(), lastMoment)
	<-drained
}

func (s *stdio) listen(in io.Reader) {
	defer close(s.hungUp)
	for reader := bufio.NewReaderSize(in, 64<<10); ; {
		line, err := readLine(reader)
		line = bytes.TrimSpace(canon.TrimBOM(line))
		switch {
		case errors.Is(err, errTooLarge):
			s.write(encode(protocolError(nil, jsonrpc.CodeInvalidRequest, err.Error())))
		case err != nil:
			return
		case len(line) > 0:
			s.route(line)
		}
	}
}

// route gives a message its place in the order, and returns without waiting for its turn.
func (s *stdio) route(line []byte) {
	message, refusal := readClient(line)
	if refusal != nil {
		s.write(encode(refusal))
		return
	}
	share, size := s.requests.Share(), len(line)+perRequest
	if !message.isRequest() {
		size -= perRequest - perRequest/8 // It may be what the requests that fill the budget are waiting for.
	}
	waiting, cancel := context.WithTimeout(s.closing, roomWithin)
	defer cancel()
	if !share.Wait(waiting, size) {
		s.count(waiting, handledOverloaded)
		s.write(encode(protocolError(message["id"], jsonrpc.CodeInternalError, tooManyBytes)))
		return
	}

	s.admitting.Lock()
	defer s.admitting.Unlock()
	start := s.busy.Go
	if s.closing.Err() != nil {
		if message.isRequest() {
			share.Release()
			return
		}
		start = func(f func()) { go f() } // A write that is finishing may need it.
	}
	turn := s.inbound.join()
	serve := s.prepare(message, line, turn)
	start(func() {
		defer share.Release()
		defer turn.leave()
		serve()
	})
}

// prepare does what a message calls for at once, and returns the rest.
func (s *stdio) prepare(message object, line []byte, turn *turn) func() {
	switch method := message.method(); {
	case method == methodCall:
		c := s.newCall(s.closing, s.caller, message, line)
		c.link, c.turn = &stdioLink{s, c}, turn
		return func() {
			turn.await(nil)
			if !s.reads(c) {
				s.serve(c)
				return
			}
			s.server.pass(s.closing, message, line)
			s.release(c)
		}
	case method == methodCancelled:
		handle := s.handle(s.caller, message.child("params")["requestId"])
		calls := s.abandon(handle)
		return func() {
			turn.await(nil)
			if !s.server.cancel(message, line) {
				s.noteCancellation(s.closing, handle)
				if !slices.ContainsFunc(calls, isRunning) {
					s.server.pass(s.closing, message, line)
				}
			}
		}
	case method == "ping" || message.isResponse():
		patience := time.After(overtakeAfter)
		return func() {
			turn.await(patience)
			s.server.pass(s.closing, message, line)
		}
	}
	return func() {
		turn.await(nil)
		if message.method() == methodList {
			s.catalog.forget()
		}
		s.server.pass(s.closing, message, line)
	}
}

// reserve gives a response from the server its memory, and its place before what the server says next.
func (s *stdio) reserve(r *reply) {
	r.room = s.newRoom()
	_ = r.room.take(context.Background(), len(r.raw)) // Those who have it wait only for the client.
	r.turn = s.outbound.join()
}

// relay sends the client a line from the server, after the answers that came before it.
func (s *stdio) relay(line []byte) {
	turn := s.outbound.join()
	defer turn.leave()
	turn.await(nil)
	s.write(line)
}

// write sends the client one line, and reports whether it could. At a shutdown
// it gives up on a client that does not read.
func (s *stdio) write(line []byte) bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	out, written := s.out, make(chan error, 1)
	if out == nil {
		return false
	}
	go func() {
		_, err := out.Write(append(line, '\n'))
		written <- err
	}()
	select {
	case err := <-written:
		return err == nil
	case <-s.closing.Done():
	}
	select {
	case err := <-written:
		return err == nil
	case <-time.After(stopGrace):
		s.out = nil
		return false
	}
}

type stdioLink struct {
	stdio *stdio
	call  *call
}

func (l *stdioLink) forward(ctx context.Context, call []byte) (reply, error) {
	return l.stdio.server.exchange(ctx, call, l.call.turn)
}

func (l *stdioLink) ask(ctx context.Context, method string, params object) (reply, error) {
	return l.stdio.server.exchange(ctx, encode(newRequest(ownID(l.call.message["id"]), method, params)), nil)
}

func (l *stdioLink) busy() bool { return l.stdio.server.busy() }

// answer counts a client that has closed its end as gone, though it may still read.
func (l *stdioLink) answer(r reply) bool {
	present := l.stdio.closing.Err() == nil && !closed(l.stdio.hungUp)
	if r.raw == nil {
		r.raw = encode(r.object)
	}
	return !l.call.cancelled.Load() && l.stdio.write(r.raw) && present
}
