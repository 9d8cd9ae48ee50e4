package proxy_test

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

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestClientsThatStallInTheirHeadsAreRefusedAndSmallRequestsPass(t *testing.T) {
	r := start(t, proxy.Config{MaxBytesInFlight: request.MinInFlight})
	front := httptest.NewUnstartedServer(r.proxy)
	front.Listener = r.proxy.Limit(front.Config, front.Listener.(*net.TCPListener))
	front.Start()
	t.Cleanup(front.Close)

	const clients = 40
	statuses := make(chan int, clients)
	for range clients {
		conn, err := net.Dial("tcp", front.Listener.Addr().String())
		check(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, "POST / HTTP/1.1\r\n"+strings.Repeat("A: b\r\n", 8000))
		check(t, err)
		go func() {
			if resp, err := http.ReadResponse(bufio.NewReader(conn), nil); err == nil {
				statuses <- resp.StatusCode
				_ = resp.Body.Close()
			}
		}()
	}
	if status := testenv.Receive(t, "a refusal", statuses); status != 503 {
		t.Errorf("got %d", status)
	}
	for i := range 3 { // On one connection.
		req, err := http.NewRequest(http.MethodPost, front.URL+"/201", strings.NewReader(strings.Repeat("\n", 300<<10)))
		check(t, err)
		req.Header.Set("Idempotency-Key", fmt.Sprint(i))
		resp, err := front.Client().Do(req)
		check(t, err)
		_, _ = io.Copy(io.Discard, resp.Body)
		if _ = resp.Body.Close(); resp.StatusCode != 201 {
			t.Errorf("a request with a small head got %d", resp.StatusCode)
		}
	}
}

func TestResponsesBeyondTheBudgetWaitAndAreNotHeld(t *testing.T) {
	const clients = 12
	r, body := start(t, proxy.Config{}), strings.Repeat("x", 1000<<10)
	var arrived sync.WaitGroup
	arrived.Add(clients)
	back := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		arrived.Done()
		arrived.Wait()
		_, _ = io.WriteString(w, body)
	}))
	defer back.Close()
	r.forwardTo(back.URL, proxy.Config{MaxBytesInFlight: request.MinInFlight})
	atOnce(clients, "", func(i int, req *http.Request) *proxy.Proxy {
		req.Header.Set("Idempotency-Key", fmt.Sprint(i))
		return r.proxy
	})
	for i := range clients {
		r.send("POST /201", fmt.Sprint(i), "", 200, body)
	}
}
