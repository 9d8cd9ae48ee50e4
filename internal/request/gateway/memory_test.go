package gateway_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/gateway"
	"github.com/semel/semel/internal/testing/testenv"
)

// unread sends a request, and reads only the start of its answer.
func unread(t *testing.T, url, body string) {
	_, err := begun(t, url, len(body), body).Read(make([]byte, 1))
	must(t, err)
}

// begun sends the start of a request whose body has the length.
func begun(t *testing.T, url string, length int, start string) net.Conn {
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(testenv.Timeout)))
	_, err = fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", length, start)
	must(t, err)
	return conn
}

// endless is an upstream whose answer goes on until its reader has left.
func endless(left func()) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		defer left()
		for block := make([]byte, 1<<20); ; {
			if _, err := w.Write(block); err != nil {
				return true
			}
		}
	}
}

func TestAClientThatDoesNotReadIsDropped(t *testing.T) {
	t.Parallel()
	r, dropped := newRig(t, overHTTP, ""), make(chan struct{})
	r.intercept = endless(func() { close(dropped) })
	upstream, err := gateway.ParseUpstream(r.address)
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	serving.Go(func() {
		_ = gateway.ServeHTTP(ctx, gateway.Config{Pool: r.env.Pool, Patience: 3 * time.Second, Logger: testenv.Logger(t)}, upstream, listener)
	})
	unread(t, "http://"+listener.Addr().String(), `{"jsonrpc":"2.0","id":1,"method":"resources/read"}`)
	testenv.Receive(t, "the end of the upstream's answer", dropped)
}

func TestLargeRequestsBeyondTheBudgetAreRefusedUnreadAndSmallOnesGoOn(t *testing.T) {
	_, url := scripted(t, counting())
	const clients = 20
	statuses := make(chan string, clients)
	for range clients {
		conn := begun(t, url, 30<<20, "{")
		go func() {
			status := make([]byte, len("HTTP/1.1 503"))
			_, _ = io.ReadFull(conn, status)
			statuses <- string(status)
		}()
	}
	for range clients - 1 {
		if got := testenv.Receive(t, "a refusal", statuses); got != "HTTP/1.1 503" {
			t.Fatalf("got %q", got)
		}
	}
	wantUnderKey(t, url, "k", "run 1")
}

func TestAnswersBeyondTheBudgetWaitAndAreNotLost(t *testing.T) {
	text := strings.Repeat("x", 9<<20)
	r, url := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"jsonrpc":"2.0","id":1,"result":{"text":"`+text+`"}}`)
	})
	var clients sync.WaitGroup
	for i := range 3 {
		clients.Go(func() {
			if _, body := post(t, url, callBody(1, fmt.Sprintf(`{"n":%d}`, i))); len(body) < len(text) {
				t.Errorf("got %s", body)
			}
		})
	}
	clients.Wait()
	r.awaitRows(3, `journal_effects WHERE state = 'done'`)
}
