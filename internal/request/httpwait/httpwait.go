// Package httpwait bounds the waits for an HTTP peer that has stopped reading or
// writing. A server's own ReadTimeout or WriteTimeout, if it has one, stands.
package httpwait

import (
	"io"
	"net/http"
	"slices"
	"time"
)

const (
	// Patience is the default time in which a peer must make progress.
	Patience = 30 * time.Second
	// chunk is how much of a response a client must take within one such time.
	chunk = 64 << 10
)

func serverOf(r *http.Request) *http.Server {
	if server, ok := r.Context().Value(http.ServerContextKey).(*http.Server); ok {
		return server
	}
	return new(http.Server)
}

// Writer is a response whose writes fail once the client stops reading. A writer
// that takes no deadlines, such as a test's recorder, is written to as it is.
type Writer struct {
	http.ResponseWriter
	patience time.Duration // 0 if the server bounds its writes
}

// NewWriter wraps the response to r. Call [Writer.Finish] when it is complete.
func NewWriter(w http.ResponseWriter, r *http.Request, patience time.Duration) *Writer {
	if serverOf(r).WriteTimeout > 0 {
		patience = 0
	}
	return &Writer{w, patience}
}

// NewLastingWriter is [NewWriter] for a response that is meant to outlast the server's WriteTimeout.
func NewLastingWriter(w http.ResponseWriter, patience time.Duration) *Writer {
	lasting := &Writer{w, patience}
	lasting.setDeadline(time.Time{})
	return lasting
}

// Unwrap serves [http.ResponseController].
func (w *Writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *Writer) Write(p []byte) (written int, err error) {
	// HTTP/2 ends a stream at its deadline even if nothing is being written.
	defer w.setDeadline(time.Time{})
	for piece := range slices.Chunk(p, chunk) {
		w.setDeadline(time.Now().Add(w.patience))
		n, err := w.ResponseWriter.Write(piece)
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

// FlushError serves [http.ResponseController].
func (w *Writer) FlushError() error {
	defer w.setDeadline(time.Time{})
	w.setDeadline(time.Now().Add(w.patience))
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// Finish bounds what the server writes after the handler has returned.
func (w *Writer) Finish() { w.setDeadline(time.Now().Add(w.patience)) }

func (w *Writer) setDeadline(at time.Time) {
	if w.patience > 0 {
		_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(at) // Not every writer can.
	}
}

// ReadWithin calls read, whose reading of r's body fails after the limit.
func ReadWithin(w http.ResponseWriter, r *http.Request, limit time.Duration, read func() error) error {
	if serverOf(r).ReadTimeout > 0 {
		return read()
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(limit)) // Not every writer can.
	err := read()
	// After a failure the deadline stays, since the server goes on to drain the body.
	if err == nil {
		_ = control.SetReadDeadline(time.Time{})
	}
	return err
}

// Body wraps a response's body. It calls abort when one read takes longer than
// patience, and when it is closed.
func Body(body io.ReadCloser, patience time.Duration, abort func()) io.ReadCloser {
	return &watchedBody{body, patience, abort}
}

type watchedBody struct {
	body     io.ReadCloser
	patience time.Duration
	abort    func()
}

func (b *watchedBody) Read(p []byte) (int, error) {
	defer time.AfterFunc(b.patience, b.abort).Stop()
	return b.body.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.abort()
	return b.body.Close()
}
