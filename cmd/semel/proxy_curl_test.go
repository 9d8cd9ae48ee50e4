//go:build deployment

package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestProxyWithCurl(t *testing.T) {
	t.Parallel()
	var calls atomic.Int64
	reached := make(chan struct{}, 1)
	held, release := context.WithCancel(t.Context())
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n := calls.Add(1)
		switch r.URL.Path {
		case "/drop":
			panic(http.ErrAbortHandler)
		case "/slow":
			reached <- struct{}{}
			<-held.Done()
		}
		w.WriteHeader(http.StatusCreated)
		_, _ = fmt.Fprint(w, "charge ", n)
	}))
	t.Cleanup(upstream.Close)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	out, stdout := io.Pipe()
	status := make(chan int, 1)
	args := []string{"proxy", "--upstream", upstream.URL, "--listen", "127.0.0.1:0", "--max-request-bytes", "20", "--database-url", testenv.Database(t)}
	go func() {
		defer stdout.Close()
		status <- run(ctx, args, nil, stdout, t.Output())
	}()
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		t.Fatal("the proxy did not start")
	}
	url, _, _ := strings.Cut(strings.TrimPrefix(line, "Listening on "), ",")

	curl := func(path, key, body string, want ...string) {
		got, err := exec.Command("curl", "-q", "-sSi", "--noproxy", "*", "-H", "Idempotency-Key: "+key, "-d", body, url+path).CombinedOutput()
		for _, part := range want {
			if err != nil || !strings.Contains(string(got), part) {
				t.Errorf("%s with key %q: no %q in %s (%v)", path, key, part, got, err)
			}
		}
	}
	const problem = "Content-Type: application/problem+json"
	curl("/charges", "", "1", "HTTP/1.1 400", problem)
	curl("/charges", "a", "1", "HTTP/1.1 201", "charge 1")
	curl("/charges", `"a"`, "1", "HTTP/1.1 201", "charge 1", "Idempotent-Replayed: true")
	curl("/charges", "a", "2", "HTTP/1.1 422", problem)
	curl("/charges", "b", strings.Repeat("1", 21), "HTTP/1.1 413", problem)
	curl("/drop", "c", "1", "HTTP/1.1 502", problem)
	curl("/drop", "c", "1", "HTTP/1.1 502", problem)

	answered := make(chan struct{})
	go func() {
		defer close(answered)
		curl("/slow", "d", "1", "HTTP/1.1 201", "charge 3")
	}()
	testenv.Receive(t, "the slow call", reached)
	curl("/slow", "d", "1", "HTTP/1.1 409", problem, "Retry-After: 1")
	stop() // The call in flight is drained.
	release()
	testenv.Receive(t, "the slow answer", answered)
	if got := testenv.Receive(t, "the proxy's end", status); got != 0 || calls.Load() != 3 {
		t.Errorf("the proxy ended with %d after %d calls, want 0 after 3", got, calls.Load())
	}
}
