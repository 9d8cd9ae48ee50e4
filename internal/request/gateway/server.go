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
	command  []string
	stderr   io.Writer
	logger   *slog.Logger
	toClient func(line []byte) bool
	// changed is called when the server's tools may have changed.
	changed func()
	// unusable is called if the server exits without ever having said anything.
	unusable func(error)
	spoke    atomic.Bool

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
	if _, err = p.exchange(ctx, s.initialize); err == nil {
		err = p.write(ctx, encode(s.initialized))
	}
	if err != nil {
		p.kill()
		return nil, errors.New("the server had exited, and did not start again: " + err.Error())
	}
	return p, nil
}

// exchange sends a request whose response the gateway wants for itself.
func (s *server) exchange(ctx context.Context, request object) (object, error) {
	p, err := s.process(ctx)
	if err != nil {
		return nil, semel.Definite(err)
	}
	return p.exchange(ctx, request)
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
	p.pass(message["id"], line)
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

// release forgets a request that was passed on, and reports whether there was one.
func (s *server) release(id string) bool { return s.current.Load().release(id) }

func (s *server) fail(id json.RawMessage, err error) {
	s.toClient(encode(protocolError(id, jsonrpc.CodeInternalError, err.Error()+"; send the request again")))
}

func (s *server) stop() { s.current.Load().stop() }
