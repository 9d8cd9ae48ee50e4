package proxy_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestASilentPostgresIsAnsweredWithinTheTimeout(t *testing.T) {
	r := start(t, proxy.Config{})
	wire, err := wirefault.StartPostgres(r.DatabaseURL)
	check(t, err)
	r.Pool = testenv.Pool(t, wire.URL())
	t.Cleanup(wire.Close)
	check(t, r.Pool.Ping(t.Context()))
	// With this lease nothing but the timeout ends the wait before the test does.
	r.forwardTo(r.upstream.URL, proxy.Config{Timeout: 300 * time.Millisecond, Lease: time.Hour})
	wire.BlackHole()
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		var requests sync.WaitGroup
		for i := range 30 {
			requests.Go(func() { r.send("POST /201", fmt.Sprint("k", i), "", 503, "unavailable") })
		}
		requests.Wait()
	}()
	testenv.Receive(t, "all the answers", answered)
	r.calls(0)
}

// inFrontOf serves the proxy on a socket, and counts the requests that it has done with.
func (r *rig) inFrontOf(upstream http.HandlerFunc, timeout time.Duration) (*httptest.Server, *atomic.Int64) {
	back, ended := httptest.NewServer(upstream), new(atomic.Int64)
	r.t.Cleanup(back.Close)
	r.forwardTo(back.URL, proxy.Config{Timeout: timeout, MaxResponseBytes: 4 << 20})
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		defer ended.Add(1)
		r.proxy.ServeHTTP(w, req)
	}))
	front.Config.ConnState = func(conn net.Conn, _ http.ConnState) { _ = conn.(*net.TCPConn).SetWriteBuffer(16 << 10) }
	front.Start()
	r.t.Cleanup(front.Close)
	return front, ended
}

func TestAClientThatNeverReadsIsCutOff(t *testing.T) {
	r := start(t, proxy.Config{})
	upstream := func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 1<<20)) }
	r.inFrontOf(upstream, time.Minute)
	r.send("POST /", "k", "", 200, "")
	front, ended := r.inFrontOf(upstream, 2*time.Second)
	for _, method := range []string{"GET", "POST"} {
		conn, err := net.Dial("tcp", front.Listener.Addr().String())
		check(t, err)
		defer conn.Close()
		_, err = fmt.Fprintf(conn, "%s / HTTP/1.1\r\nHost: example.com\r\nIdempotency-Key: k\r\n\r\n", method)
		check(t, err)
	}
	testenv.Eventually(t, "both clients to be given up", func() bool { return ended.Load() == 2 })
}

func TestAReadFromAHungUpstreamEnds(t *testing.T) {
	r := start(t, proxy.Config{Timeout: 200 * time.Millisecond})
	answered := make(chan struct{})
	go func() { defer close(answered); r.send("GET /hang", "", "", 503, "not_sent") }()
	testenv.Receive(t, "an answer", answered)
}

func TestAStreamLastsWhileItMovesAndEndsWhenItStalls(t *testing.T) {
	const timeout, pieces = 4 * time.Second, 22
	front, _ := start(t, proxy.Config{}).inFrontOf(func(w http.ResponseWriter, req *http.Request) {
		for range pieces {
			_, _ = w.Write([]byte("."))
			_ = http.NewResponseController(w).Flush()
			time.Sleep(timeout / 20)
		}
		<-req.Context().Done()
	}, timeout)
	client := http.Client{Transport: front.Client().Transport, Timeout: testenv.Timeout}
	resp, err := client.Get(front.URL)
	check(t, err)
	defer resp.Body.Close()
	if got, err := io.ReadAll(resp.Body); len(got) != pieces || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %d pieces and %v, want %d and a body that breaks off", len(got), err, pieces)
	}
}

func gzipped(s, comment string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	w.Comment = comment
	_, _ = io.WriteString(w, s)
	_ = w.Close()
	return b.String()
}

// The key of a call that is held or refused is free, so only the ledger knows its first encoding.
func TestTheLedgerKnowsARetryInAnotherEncoding(t *testing.T) {
	r := start(t, proxy.Config{})
	zipped := []string{"Content-Encoding", "gzip"}
	r.send("POST /500", "held", gzipped("a", "first"), 502, "held", zipped...)
	r.send("POST /500", "held", gzipped("a", "second"), 502, "held", zipped...)
	r.send("POST /500", "held", "a", 502, "held")
	r.send("POST /500", "held", gzipped("b", "first"), 422, "key_reused", zipped...)
	r.send("POST /429", "refused", "a", 429, "")
	r.mend()
	r.send("POST /429", "refused", gzipped("a", "second"), 201, "", zipped...)
	r.send("POST /429", "refused", gzipped("a", "third"), 201, "call 3", zipped...)
	r.calls(3)
}

func TestTheLedgersResponseIsDecodedForARetryThatCannotReadIt(t *testing.T) {
	r := start(t, proxy.Config{})
	r.inFrontOf(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = io.WriteString(w, gzipped("receipt", ""))
	}, time.Minute)
	r.send("POST /", "k", "", 200, "\x1f\x8b", "Accept-Encoding", "gzip")
	r.Exec(`DELETE FROM semel.task_keys`) // As if the proxy had died before it stored the response.
	if w := r.send("POST /", "k", "", 200, "", "Accept-Encoding", "identity"); w.Body.String() != "receipt" {
		t.Errorf("got %q", w.Body)
	}
}
