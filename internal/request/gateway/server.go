package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel"
)

// restartTimeout bounds the handshake with a server that was started again.
const restartTimeout = 30 * time.Second

var errExited = errors.New("the server has exited")

// server is an upstream that speaks stdio. If its process exits, the next
// request starts another. No request is ever sent to both.
type server struct {
	command  Command
	stderr   io.Writer
	logger   *slog.Logger
	toClient func(line []byte)
	// reserve is called for the response to a write, before the server's next line is read.
	reserve func(*reply)
	// changed is called when the server's tools may have changed.
	changed func()
	// unusable is called if the server exits without ever having said anything.
	unusable        func(error)
	spoke, stopping atomic.Bool

	current atomic.Pointer[process]

	starting sync.Mutex
	// The client's handshake, which a new process needs too. Revisions from
	// 2026-07-28 on have none.
	initialize, initialized object
}

// process returns a process that is ready for requests.
func (s *server) process(ctx context.Context) (*process, error) {
	s.starting.Lock()
	defer s.starting.Unlock()
	if p := s.current.Load(); p != nil && !p.hasExited() {
		return p, nil
	}
	if s.stopping.Load() {
		return nil, errors.New("the gateway is shutting down")
	}
	p, err := startProcess(s)
	if err != nil {
		return nil, fmt.Errorf("start the server: %w", err)
	}
	s.current.Store(p)
	if s.initialized == nil {
		return p, nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), restartTimeout)
	defer cancel()
	if _, err = p.exchange(ctx, encode(s.initialize), nil); err == nil {
		err = p.write(ctx, encode(s.initialized))
	}
	if err != nil {
		p.kill()
		return nil, errors.New("the server had exited, and did not start again: " + err.Error())
	}
	return p, nil
}

// exchange sends a request whose response the gateway wants for itself. A client's
// call has a turn, which it leaves once it is written.
func (s *server) exchange(ctx context.Context, line []byte, turn *turn) (reply, error) {
	p, err := s.process(ctx)
	if err != nil {
		return reply{}, semel.Definite(err)
	}
	return p.exchange(ctx, line, turn)
}

// pass sends a client's line on as it is. message is nil for a batch.
func (s *server) pass(ctx context.Context, message object, line []byte) {
	if message != nil && !message.isRequest() {
		s.noteHandshake(message)
		_ = s.current.Load().write(context.WithoutCancel(ctx), line) // A process that has exited has no use for a notification or a response.
		return
	}
	p, err := s.process(ctx)
	if err != nil {
		s.fail(message["id"], err)
		return
	}
	s.noteHandshake(message)
	p.pass(line)
}

func (s *server) noteHandshake(message object) {
	method := message.method()
	if method != "initialize" && method != "notifications/initialized" {
		return
	}
	s.starting.Lock()
	defer s.starting.Unlock()
	if method == "initialize" {
		s.initialize = message
	} else if s.initialize != nil {
		s.initialized = message
	}
}

// cancel passes on the cancellation of a request that was passed on, and reports whether it was one.
func (s *server) cancel(notification object, line []byte) bool {
	return s.current.Load().cancel(notification, line)
}

func (s *server) busy() bool { return s.current.Load().busy() }

func (s *server) fail(id json.RawMessage, err error) {
	s.toClient(encode(protocolError(id, jsonrpc.CodeInternalError, err.Error()+"; send the request again")))
}

// loseTime gives up soon on a line that the server is not reading.
func (s *server) loseTime() { _ = s.current.Load().in.SetWriteDeadline(time.Now().Add(stopGrace)) }

// stop ends the server in the steps that the protocol asks of a client. It does
// not wait out a step once the client itself has taken the next.
func (s *server) stop(terminate, kill <-chan struct{}) {
	s.stopping.Store(true)
	p := s.current.Load()
	wait := func(cutShort <-chan struct{}) {
		select {
		case <-p.exited:
		case <-cutShort:
		case <-time.After(stopGrace):
		}
	}
	_ = p.in.Close()
	wait(terminate)
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // It may have ended already.
	wait(kill)
	p.kill()
}
