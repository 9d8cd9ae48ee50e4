package httptasks

import (
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/tasks"
)

const (
	// heartbeat keeps proxies from closing a quiet stream, and finds the readers that have gone.
	heartbeat = 15 * time.Second
	// firstHeartbeat is how long the status waits for a first event, which may change it.
	firstHeartbeat = 500 * time.Millisecond
	// buffered is what net/http takes without waiting for the reader.
	buffered = 4 << 10
	// page is about what Follow holds while its reader is busy.
	page = 256 << 10
)

// stream writes server-sent events. Its heartbeats come from a timer, so that an idle reader needs no second goroutine.
type stream struct {
	c      *call
	out    *httpwait.Writer
	hangUp func()

	mu            sync.Mutex
	timer         *time.Timer
	begun, closed bool
	// unflushed counts the bytes of the events that have come without a pause.
	unflushed int
}

// newStream returns a stream that calls hangUp if a write fails. It must be closed.
func (c *call) newStream(hangUp func()) *stream {
	s := &stream{c: c, out: httpwait.NewLastingWriter(c.w, c.writePatience), hangUp: hangUp}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(firstHeartbeat, s.beat)
	return s
}

func setStreamHeaders(header http.Header) {
	header.Set("Content-Type", "text/event-stream")
	// These ask proxies neither to compress nor to buffer it.
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Accel-Buffering", "no")
}

func (s *stream) beat() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.write([]byte(": heartbeat\n\n"), true)
	}
}

func (s *stream) send(event tasks.Event, data []byte) *request.Problem {
	s.mu.Lock()
	defer s.mu.Unlock()
	frame := fmt.Appendf(nil, "id: %s\nevent: %s\ndata: %s\n\n", event.ID, event.Kind, data)
	// From here on a slow reader can keep all this in memory.
	if s.unflushed += len(frame); s.unflushed > buffered {
		defer s.c.x.Send(0)
		held := 3 * len(frame)
		if event.More {
			held += page
		}
		if !s.c.x.Send(held) {
			return request.Overloaded()
		}
	}
	s.write(frame, !event.More)
	return nil
}

// write needs the lock.
func (s *stream) write(frame []byte, flush bool) {
	if !s.begun {
		s.begun = true
		setStreamHeaders(s.out.Header())
		frame = append([]byte("retry: 1000\n"), frame...)
	}
	_, err := s.out.Write(frame)
	if err == nil && flush {
		s.unflushed = 0
		err = s.out.FlushError()
	}
	if errors.Is(err, http.ErrNotSupported) {
		s.c.server.Engine.Logger.WarnContext(s.c.ctx, "semel: an event stream cannot be flushed, so its reader must reconnect for each event; "+
			"give the ResponseWriter of your middleware an Unwrap method")
	}
	if err != nil {
		s.closed = true
		s.hangUp()
		return
	}
	s.timer.Reset(s.c.heartbeat)
}

// sendNoContent tells an EventSource to stop reconnecting, unless the status has been sent.
func (s *stream) sendNoContent() (sent bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.begun {
		s.closed = true
		s.out.WriteHeader(http.StatusNoContent)
	}
	return !s.begun
}

// finish returns the problem if it can still be the answer, and otherwise sends it as the last event.
func (s *stream) finish(problem *request.Problem) *request.Problem {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasClosed := s.closed
	s.closed = true
	switch {
	case wasClosed:
	case problem == nil:
		s.write([]byte(": end\n\n"), false) // An EventSource reconnects only after a 200.
	case !s.begun:
		return problem
	default:
		s.c.server.Count(s.c.ctx, problem)
		_, _, body := problem.HTTP()
		s.write(fmt.Appendf(nil, "event: problem\ndata: %s\n", body), false)
	}
	return nil
}

func (s *stream) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.timer.Stop()
	s.out.Finish()
}
