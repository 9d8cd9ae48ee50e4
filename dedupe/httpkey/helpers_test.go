package httpkey_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// database returns the URL of a migrated database with a table of orders, and a
// pool for it.
func database(t *testing.T) (string, *pgxpool.Pool) {
	t.Helper()
	url := testenv.MigratedDatabase(t)
	pool := testenv.Pool(t, url)
	must(pool.Exec(t.Context(), `CREATE TABLE orders (key text, scope text)`))
	return url, pool
}

// service is a handler behind the middleware. Its callers name themselves in
// X-Tenant, which stands for authentication.
type service struct {
	t       *testing.T
	pool    *pgxpool.Pool
	server  *httptest.Server
	entered atomic.Int64
}

func serve(t *testing.T, cfg httpkey.Config, handler http.HandlerFunc) *service {
	t.Helper()
	if cfg.Pool == nil {
		_, cfg.Pool = database(t)
	}
	cfg.Name, cfg.Logger = "shop", testenv.Logger(t)
	cfg.Scope = func(r *http.Request) (string, error) {
		if r.Header.Get("X-Tenant") == "stranger" {
			return "", errors.New("no such tenant")
		}
		return r.Header.Get("X-Tenant"), nil
	}
	s := &service{t: t, pool: cfg.Pool}
	s.server = httptest.NewServer(must(httpkey.New(cfg)).Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.entered.Add(1)
		handler(w, r)
	})))
	t.Cleanup(s.server.Close)
	return s
}

// order writes a row in the key's transaction.
func order(ctx context.Context) {
	id := semel.FromContext(ctx)
	must(must(httpkey.Tx(ctx)).Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, id.Key, id.Scope))
}

// created writes a row and answers with something that no second run would.
func created(w http.ResponseWriter, r *http.Request) {
	order(r.Context())
	w.WriteHeader(http.StatusCreated)
	_, _ = io.WriteString(w, semel.NewKey())
}

func (s *service) count(sql string) (n int) {
	s.t.Helper()
	if err := s.pool.QueryRow(s.t.Context(), sql).Scan(&n); err != nil {
		s.t.Fatal(err)
	}
	return n
}

func (s *service) expect(entered, orders int) {
	s.t.Helper()
	if got, rows := int(s.entered.Load()), s.count(`SELECT count(*) FROM orders`); got != entered || rows != orders {
		s.t.Errorf("the handler ran %d times and left %d orders, want %d and %d", got, rows, entered, orders)
	}
}

type answer struct {
	status int
	header http.Header
	body   string
}

func (a answer) replayed() bool { return a.header.Get(httpkey.HeaderReplayed) == "true" }

// is fails the test unless the answer has the status and, if a code is given,
// is that problem.
func (a answer) is(t *testing.T, status int, code string) answer {
	t.Helper()
	var problem struct {
		Code, Detail string
		Status       int
	}
	if code != "" && a.header.Get("Content-Type") == "application/problem+json" {
		_ = json.Unmarshal([]byte(a.body), &problem)
	}
	if a.status != status || problem.Code != code || code != "" && (problem.Status != status || problem.Detail == "") {
		t.Errorf("got %d %.200s, want %d %s", a.status, a.body, status, code)
	}
	return a
}

func (s *service) post(key, body string, header ...string) answer {
	return s.send(s.t.Context(), "POST /orders", key, strings.NewReader(body), header...)
}

// send returns the status 0 if there is no response.
func (s *service) send(ctx context.Context, line, key string, body io.Reader, header ...string) answer {
	method, target, _ := strings.Cut(line, " ")
	req := must(http.NewRequestWithContext(ctx, method, s.server.URL+target, body))
	if key != "" {
		req.Header.Set(semel.HeaderKey, key)
	}
	for i := 0; i < len(header); i += 2 {
		req.Header.Add(header[i], header[i+1])
	}
	resp, err := s.server.Client().Do(req)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer resp.Body.Close()
	return answer{resp.StatusCode, resp.Header, string(must(io.ReadAll(resp.Body)))}
}

// later sends a request in the background.
func later(send func() answer) <-chan answer {
	done := make(chan answer, 1)
	go func() { done <- send() }()
	return done
}

// gate holds handlers until it is opened, or the test ends.
type gate struct {
	reached chan struct{}
	opened  context.Context
	open    context.CancelFunc
}

func newGate(t *testing.T) *gate {
	g := &gate{reached: make(chan struct{}, 100)}
	g.opened, g.open = context.WithCancel(t.Context())
	return g
}

func (g *gate) pass() {
	g.reached <- struct{}{}
	<-g.opened.Done()
}

func wantClass(t *testing.T, err error, want semel.Class) {
	t.Helper()
	if class, _ := semel.Classify(err); class != want {
		t.Errorf("got class %d (%v), want %d", class, err, want)
	}
}
