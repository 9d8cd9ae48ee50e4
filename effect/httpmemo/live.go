package httpmemo

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// closePatience is how long Close waits for the rest of a stream.
	closePatience = time.Minute
	// readerPatience is how long a reader on another goroutine gets to come to a stream's error.
	readerPatience = time.Second
)

// liveBody is a stream that its caller reads before it is stored. Writing never
// waits for the caller, so the stream is stored even if the caller stops reading.
type liveBody struct {
	// abort breaks off the response.
	abort func()
	// unnoticed is called if the caller leaves a stream that was not stored, and has read no error.
	unnoticed func(cause error) (refusal error)
	// told is closed once the caller has come to the end, which may be an error.
	ended, told chan struct{}
	tell        func()

	mu      sync.Mutex
	changed sync.Cond
	unread  bytes.Buffer
	// report is the stream's own account of its error. It gets a Read to itself, so
	// that a caller who buffers has come as far as it when it is told.
	report bytes.Buffer
	// end is io.EOF once the stream is stored, or else why it was not.
	end    error
	closed bool
}

func newLiveBody(abort func(), unnoticed func(error) error) *liveBody {
	b := &liveBody{abort: abort, unnoticed: unnoticed, ended: make(chan struct{}), told: make(chan struct{})}
	b.tell = sync.OnceFunc(func() { close(b.told) })
	b.changed.L = &b.mu
	return b
}

func (b *liveBody) write(data []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unread.Write(data)
	b.changed.Broadcast()
}

// finish ends the stream with io.EOF if it is stored, and otherwise with the reason.
func (b *liveBody) finish(end error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if reported, ok := errors.AsType[*reportedError](end); ok {
		b.report.Write(reported.wire)
	}
	b.end = end
	b.changed.Broadcast()
	close(b.ended)
}

func (b *liveBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.unread.Len() == 0 && b.end == nil && !b.closed {
		b.changed.Wait()
	}
	switch {
	case b.closed:
		return 0, http.ErrBodyReadAfterClose
	case b.unread.Len() > 0:
		return b.unread.Read(p)
	}
	b.tell()
	if b.report.Len() > 0 {
		return b.report.Read(p)
	}
	return 0, b.end
}

// Close waits for the rest of the stream to be stored: the caller may act on what
// it has read, and a rerun must then read the same.
func (b *liveBody) Close() error {
	b.mu.Lock()
	b.closed = true
	b.changed.Broadcast()
	b.mu.Unlock()

	defer time.AfterFunc(closePatience, b.abort).Stop()
	<-b.ended
	if b.isSound() {
		return nil
	}
	_ = b.unnoticed(b.end) // It is for later steps.
	return b.end
}

// isSound reports whether a stream that has ended was stored, or its caller knows that it was not.
func (b *liveBody) isSound() bool {
	select {
	case <-b.told:
		return true
	default:
		return b.end == io.EOF //nolint:errorlint // A failure may wrap io.EOF.
	}
}

// awaitStored is for a caller who is about to act, and may have neither read nor closed the stream.
func (b *liveBody) awaitStored(ctx context.Context) error {
	select {
	case <-b.ended:
	case <-ctx.Done():
		return ctx.Err()
	}
	if b.isSound() {
		return nil
	}
	select {
	case <-b.told:
		return nil
	case <-time.After(readerPatience):
		return b.unnoticed(b.end)
	}
}
