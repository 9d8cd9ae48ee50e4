package proxy_test

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var check = testenv.Must

// rig is a proxy in front of an upstream that does what the path says, unless
// it has been mended.
type rig struct {
	*testenv.Env
	t        *testing.T
	proxy    *proxy.Proxy
	upstream *httptest.Server
	// unnamed gives later proxies their default name.
	unnamed bool

	mu     sync.Mutex
	seen   []*http.Request
	mended bool
}

func start(t *testing.T, cfg proxy.Config) *rig {
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t}
	r.upstream = httptest.NewServer(r)
	t.Cleanup(r.upstream.Close)
	r.forwardTo(r.upstream.URL, cfg)
	return r
}

func (r *rig) forwardTo(url string, cfg proxy.Config) {
	var err error
	cfg.Pool, cfg.Logger = r.Pool, testenv.Logger(r.t)
	if !r.unnamed {
		cfg.Name = cmp.Or(cfg.Name, "proxy")
	}
	cfg.Upstream, err = proxy.ParseUpstream(url + "/api")
	check(r.t, err)
	r.proxy, err = proxy.New(cfg)
	check(r.t, err)
	r.t.Cleanup(r.proxy.Close)
}

func (r *rig) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	r.mu.Lock()
	r.seen = append(r.seen, req)
	n, what := len(r.seen), strings.TrimPrefix(req.URL.Path, "/api/")
	if r.mended {
		what = "201"
	}
	r.mu.Unlock()
	switch what {
	case "drop":
		panic(http.ErrAbortHandler)
	case "hang":
		<-req.Context().Done()
	case "cut":
		w.Header().Set("Content-Length", "100")
	case "large":
		_, _ = w.Write(make([]byte, 2<<20))
	default:
		status, _ := strconv.Atoi(what)
		w.Header().Set("Set-Cookie", "session=secret")
		w.Header().Set("Location", r.upstream.URL+"/elsewhere")
		w.WriteHeader(status)
	}
	_, _ = fmt.Fprintf(w, "call %d: %s", n, body)
}

func (r *rig) mend() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mended = true
}

func (r *rig) calls(want int) []*http.Request {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.seen) != want {
		r.t.Fatalf("the upstream saw %d calls, want %d", len(r.seen), want)
	}
	return r.seen
}

// send fails the test unless the answer has the status and holds the text.
func (r *rig) send(line, key, body string, status int, text string, header ...string) *httptest.ResponseRecorder {
	r.t.Helper()
	method, target, _ := strings.Cut(line, " ")
	req, w := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	if key != "" {
		req.Header.Set(semel.HeaderKey, key)
	}
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	if r.proxy.ServeHTTP(w, req); w.Code != status || !strings.Contains(w.Body.String(), text) {
		r.t.Errorf("%s %q: got %d %.300q, want %d with %q", line, key, w.Code, w.Body, status, text)
	}
	return w
}

func TestForwardsOnce(t *testing.T) {
	r := start(t, proxy.Config{})
	credentials := []string{"Authorization", "Bearer secret", "Cookie", "secret", semel.HeaderScope, "claimed"}
	first := r.send("POST /201?token=secret;a", "k", "\xff", 201, "call 1: \xff", credentials...)
	again := r.send("POST /201?token=secret;a", "k", "\xff", 201, "call 1: \xff", credentials...)
	if first.Header().Get("Set-Cookie") == "" || again.Header().Get("Set-Cookie") != "" || again.Header().Get("Location") == "" {
		t.Errorf("got the headers %v and then %v", first.Header(), again.Header())
	}
	seen := r.calls(1)[0]
	reference := testenv.Value[string](r.Env, `SELECT id::text FROM semel.journal_effects WHERE state = 'done'`)
	if got, want := fmt.Sprint(seen.RequestURI, seen.Header["Authorization"], seen.Header[semel.HeaderScope], seen.Header["Semel-Reference"]),
		"/api/201?token=secret;a[Bearer secret] [] ["+reference+"]"; got != want {
		t.Errorf("the upstream saw %s, want %s", got, want)
	}
	if r.Count(`SELECT count(*) FROM semel.journal_effects e, semel.task_keys k WHERE position('secret' IN e.input || e.output || k.result || k.scope::bytea) = 0`) != 1 {
		t.Error("a credential was stored")
	}

	// As if the proxy had died between the ledger's commit and the key's.
	r.Exec(`DELETE FROM semel.task_keys`)
	r.send("POST /201?token=secret;a", "k", "\xff", 201, "call 1: \xff", credentials...)
	for range 2 {
		r.send("POST /307", "redirect", "a", 307, "call 2: a")
		r.send("DELETE /404", "refusal", "", 404, "call 3")
		r.send("POST /201", "refusal", "", 201, "call 4", semel.HeaderHop, "h")
	}
	r.send("GET /200", "", "", 200, "call 5")
	r.send("GET /200", "", "", 200, "call 6")
	r.send("POST /201", "", "", 400, "key_missing")
	r.calls(6)
}

func TestUnknownOutcomeIsHeld(t *testing.T) {
	for what, c := range map[string]struct {
		resolve string
		status  int
		text    string
		calls   int
		timeout time.Duration
	}{
		"drop": {`state = 'failed'`, 201, "call 2", 2, 0},
		"hang": {`state = 'done', output = 'null'`, 204, "", 1, 5 * time.Second},
		"cut":  {`state = 'done', output = '{"status":"paid"}'`, 200, `{"status":"paid"}`, 1, 0},
		"500":  {`state = 'done', output = '{"status":201,"body":"by hand"}'`, 201, "by hand", 1, 0},
		"424":  {`state = 'failed'`, 201, "call 2", 2, 0},
		"499":  {`state = 'failed'`, 201, "call 2", 2, 0},
		"502":  {`state = 'done', input = '` + schema.Erased + `', output = '` + schema.Erased + `'`, 410, `"erased"`, 1, 0},
		"503":  {`state = 'rejected'`, 410, "given_up", 1, 0},
	} {
		t.Run(what, func(t *testing.T) {
			r := start(t, proxy.Config{Timeout: c.timeout})
			r.send("POST /"+what, "k", "a", 502, `"held"`)
			r.mend()
			r.send("POST /"+what, "k", "a", 502, `"held"`)
			r.send("POST /"+what, "k", "b", 422, "key_reused")
			r.send("POST /"+what, "k", "a", 502, `"held"`)
			r.calls(1)
			r.Exec(`UPDATE semel.journal_effects SET ` + c.resolve + ` WHERE state = 'unknown'`)
			for range 2 {
				r.send("POST /"+what, "k", "a", c.status, c.text)
			}
			r.calls(c.calls)
		})
	}
}

func TestRefusalMayBeRetried(t *testing.T) {
	r := start(t, proxy.Config{Refusals: []int{503, 423}})
	statuses := []int{401, 407, 421, 429, 423, 503}
	for _, status := range statuses {
		r.send(fmt.Sprint("POST /", status), strconv.Itoa(status), "", status, "call")
	}
	r.mend()
	for _, status := range statuses {
		r.send(fmt.Sprint("POST /", status), strconv.Itoa(status), "", 201, "call")
	}
	r.calls(2 * len(statuses))
}

func TestUnreachedUpstreamMayBeRetried(t *testing.T) {
	r := start(t, proxy.Config{})
	// A handshake that fails is the surest way to have no connection.
	wire, err := wirefault.Start(r.upstream.Listener.Addr().String())
	check(t, err)
	defer wire.Close()
	wire.Cut()
	r.forwardTo("https://"+wire.Addr(), proxy.Config{})
	r.send("POST /201", "k", "", 503, "not_sent")
	r.send("GET /201", "", "", 503, "not_sent")
	r.forwardTo(r.upstream.URL, proxy.Config{})
	r.send("POST /201", "k", "", 201, "call 1")
}

func TestOversizeResponseIsNotFetchedAgain(t *testing.T) {
	r := start(t, proxy.Config{})
	for range 2 {
		r.send("POST /large", "k", "", 500, "The upstream answered 200")
	}
	r.calls(1)
}

func TestForwardsOnlyToTheUpstream(t *testing.T) {
	r := start(t, proxy.Config{})
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("another server was called") }))
	defer other.Close()
	r.send("POST "+other.URL+"/201", "k", "", 201, "call 1")
	r.send("GET "+other.URL+"/200", "", "", 200, "call 2")
	for _, line := range []string{"CONNECT " + other.Listener.Addr().String(), "GET /../x", "POST /a/%2e%2e/%2E%2E/x", "GET /..;/x"} {
		r.send(line, "other", "", 400, "request_unreadable")
	}
	r.calls(2)
	for _, url := range []string{"", "localhost:80", "ftp://a", "http://", "http://u:secret@a", "http://a?b", "http://a#b", "http://a\n"} {
		if _, err := proxy.ParseUpstream(url); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("the upstream %q gave %v", url, err)
		}
	}
}
