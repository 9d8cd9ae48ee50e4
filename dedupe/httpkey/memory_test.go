package httpkey_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

const leastInFlight = 64 << 20

func TestClientsThatStallAreRefusedAtOnceAndSmallRequestsPass(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{MaxBytesInFlight: leastInFlight}, created)
	const clients, room = 30, 12
	large, refusals := strings.Repeat("x", 1<<20-1), make(chan *http.Response, clients)
	var conns []net.Conn
	for i := range clients {
		conn := must(net.Dial("tcp", s.server.Listener.Addr().String()))
		defer conn.Close()
		conns = append(conns, conn)
		// It reads nothing until it has written, as simple clients do.
		must(fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: shop\r\nIdempotency-Key: %d\r\nContent-Length: %d\r\n\r\n%s", i, len(large), large[:900<<10]))
		go func() {
			if resp, err := http.ReadResponse(bufio.NewReader(conn), nil); err == nil { //nolint:bodyclose // It ends with its connection.
				refusals <- resp
			}
		}()
	}
	for range clients - room {
		resp := testenv.Receive(t, "a refusal", refusals) //nolint:bodyclose // The same.
		answer{resp.StatusCode, resp.Header, string(must(io.ReadAll(resp.Body)))}.is(t, http.StatusServiceUnavailable, "overloaded")
	}
	chunked := s.send(t.Context(), "POST /orders", "large", io.MultiReader(strings.NewReader(large)))
	if chunked.is(t, http.StatusServiceUnavailable, "overloaded").header.Get("Retry-After") == "" {
		t.Error("the refusal has no Retry-After")
	}
	s.post("small", "{}").is(t, http.StatusCreated, "")
	for _, conn := range conns {
		_ = conn.Close()
	}
	testenv.Eventually(t, "room for a large request", func() bool { return s.post("large", large).status == http.StatusCreated })
	s.expect(2, 2)
}

func TestDecodedBodiesCountAndSmallRequestsPass(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := serve(t, httpkey.Config{Key: func(r *http.Request, body []byte) (string, error) {
		if len(body) > 1<<20 {
			g.pass()
		}
		return r.Header.Get("Idempotency-Key"), nil
	}}, created)
	bomb := strings.Repeat("0", 2<<20)
	first := later(func() answer { return s.post("first", compress("gzip", bomb), "Content-Encoding", "gzip") })
	<-g.reached
	var others []<-chan answer
	for _, coding := range []string{"gzip", "br", "zstd"} {
		others = append(others, later(func() answer { return s.post(coding, compress(coding, bomb), "Content-Encoding", coding) }))
	}
	s.post("small", "{}").is(t, http.StatusCreated, "")
	s.post("small and zipped", compress("gzip", "{}"), "Content-Encoding", "gzip").is(t, http.StatusCreated, "")
	for _, other := range others {
		testenv.Receive(t, "a refusal", other).is(t, http.StatusServiceUnavailable, "overloaded")
	}
	g.open()
	(<-first).is(t, http.StatusCreated, "")
}

// stalledClient never takes its response.
type stalledClient struct {
	*httptest.ResponseRecorder
	*gate
}

func (c stalledClient) Write(p []byte) (int, error) {
	c.pass()
	return len(p), io.ErrClosedPipe
}

func TestResponsesThatAreNotReadCountAndSmallOnesPass(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{MaxBytesInFlight: leastInFlight}, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Idempotency-Key") != "small" {
			must(w.Write(make([]byte, 1000<<10)))
		}
	})
	s.post("large", "").is(t, http.StatusOK, "")
	g := newGate(t)
	var clients sync.WaitGroup
	for range 16 {
		req := httptest.NewRequest(http.MethodPost, "/orders", nil)
		req.Header.Set("Idempotency-Key", "large")
		clients.Go(func() { s.server.Config.Handler.ServeHTTP(stalledClient{httptest.NewRecorder(), g}, req) })
		<-g.reached
	}
	s.post("large", "").is(t, http.StatusServiceUnavailable, "overloaded")
	s.post("new", "").is(t, http.StatusServiceUnavailable, "overloaded")
	s.post("small", "").is(t, http.StatusOK, "")
	g.open()
	clients.Wait()
	if again := s.post("new", ""); !again.replayed() || len(again.body) != 1000<<10 {
		t.Errorf("the response that had found no room came back as %d with %d bytes", again.status, len(again.body))
	}
	s.expect(3, 0)
}
