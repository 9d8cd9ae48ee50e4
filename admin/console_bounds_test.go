package admin_test

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

// consolesBound is the longest that the console waits for a browser or for Postgres.
const consolesBound = 30 * time.Second

func isBounded(deadline time.Time) bool {
	return !deadline.IsZero() && time.Until(deadline) <= consolesBound
}

// hurried is a response whose deadline for reading comes soon, so that a test need
// not sit it out. It counts the writes that have no deadline.
type hurried struct {
	http.ResponseWriter
	writeBy   time.Time
	unbounded *atomic.Int32
}

func (h *hurried) SetReadDeadline(at time.Time) error {
	if isBounded(at) {
		at = time.Now().Add(50 * time.Millisecond)
	}
	return http.NewResponseController(h.ResponseWriter).SetReadDeadline(at)
}

func (h *hurried) SetWriteDeadline(at time.Time) error {
	h.writeBy = at
	return nil
}

func (h *hurried) Write(p []byte) (int, error) {
	if !isBounded(h.writeBy) {
		h.unbounded.Add(1)
	}
	return h.ResponseWriter.Write(p)
}

func TestConsoleGivesUpOnABrowserThatStalls(t *testing.T) {
	d := newDesk(t)
	var unbounded atomic.Int32
	console := consoleOf(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	s := serveSite(t, "/", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		console.ServeHTTP(&hurried{ResponseWriter: w, unbounded: &unbounded}, r)
	}))

	address := s.server.Listener.Addr().String()
	conn, err := net.Dial("tcp", address)
	d.must(err)
	defer conn.Close()
	d.must(conn.SetDeadline(time.Now().Add(testenv.Timeout)))
	_, err = fmt.Fprintf(conn, "POST /act HTTP/1.1\r\nHost: %s\r\nSec-Fetch-Site: same-origin\r\n"+
		"Content-Type: application/x-www-form-urlencoded\r\nContent-Length: 100\r\n\r\naction=", address)
	d.must(err)
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	d.must(err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusBadRequest {
		t.Errorf("half a form was answered with %s", resp.Status)
	}

	s.get("").want(http.StatusOK)
	s.get("console.css").want(http.StatusOK)
	if n := unbounded.Load(); n > 0 {
		t.Errorf("%d writes would wait for ever for a browser that does not read", n)
	}
}

// deadlineCounter counts the connections that are asked of a pool, by whether the wait has a bound.
type deadlineCounter struct {
	pgx.QueryTracer
	bounded, unbounded atomic.Int32
}

func (c *deadlineCounter) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	if deadline, _ := ctx.Deadline(); isBounded(deadline) {
		c.bounded.Add(1)
	} else {
		c.unbounded.Add(1)
	}
	return ctx
}

func (*deadlineCounter) TraceAcquireEnd(context.Context, *pgxpool.Pool, pgxpool.TraceAcquireEndData) {
}

func TestConsolesPagesBoundTheirUseOfPostgres(t *testing.T) {
	d := newDesk(t)
	uses := &deadlineCounter{QueryTracer: multitracer.New()}
	config := d.Pool.Config()
	config.ConnConfig.Tracer = uses
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	d.must(err)
	t.Cleanup(pool.Close)
	s := openSite(t, &testenv.Env{Pool: pool, JS: d.JS}, admin.ConsoleConfig{Authorize: asAda})
	for _, page := range []string{"", "tasks", "effects", "messages", "audit", "key?key=k"} {
		s.get(page)
		if bounded, unbounded := uses.bounded.Swap(0), uses.unbounded.Swap(0); bounded == 0 || unbounded > 0 {
			t.Errorf("the page %q used Postgres %d times with a bound, and %d without", page, bounded, unbounded)
		}
	}
}
