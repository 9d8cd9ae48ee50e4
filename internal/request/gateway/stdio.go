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
	"sync"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

// Streams is the standard streams of the gateway's process.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// stdio serves one client, on behalf of one server process.
type stdio struct {
	*gateway
	origin
	server *server
	// busy counts the calls that have been read and are not yet served or passed on.
	busy sync.WaitGroup

	writing sync.Mutex
	out     io.Writer

	mu sync.Mutex
	// unanswered is those same calls, by the client's id.
	unanswered map[string]*call
}

// ServeStdio runs command, and stands between it and the client on streams. It
// returns when the client has closed its input or ctx has ended, and the calls
// in flight have been recorded.
func ServeStdio(ctx context.Context, cfg Config, command []string, streams Streams) error {
	dir, err := os.Getwd()
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return fmt.Errorf("find the working directory: %w", err)
	}
	g, err := newGateway(ctx, cfg, upstreamName(filepath.Base(command[0]), append([]string{"stdio", dir}, command...)...))
	if err != nil {
		return err
	}
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	s := &stdio{
		gateway: g, origin: origin{scope: cfg.Rules.scopeOfProcess(os.Environ()), session: semel.NewKey()},
		out: streams.Out, unanswered: map[string]*call{},
	}
	s.server = &server{command: command, stderr: streams.Err, logger: g.Logger, toClient: s.write, changed: g.catalog.forget, unusable: leave}
	if _, err := s.server.process(ctx); err != nil {
		return err
	}
	s.listen(ctx, streams.In)
	cause := context.Cause(ctx)
	leave(nil)
	s.busy.Wait()
	s.server.stop()
	if errors.Is(cause, errExited) {
		return cause
	}
	return nil
}

func (s *stdio) listen(ctx context.Context, in io.Reader) {
	lines := make(chan []byte)
	go func() {
		defer close(lines)
		for reader := bufio.NewReaderSize(in, 64<<10); ; {
			line, err := readLine(reader)
			if errors.Is(err, errTooLarge) {
				s.write(encode(protocolError(nil, jsonrpc.CodeInvalidRequest, err.Error())))
				continue
			}
			if err != nil {
				return
			}
			select {
			case lines <- bytes.TrimSpace(canon.TrimBOM(line)):
			case <-ctx.Done():
				return
			}
		}
	}()
	for {
		select {
		case line, open := <-lines:
			if !open {
				return
			}
			if len(line) > 0 {
				s.route(ctx, line)
			}
		case <-ctx.Done():
			return
		}
	}
}

func (s *stdio) route(ctx context.Context, line []byte) {
	message, refusal := readClient(line)
	if refusal != nil {
		s.write(encode(refusal))
		return
	}
	switch message.method() {
	case methodCall:
		s.begin(ctx, message, line)
		return
	case methodList:
		s.catalog.forget()
	case methodCancelled:
		if s.cancel(ctx, message) {
			return
		}
	}
	s.server.pass(ctx, message, line)
}

func (s *stdio) begin(ctx context.Context, message object, line []byte) {
	via := &stdioLink{stdio: s, client: ctx}
	c, id := s.newCall(s.origin, message, via), idOf(message["id"])
	via.call = c
	s.mu.Lock()
	s.unanswered[id] = c
	s.mu.Unlock()
	s.busy.Go(func() {
		if !s.reads(ctx, c) {
			s.serve(ctx, c)
		} else if !c.cancelled.Load() {
			s.count(ctx, handledRead)
			s.server.pass(ctx, message, line)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.unanswered[id] == c {
			delete(s.unanswered, id)
		}
	})
}

// cancel reports whether a cancellation ends at the gateway.
func (s *stdio) cancel(ctx context.Context, notification object) bool {
	id := idOf(notification.child("params")["requestId"])
	if s.server.release(id) {
		return false
	}
	s.mu.Lock()
	c := s.unanswered[id]
	s.mu.Unlock()
	if c != nil {
		c.cancelled.Store(true)
	}
	return s.absorbCancellation(ctx, s.origin, notification)
}

// write sends the client one line, and reports whether it could.
func (s *stdio) write(line []byte) bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err := s.out.Write(append(line, '\n'))
	return err == nil
}

type stdioLink struct {
	stdio *stdio
	call  *call
	// client ends when the client has begun to shut the gateway down.
	client context.Context
}

func (l *stdioLink) forward(ctx context.Context, request object) (object, error) {
	return l.stdio.server.exchange(ctx, request)
}

func (l *stdioLink) ask(ctx context.Context, method string, params object) (object, error) {
	return l.stdio.server.exchange(ctx, newRequest(nil, method, params))
}

// answer counts a client that has closed its end as gone, though it may still read.
func (l *stdioLink) answer(response object) bool {
	present := l.client.Err() == nil
	return !l.call.cancelled.Load() && l.stdio.write(encode(response)) && present
}
