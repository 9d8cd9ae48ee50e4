package httpkey_test

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestStatusDecidesWhatIsKept(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		order(r.Context())
		w.WriteHeader(must(strconv.Atoi(string(must(io.ReadAll(r.Body))))))
	})
	entered, orders := 0, 0
	for status, want := range map[int]struct{ runs, rows int }{
		200: {1, 1}, 204: {1, 1}, 303: {1, 1},
		400: {1, 0}, 402: {1, 0}, 404: {1, 0}, 409: {1, 0},
		401: {2, 0}, 403: {2, 0}, 408: {2, 0}, 425: {2, 0}, 429: {2, 0}, 500: {2, 0}, 503: {2, 0},
	} {
		code := strconv.Itoa(status)
		s.post(code, code).is(t, status, "")
		if again := s.post(code, code).is(t, status, ""); again.replayed() != (want.runs == 1) {
			t.Errorf("%d: replayed is %t", status, again.replayed())
		}
		entered, orders = entered+want.runs, orders+want.rows
		s.expect(entered, orders)
	}
}

func TestFailedStatementMayBeAnswered(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		order(r.Context())
		if _, err := must(httpkey.Tx(r.Context())).Exec(r.Context(), `SELECT 1/0`); err != nil && r.ContentLength > 0 {
			http.Error(w, "taken", http.StatusConflict)
		}
	})
	s.post("answered", "x").is(t, 409, "")
	s.post("answered", "x").is(t, 409, "")
	s.post("ignored", "").is(t, 500, "failed")
	s.expect(2, 0)
}

func TestPanicFreesTheKey(t *testing.T) {
	t.Parallel()
	var runs atomic.Int64
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		switch created(w, r); runs.Add(1) {
		case 1:
			panic("secret")
		case 2:
			w.WriteHeader(42)
		}
	})
	for range 2 {
		if got := s.post("k", "").is(t, 500, "failed"); strings.Contains(got.body, "secret") {
			t.Errorf("the caller was shown the panic: %s", got.body)
		}
	}
	s.post("k", "").is(t, 201, "")
	s.expect(3, 1)
}

func TestNoSuccessWithoutACommit(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		created(w, r)
		w.(http.Flusher).Flush()
		if must(httpkey.Tx(r.Context())).Commit(r.Context()) == nil {
			t.Error("the handler could commit by hand")
		}
	})
	must(s.pool.Exec(t.Context(), `ALTER TABLE orders ADD UNIQUE (scope) DEFERRABLE INITIALLY DEFERRED`))
	s.post("a", "").is(t, 201, "")
	s.post("b", "").is(t, 500, "failed")
	s.expect(2, 1)
}

func TestClientThatHangsUpCanComeBack(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := serve(t, httpkey.Config{Wait: testenv.Timeout}, func(w http.ResponseWriter, r *http.Request) {
		g.pass()
		created(w, r)
	})
	// The server's own view of the request says when it has seen the client go.
	gone, inner := make(chan struct{}, 2), s.server.Config.Handler
	s.server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		context.AfterFunc(r.Context(), func() { gone <- struct{}{} })
		inner.ServeHTTP(w, r)
	})
	ctx, hangUp := context.WithCancel(t.Context())
	first := later(func() answer { return s.send(ctx, "POST /orders", "k", nil) })
	testenv.Receive(t, "the handler", g.reached)
	hangUp()
	testenv.Receive(t, "the client's end", first).is(t, 0, "")
	testenv.Receive(t, "the server to notice", gone)
	g.open()
	if !s.post("k", "").is(t, 201, "").replayed() {
		t.Error("the response was not stored")
	}
	s.expect(1, 1)
}

func TestHandlerThatTimesOutInSilenceHasFailed(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Timeout: time.Millisecond}, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	s.post("k", "").is(t, 503, "unavailable")
	s.post("k", "").is(t, 503, "unavailable")
	s.expect(2, 0)
}

func TestLostCommitReplyIsFoundOut(t *testing.T) {
	t.Parallel()
	url, _ := database(t)
	wire := must(wirefault.StartPostgres(url))
	t.Cleanup(wire.Close)
	s := serve(t, httpkey.Config{Pool: testenv.Pool(t, wire.URL())}, created)
	fault := wire.DropCommitReply(wirefault.Match{Marker: "INSERT INTO orders", Times: 1})
	first := s.post("k", "").is(t, 201, "")
	if again := s.post("k", ""); fault.Committed() != 1 || first.replayed() || again.body != first.body {
		t.Errorf("after %d lost replies, got %+v and %+v", fault.Committed(), first, again)
	}
	s.expect(1, 1)

	cut := wire.Cut()
	if got := s.post("other", "").is(t, 503, "unavailable"); got.header.Get("Retry-After") == "" {
		t.Error("a 503 has no Retry-After")
	}
	cut.Stop()
	if s.entered.Load() != 1 {
		t.Error("the handler ran without Postgres")
	}
}

func TestServerThatLostItsLeaseCommitsNothing(t *testing.T) {
	t.Parallel()
	url, pool := database(t)
	wire := must(wirefault.StartPostgres(url))
	t.Cleanup(wire.Close)
	g := newGate(t)
	stale := serve(t, httpkey.Config{Pool: testenv.Pool(t, wire.URL()), Lease: time.Second}, func(w http.ResponseWriter, r *http.Request) {
		g.pass()
		if tx, err := httpkey.Tx(context.WithoutCancel(r.Context())); err == nil {
			_, _ = tx.Exec(context.WithoutCancel(r.Context()), `INSERT INTO orders VALUES ('stale')`)
		}
		_, _ = io.WriteString(w, "stale")
	})
	first := later(func() answer { return stale.post("k", "") })
	testenv.Receive(t, "the first handler", g.reached)
	cut := wire.Cut()

	heir := serve(t, httpkey.Config{Pool: pool, Wait: testenv.Timeout}, created)
	won := heir.post("k", "").is(t, 201, "")
	cut.Stop()
	g.open()
	if got := testenv.Receive(t, "the first response", first); got.body != won.body && got.status != 503 {
		t.Errorf("the stale server answered %+v", got)
	}
	heir.expect(1, 1)
}
