package httpkey_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestRepeatGetsTheFirstResponse(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Link"] = []string{"<a>", "<\xff>"}
		w.Header().Set("Set-Cookie", "session=secret")
		w.WriteHeader(http.StatusEarlyHints)
		created(w, r)
		w.Header().Set("X-Too-Late", "1")
		_, _ = io.Copy(w, r.Body)
	})
	first := s.post("k 1", `{"a":1,"b":2}`).is(t, 201, "")
	again := s.post(`"k 1"`, "{ \"b\": 2.0,\n\"a\": 1 }").is(t, 201, "")
	if first.replayed() || first.header.Get("Set-Cookie") == "" || !strings.HasSuffix(first.body, `{"a":1,"b":2}`) {
		t.Errorf("the first response is %+v", first)
	}
	if !again.replayed() || again.body != first.body || strings.Join(again.header["Link"], "") != "<a><\xff>" ||
		again.header.Get("Content-Type") != first.header.Get("Content-Type") || again.header.Get("Set-Cookie")+again.header.Get("X-Too-Late") != "" {
		t.Errorf("the repeat got %+v after %+v", again, first)
	}
	if s.count(`SELECT count(*) FROM semel.task_keys WHERE position('secret' IN result) > 0`) != 0 {
		t.Error("the cookie was stored")
	}
	s.expect(1, 1)
	s.post("K 1", `{"a":1,"b":2}`).is(t, 201, "")
	s.expect(2, 2)
}

func TestBadKeys(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, created)
	s.post("", "").is(t, 400, "key_missing")
	for _, key := range []string{`""`, `" "`, `"open`, `"a"b`, "a\tb", "\xff", strings.Repeat("k", 256)} {
		s.post(key, "").is(t, 400, "key_invalid")
	}
	s.post("a", "", semel.HeaderKey, "b").is(t, 400, "key_invalid")
	s.post("a", "", semel.HeaderHop, "\xff").is(t, 400, "key_invalid")
	s.expect(0, 0)
	for _, key := range []string{strings.Repeat("k", 255), "ключ", `'); DROP TABLE orders; --`} {
		s.post(key, "").is(t, 201, "")
	}
	s.expect(3, 3)
}

func TestKeyReusedForAnotherRequest(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Headers: []string{"X-Currency"}}, created)
	send := func(line, body string, header ...string) answer {
		return s.send(t.Context(), line, "k", strings.NewReader(body), header...)
	}
	first := send("POST /a/b?x=1", "1").is(t, 201, "")
	for _, other := range []answer{
		send("PUT /a/b?x=1", "1"), send("POST /a/c?x=1", "1"), send("POST /a%2Fb?x=1", "1"), send("POST /a/b?x=2", "1"),
		send("POST /a/b", "1"), send("POST /a/b?x=1", "2"), send("POST /a/b?x=1", ""), send("POST /a/b?x=1", "1", "X-Currency", "EUR"),
	} {
		other.is(t, 422, "key_reused")
	}
	if again := send("POST /a/b?x=1", "1", "X-Other", "1"); again.body != first.body {
		t.Errorf("after the conflicts, the repeat got %+v", again)
	}
	s.expect(1, 1)
}

func TestFieldsDecideWhatIsTheSame(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Fields: []string{"cents"}}, created)
	s.post("k", `{"cents":5,"note":"a"}`).is(t, 201, "")
	s.post("k", `{"cents":5,"note":"b"}`).is(t, 201, "")
	s.post("k", `{"cents":6,"note":"a"}`).is(t, 422, "key_reused")
	s.expect(1, 1)
}

func TestFiftyAtOnceEnterOnce(t *testing.T) {
	t.Parallel()
	for _, wait := range []time.Duration{0, testenv.Timeout} {
		t.Run(fmt.Sprint("wait ", wait), func(t *testing.T) {
			t.Parallel()
			g := newGate(t)
			s := serve(t, httpkey.Config{Wait: wait}, func(w http.ResponseWriter, r *http.Request) {
				g.pass()
				created(w, r)
			})
			answers := make(chan answer, 50)
			for range cap(answers) {
				go func() { answers <- s.post("k", "{}") }()
			}
			testenv.Receive(t, "the handler", g.reached)
			left := cap(answers)
			for ; wait == 0 && left > 1; left-- {
				if busy := testenv.Receive(t, "a 409", answers).is(t, 409, "running"); busy.header.Get("Retry-After") != "1" {
					t.Errorf("a 409 has the header %v", busy.header)
				}
			}
			s.post("k", "[]").is(t, 422, "key_reused")
			g.open()
			bodies, fresh := map[string]bool{}, 0
			for range left {
				a := testenv.Receive(t, "a response", answers).is(t, 201, "")
				if bodies[a.body] = true; !a.replayed() {
					fresh++
				}
			}
			if len(bodies) != 1 || fresh != 1 {
				t.Errorf("got %d bodies and %d first responses, want one of each", len(bodies), fresh)
			}
			s.expect(1, 1)
		})
	}
}

func TestCallersAreKeptApart(t *testing.T) {
	t.Parallel()
	trust := func(r *http.Request) bool { return r.Header.Get("X-Tenant") == "gateway" }
	s := serve(t, httpkey.Config{Trust: trust}, func(w http.ResponseWriter, r *http.Request) {
		id := semel.FromContext(r.Context())
		_, _ = fmt.Fprintf(w, "%s|%s|%s|%s", id.Scope, id.Root, id.Hop, r.Header.Get(semel.HeaderScope))
	})
	claims := []string{semel.HeaderScope, "acme", semel.HeaderRoot, "r"}
	for _, c := range []struct {
		line, key string
		header    []string
		want      string
		replayed  bool
	}{
		{"POST /", "k", []string{"X-Tenant", "acme"}, "acme|||", false},
		{"POST /", "k", append(claims, "X-Tenant", "rival"), "rival|||", false},
		{"POST /", "k", claims, "|||", false},
		{"POST /", "k", append(claims, "X-Tenant", "gateway"), "acme|||", true},
		{"POST /", "k", append(claims, "X-Tenant", "gateway", semel.HeaderHop, "h"), "acme|r|h|acme", false},
		{"GET /", "k", append(claims, "X-Tenant", "rival"), "rival|||", false},
		{"GET /", `"bad`, append(claims, "X-Tenant", "gateway"), "acme|||acme", false},
	} {
		if got := s.send(t.Context(), c.line, c.key, nil, c.header...); got.body != c.want || got.replayed() != c.replayed {
			t.Errorf("%s %q got %q, replayed %t; want %q, %t", c.line, c.header, got.body, got.replayed(), c.want, c.replayed)
		}
	}
	s.post("k", "", "X-Tenant", "stranger").is(t, 403, "caller_unknown")
	s.post("k", "", "X-Tenant", strings.Repeat("t", 256)).is(t, 403, "caller_unknown")
}

func TestRequestsWithNoKey(t *testing.T) {
	t.Parallel()
	optional := serve(t, httpkey.Config{Optional: true}, func(w http.ResponseWriter, r *http.Request) {
		_, err := httpkey.Tx(r.Context())
		_, _ = fmt.Fprint(w, err)
	})
	for range 2 {
		if got := optional.post("", "").is(t, 200, ""); !strings.Contains(got.body, semel.ErrNoKey.Error()) {
			t.Errorf("Tx without a key gave %q", got.body)
		}
	}
	optional.post(`"bad`, "").is(t, 400, "key_invalid")
	optional.expect(2, 0)

	making := serve(t, httpkey.Config{MakeKey: true, Pool: optional.pool}, created)
	first := making.post("", "").is(t, 201, "")
	if again := making.post(first.header.Get(semel.HeaderKey), ""); !again.replayed() || again.body != first.body {
		t.Errorf("the key that was made got %+v after %+v", again, first)
	}
	making.post("", "").is(t, 201, "")
	making.expect(2, 2)
}

func TestSizesAreBounded(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{MaxRequestBytes: 10, MaxResponseBytes: 100}, func(w http.ResponseWriter, r *http.Request) {
		order(r.Context())
		for size := len(must(io.ReadAll(r.Body))); size != 1; size-- { // An empty body streams for ever.
			if _, err := io.WriteString(w, "0123456789"); err != nil {
				return
			}
			w.(http.Flusher).Flush()
		}
	})
	s.post("a", "0123456789a").is(t, 413, "request_too_large")
	chunked := io.MultiReader(strings.NewReader("0123456789a"))
	s.send(t.Context(), "POST /", "a", chunked).is(t, 413, "request_too_large")
	s.expect(0, 0)
	if got := s.post("a", "0123456789").is(t, 200, ""); len(got.body) != 90 {
		t.Errorf("a streamed response arrived as %q", got.body)
	}
	s.post("b", "").is(t, 500, "response_too_large")
	if !s.post("b", "").is(t, 500, "response_too_large").replayed() {
		t.Error("the failure was not replayed")
	}
	s.expect(2, 1)
}

func TestConfigIsChecked(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t, testenv.Database(t))
	for want, change := range map[string]func(*httpkey.Config){
		"Scope or":         func(c *httpkey.Config) { c.Trust = nil },
		"Pool":             func(c *httpkey.Config) { c.Pool = nil },
		"Name":             func(c *httpkey.Config) { c.Name = "" },
		"Retention":        func(c *httpkey.Config) { c.Retention = 23 * time.Hour },
		"Wait":             func(c *httpkey.Config) { c.Wait = -1 },
		"Timeout":          func(c *httpkey.Config) { c.Timeout = -1 },
		"MaxRequestBytes":  func(c *httpkey.Config) { c.MaxRequestBytes = -1 },
		"MaxResponseBytes": func(c *httpkey.Config) { c.MaxResponseBytes = 4<<20 + 1 },
	} {
		cfg := httpkey.Config{Pool: pool, Name: "shop", Trust: func(*http.Request) bool { return true }}
		change(&cfg)
		if _, err := httpkey.New(cfg); err == nil || !strings.Contains(err.Error(), "Config."+want) {
			t.Errorf("got %v, want an error about %s", err, want)
		}
	}
}
