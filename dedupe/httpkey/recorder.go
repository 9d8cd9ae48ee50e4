package httpkey

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
)

// recorder holds a handler's response back. It has no Unwrap, so that nothing
// reaches the connection before the commit.
type recorder struct {
	header http.Header
	limit  int
	// request has the Accept-Encoding that the client sent, which a handler may change.
	request http.Header
	// grow makes room for a body of that size.
	grow          func(size int) bool
	onlySuccesses bool

	mu       sync.Mutex
	response request.Stored
	size     int
	finished bool
	noRoom   bool
}

func newRecorder(limit int, request http.Header) *recorder {
	accepted := slices.Clone(request.Values("Accept-Encoding"))
	return &recorder{header: http.Header{}, limit: limit, request: http.Header{"Accept-Encoding": accepted}}
}

func (r *recorder) Header() http.Header { return r.header }

// Flush does nothing. It is here for handlers that insist on an [http.Flusher].
func (r *recorder) Flush() {}

func (r *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %d", status)) // As net/http would, but before the commit.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if status >= http.StatusOK {
		r.begin(status)
	}
}

func (r *recorder) begin(status int) {
	if r.response.Status != 0 {
		return
	}
	header := r.header.Clone()
	request.DropHopByHop(header)
	r.size = request.HeaderSize(header)
	r.response.Status, r.response.Header = status, header
}

func (r *recorder) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.finished {
		return 0, http.ErrHandlerTimeout
	}
	r.begin(http.StatusOK)
	if r.size <= r.limit {
		r.size += len(p)
	}
	if r.size > r.limit {
		return 0, fmt.Errorf("httpkey: the response is over Config.MaxResponseBytes, %d", r.limit)
	}
	if r.noRoom = r.noRoom || !r.grow(r.size); r.noRoom {
		return 0, fmt.Errorf("httpkey: %w; see Config.MaxBytesInFlight", request.ErrNoRoom)
	}
	r.response.Body = append(r.response.Body, p...)
	return len(p), nil
}

// finish returns the response in its stored form. A handler that was cut short
// and said nothing has given up, though net/http would call that 200.
func (r *recorder) finish(cutShort bool) ([]byte, request.Verdict) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if cutShort && r.response.Status == 0 {
		r.response.Status, r.response.Header, r.response.Body = request.Unavailable(0).HTTP()
	}
	r.begin(http.StatusOK)
	r.finished = true

	status, verdict := r.response.Status, request.Succeeded
	switch {
	case r.noRoom:
		return nil, request.Retryable
	case request.OutcomeOfStatus(status) != request.Done:
		if r.size > r.limit {
			r.response = request.Stored{Status: status}
		}
		return nil, request.Retryable
	case r.size > r.limit:
		// Stored, since a retry would do the work again only to end the same way.
		r.response.Status, r.response.Header, r.response.Body = request.ResponseTooLarge(r.limit).HTTP()
		verdict = request.Refused
	case status >= http.StatusBadRequest:
		verdict = request.Refused
	}
	if verdict == request.Refused && r.onlySuccesses {
		return nil, request.Retryable
	}
	stored := r.response
	stored.Header = maps.Clone(stored.Header)
	maps.DeleteFunc(stored.Header, func(name string, _ []string) bool { return strings.EqualFold(name, "Set-Cookie") })
	stored.Trailer = map[string][]string{} // Stored trailers are never sent.
	httpbody.Mark(stored.Trailer, r.request, stored.Header)
	return stored.Encode(request.FormatHTTP), verdict
}
