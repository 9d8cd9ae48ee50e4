package proxy_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestAnotherCallersKeyIsRefused(t *testing.T) {
	r := start(t, proxy.Config{})
	names := []string{"Authorization", "X-Api-Key", "Cookie", "X-Auth-Token", "X-Tenant", "X-Forwarded-User", "X-Forwarded-Host", semel.HeaderScope}
	for _, name := range names {
		first := r.send("POST /201", name, "", 201, "call", name, "ann").Body.String()
		for _, other := range [][]string{{name, "bob"}, nil} {
			w := r.send("POST /201", name, "", 422, "headers "+name+". ", other...)
			if !strings.Contains(w.Body.String(), "--scope-header") || strings.Contains(w.Body.String(), first) || w.Header().Get("Location") != "" {
				t.Errorf("the other caller got %v %s", w.Header(), w.Body)
			}
		}
		r.send("POST /201", name, "", 201, first, name, "ann", "Traceparent", "t", "X-Request-Id", "2", "X-Retry-Count", "1", "X-Forwarded-For", "10.0.0.2")
	}
	r.calls(len(names))
}

func TestOnlyACallThatMayHaveRunBindsItsCaller(t *testing.T) {
	r := start(t, proxy.Config{})
	old, renewed := []string{"Authorization", "old"}, []string{"Authorization", "renewed"}
	r.send("POST /500", "held", "", 502, `"held"`, old...)
	r.send("POST /401", "expired", "", 401, "", old...)
	r.mend()
	r.send("POST /500", "held", "", 422, "caller_differs", renewed...)
	r.send("POST /401", "expired", "", 201, "call 3", renewed...)
	r.send("POST /401", "expired", "", 201, "call 3", renewed...)
	r.send("POST /401", "expired", "", 422, "caller_differs", old...)

	r.Exec(`UPDATE semel.journal_effects SET state = 'failed' WHERE state = 'unknown'`)
	r.send("POST /500", "held", "", 201, "call 4", renewed...)
	r.calls(4)
}

// atOnce returns what each of n callers is told under one key.
func atOnce(n int, key string, prepare func(i int, req *http.Request) *proxy.Proxy) []*httptest.ResponseRecorder {
	answers := make([]*httptest.ResponseRecorder, n)
	var callers sync.WaitGroup
	for i := range n {
		callers.Go(func() {
			req := httptest.NewRequest(http.MethodPost, "/201", nil)
			req.Header.Set(semel.HeaderKey, key)
			answers[i] = httptest.NewRecorder()
			prepare(i, req).ServeHTTP(answers[i], req)
		})
	}
	callers.Wait()
	return answers
}

func TestOfCallersWhoComeAtOnceOneIsAnswered(t *testing.T) {
	r := start(t, proxy.Config{Wait: time.Minute})
	for round := range 5 {
		answers := atOnce(6, fmt.Sprint("k", round), func(i int, req *http.Request) *proxy.Proxy {
			req.Header.Set("X-User", fmt.Sprint(i%3))
			return r.proxy
		})
		user := r.calls(round + 1)[round].Header.Get("X-User")
		for i, w := range answers {
			if own := fmt.Sprint(i%3) == user; own && w.Code != 201 || !own && w.Code != 422 {
				t.Errorf("user %s's call was made, and user %d got %d %s", user, i%3, w.Code, w.Body)
			}
		}
	}
}

func TestTheOwnerSaysWhoACallerIs(t *testing.T) {
	for header, cfg := range map[string]proxy.Config{"X-Tenant": {ScopeHeaders: []string{"x-tenant"}}, semel.HeaderScope: {TrustScope: true}} {
		t.Run(header, func(t *testing.T) {
			r := start(t, proxy.Config{})
			r.send("POST /201", "before", "", 201, "call 1", header, "a", "Authorization", "old")
			r.send("POST /500", "held before", "", 502, "held", header, "a", "Authorization", "old")

			r.forwardTo(r.upstream.URL, cfg)
			r.send("POST /201", "before", "", 201, "call 1", header, "a", "Authorization", "new")
			r.send("POST /500", "held before", "", 502, "held", header, "a", "Authorization", "new")
			r.send("POST /201", "before", "", 422, "caller_differs", "Authorization", "old")
			r.send("POST /201", "before", "", 201, "call 3", header, "b", "Authorization", "old")
			r.send("POST /201", "k", "", 201, "call 4", header, "a", "Authorization", "old")
			r.send("POST /201", "k", "", 201, "call 4", header, "a", "Authorization", "new")
			r.send("POST /201", "k", "", 201, "call 5", header, "b", "Authorization", "new")

			r.forwardTo(r.upstream.URL, proxy.Config{})
			r.send("POST /201", "k", "", 422, "caller_differs", header, "a", "Authorization", "new")
			r.calls(5)
		})
	}
}

func TestCallersWithoutTheNamedHeaderAreNotOne(t *testing.T) {
	r := start(t, proxy.Config{ScopeHeaders: []string{"X-Tennant"}})
	r.send("POST /201", "k", "", 201, "call 1", "X-Tenant", "a")
	r.send("POST /201", "k", "", 422, "caller_differs", "X-Tenant", "b")
	r.send("POST /201", "k", "", 201, "call 1", "X-Tenant", "a")
}

func TestAnUpstreamThatHasMovedIsNotSentARequestAgain(t *testing.T) {
	r := start(t, proxy.Config{})
	moved := httptest.NewServer(r)
	defer moved.Close()
	r.unnamed = true
	r.forwardTo(r.upstream.URL, proxy.Config{})
	before := r.proxy
	r.send("POST /201", "k", "", 201, "call 1")
	r.send("POST /201", "reused", "", 201, "call 2")
	r.send("POST /500", "held", "", 502, "held")

	r.forwardTo(moved.URL, proxy.Config{})
	after := r.proxy
	r.send("POST /201", "k", "", 422, "--name")
	r.send("POST /201", "k", "", 422, "--name", "Authorization", "renewed", "Cookie", "renewed")
	r.send("POST /500", "held", "", 422, "--name")
	r.send("POST /201", "reused", "another request", 201, "call 4")

	r.forwardTo(moved.URL, proxy.Config{Name: before.Name()})
	r.send("POST /201", "k", "", 201, "call 1")
	r.forwardTo(moved.URL, proxy.Config{Name: "another service"})
	r.send("POST /201", "k", "", 201, "call 5")

	for round := range 10 {
		answers := atOnce(2, fmt.Sprint("race", round), func(i int, _ *http.Request) *proxy.Proxy { return []*proxy.Proxy{before, after}[i] })
		if answers[0].Code == 201 && answers[1].Code == 201 {
			t.Error("both proxies forwarded a request that came to them at once")
		}
	}
}

// Such a call has its caller's token in its scope, and the cookie in its fingerprint.
func TestACallOfAnEarlierSchemaVersionHasItsScopeForACaller(t *testing.T) {
	r := start(t, proxy.Config{ScopeHeaders: []string{"Authorization", "X-Api-Key"}})
	ann := []string{"Authorization", "ann", "Cookie", "c"}
	for _, status := range []string{"201", "500"} {
		r.send("POST /"+status, status, "", map[string]int{"201": 201, "500": 502}[status], "", ann...)
		ofRequest, _ := canon.Fingerprint("POST /"+status+"\ncookie: c", nil)
		r.Exec(`UPDATE semel.journal_effects SET input = $2 WHERE key = $1`, status, fmt.Appendf(nil, `{"fingerprint":"%x"}`, ofRequest))
		r.Exec(`UPDATE semel.task_keys SET fingerprint = $2, content_fingerprint = NULL WHERE key = $1`, status, ofRequest)
	}
	r.forwardTo(r.upstream.URL, proxy.Config{})
	for status, want := range map[string]int{"201": 201, "500": 502} {
		r.send("POST /"+status, status, "", want, "", ann...)
		r.send("POST /"+status, status, "", 422, "caller_differs", "Authorization", "renewed", "Cookie", "c")
		r.send("POST /"+status, status, "", 422, "caller_differs")
		r.send("POST /"+status, status, "", 422, "key_reused", "Authorization", "ann", "Cookie", "other")
	}
	r.forwardTo(r.upstream.URL, proxy.Config{ScopeHeaders: []string{"X-Tenant"}})
	r.send("POST /201", "201", "", 201, "call 1", append(ann, "X-Tenant", "a")...)
	r.calls(2)
}

func TestAResponseIsStoredOnceAndWhole(t *testing.T) {
	r := start(t, proxy.Config{})
	bodies := map[string]string{
		"text": strings.Repeat(`{"a":"<é>"}`+"\n", 1<<14), "binary": strings.Repeat("\xff\x00", 1<<16), "escapes": strings.Repeat("\x01\u2028", 1<<20-1<<10),
	}
	const latin1 = "attachment; filename=caf\xe9"
	r.inFrontOf(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Disposition", latin1)
		_, _ = w.Write([]byte(bodies[req.Header.Get(semel.HeaderKey)]))
	}, time.Minute)
	for key, body := range bodies {
		for _, replayed := range []string{"", "true"} {
			w := r.send("POST /", key, "", 200, "")
			if w.Body.String() != body || w.Header().Get("Content-Disposition") != latin1 || w.Header().Get("Idempotent-Replayed") != replayed {
				t.Errorf("%s: got %d bytes of %d, and %q", key, w.Body.Len(), len(body), w.Header())
			}
		}
	}
	if size := testenv.Value[int](r.Env, `SELECT max(length(result)) FROM semel.task_keys`); size > 1 {
		t.Errorf("a key has a result of %d bytes", size)
	}
}
