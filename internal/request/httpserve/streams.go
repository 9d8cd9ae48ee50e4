package httpserve

import (
	"bufio"
	"context"
	"fmt"
	"math"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"
)

// mostUnsent is what a stream gathers before it writes without a flush, as net/http does.
const mostUnsent = 4 << 10

// LeanStreams has a server take each event stream's connection from net/http at its first flush,
// since net/http keeps 10 KB of buffers for it however idle it is. It is for a server whose
// handlers are all Semel's, and must wrap them all. Shutdown does not see those connections,
// so call wait after it. That returns when they have ended, or grace after the shutdown began.
func LeanStreams(server *http.Server, grace time.Duration) (wait func()) {
	s := &leanStreams{next: server.Handler, taken: semaphore.NewWeighted(math.MaxInt64)}
	server.Handler = s
	late, giveUp := context.WithCancel(context.Background())
	server.RegisterOnShutdown(func() { time.AfterFunc(grace, giveUp) })
	return func() { _ = s.taken.Acquire(late, math.MaxInt64) } // The process ends either way.
}

type leanStreams struct {
	next  http.Handler
	taken *semaphore.Weighted
}

func (s *leanStreams) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Only for these is a stream sure to be chunked, with nothing left to read.
	if r.Method != http.MethodGet || r.Proto != "HTTP/1.1" || r.Body != http.NoBody {
		s.next.ServeHTTP(w, r)
		return
	}
	lean, r := s.wrap(w, r)
	defer lean.close()
	s.next.ServeHTTP(lean, r)
	lean.finish()
}

func (s *leanStreams) wrap(w http.ResponseWriter, r *http.Request) (*leanWriter, *http.Request) {
	ctx, hangUp := context.WithCancel(r.Context())
	return &leanWriter{ResponseWriter: w, taken: s.taken, hangUp: hangUp}, r.WithContext(ctx)
}

type leanWriter struct {
	http.ResponseWriter
	taken  *semaphore.Weighted
	hangUp func()

	begun, isStream bool
	// conn is set once it has been taken.
	conn   net.Conn
	unsent []byte
	// err is that of a write, which may have left half a chunk.
	err error
}

// Unwrap serves [http.ResponseController].
func (w *leanWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *leanWriter) WriteHeader(status int) {
	w.begun, w.isStream = true, status == http.StatusOK && w.Header().Get("Content-Type") == "text/event-stream"
	if w.isStream {
		w.Header().Set("Connection", "close") // It cannot be given back.
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *leanWriter) Write(p []byte) (int, error) {
	if !w.begun {
		w.WriteHeader(http.StatusOK)
	}
	switch {
	case w.conn == nil:
		return w.ResponseWriter.Write(p)
	case len(w.unsent)+len(p) <= mostUnsent:
		w.unsent = append(w.unsent, p...)
	default:
		w.sendChunk(p)
	}
	if w.err != nil {
		return 0, w.err
	}
	return len(p), nil
}

// FlushError serves [http.ResponseController].
func (w *leanWriter) FlushError() error {
	if w.conn != nil {
		w.sendChunk(nil)
		return w.err
	}
	control := http.NewResponseController(w.ResponseWriter)
	if err := control.Flush(); err != nil || !w.isStream || !w.taken.TryAcquire(1) {
		return err
	}
	conn, buffers, err := control.Hijack()
	if err != nil {
		w.taken.Release(1)
		return fmt.Errorf("take the connection of an event stream: %w", err)
	}
	// They are ours now, but net/http points to them until the handler returns.
	*buffers.Reader, *buffers.Writer = bufio.Reader{}, bufio.Writer{}
	w.conn = conn
	go w.watch()
	return nil
}

// watch ends the request's context when the client leaves. Like net/http, it leaves one that sends more to a failed write.
func (w *leanWriter) watch() {
	if _, err := w.conn.Read(make([]byte, 1)); err != nil {
		w.hangUp()
	}
}

// sendChunk sends what is unsent, and then p.
func (w *leanWriter) sendChunk(p []byte) {
	if size := len(w.unsent) + len(p); size > 0 && w.err == nil {
		chunk := net.Buffers{fmt.Appendf(nil, "%x\r\n", size), w.unsent, p, []byte("\r\n")}
		_, w.err = chunk.WriteTo(w.conn)
	}
	w.unsent = nil
}

// finish tells the client that the stream is whole.
func (w *leanWriter) finish() {
	if w.conn != nil && w.FlushError() == nil {
		_, _ = w.conn.Write([]byte("0\r\n\r\n")) // A client that has gone can ask again.
	}
}

func (w *leanWriter) close() {
	w.hangUp()
	if w.conn != nil {
		_ = w.conn.Close() // Nothing is left to send.
		w.taken.Release(1)
	}
}
