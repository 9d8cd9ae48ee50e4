package httpmemo

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

// closePatience is how long Close waits for the rest of a stream.
const closePatience = time.Minute

// liveBody is a stream that its caller reads before it is stored. Writing never
// waits for the caller, so the stream is stored even if the caller stops reading.
type liveBody struct {
	// abort breaks off the response.
	abort func()
	// unnoticed is called if the caller leaves a stream that was not stored, and has read no error.
	unnoticed func(cause error)
	ended     chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	unread  bytes.Buffer
	// report is the stream's own account of its error. It gets a Read to itself, so
	// that a caller who buffers has come as far as it when told is set.
	report bytes.Buffer
	// end is io.EOF once the stream is stored, or else why it was not.
	end          error
	told, closed bool
}

func newLiveBody(abort func(), unnoticed func(error)) *liveBody {
	b := &liveBody{abort: abort, unnoticed: unnoticed, ended: make(chan struct{})}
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
	b.told = true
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
	told := b.told
	b.changed.Broadcast()
	b.mu.Unlock()

	defer time.AfterFunc(closePatience, b.abort).Stop()
	<-b.ended
	if told || b.end == io.EOF { //nolint:errorlint // A failure may wrap io.EOF.
		return nil
	}
	b.unnoticed(b.end)
	return b.end
}
