package httpkey_test

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
)

func TestWhatIsPropagated(t *testing.T) {
	t.Parallel()
	id := semel.Identity{Key: "k", Scope: "acme", Hop: "h", Root: "r", Parent: "p"}
	span := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}})
	ctx := semel.NewContext(trace.ContextWithSpanContext(t.Context(), span), id)
	copied := http.Header{}
	id.SetHeader(copied)
	own := http.Header{semel.HeaderKey: {"own"}}
	var refused semel.Identity

	for name, c := range map[string]struct {
		ctx       context.Context
		propagate bool
		method    string
		header    http.Header
		want      semel.Identity
	}{
		"third party, copied headers": {ctx, false, "POST", copied, semel.Identity{Key: "k"}},
		"third party, child":          {httpkey.Child(ctx, "a"), false, "POST", nil, semel.Identity{Key: id.Child("", "a").Key}},
		"third party, handoff":        {httpkey.Handoff(ctx, "a"), false, "POST", nil, refused},
		"child":                       {httpkey.Child(ctx, "a"), true, "POST", nil, id.Child("", "a")},
		"handoff":                     {httpkey.Handoff(ctx, "a"), true, "POST", nil, id.Handoff("", "a")},
		"plain program":               {ctx, true, "POST", nil, id},
		"own key":                     {ctx, true, "POST", own, semel.Identity{Key: "own", Scope: "acme", Root: "r", Parent: "k"}},
		"read":                        {ctx, true, "GET", nil, semel.Identity{Scope: "acme"}},
		"name and own key":            {httpkey.Child(ctx, "a"), true, "POST", own, refused},
		"own scope":                   {ctx, true, "POST", copied, refused},
		"empty name":                  {httpkey.Child(ctx, ""), true, "POST", nil, refused},
		"name and no task":            {httpkey.Child(t.Context(), "a"), true, "POST", nil, refused},
		"bad scope":                   {semel.WithScope(ctx, "a\nb"), true, "GET", nil, refused},
	} {
		t.Run(name, func(t *testing.T) {
			var sent http.Header
			transport := &httpkey.Transport{Propagate: c.propagate, Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
				sent = r.Header
				return &http.Response{Body: http.NoBody}, nil
			})}
			req := must(http.NewRequestWithContext(c.ctx, c.method, "http://127.0.0.1/", nil))
			req.Header = c.header.Clone()
			resp, err := transport.RoundTrip(req)
			if err == nil {
				_ = resp.Body.Close()
			}
			if got, _ := semel.FromHeader(sent); got != c.want || len(req.Header) != len(c.header) {
				t.Errorf("sent %+v (%v), want %+v; the caller's header is now %v", got, err, c.want, req.Header)
			}
			if c.want == refused {
				wantClass(t, err, semel.ClassPermanent)
			} else if traced := strings.Contains(sent.Get("Traceparent"), span.TraceID().String()); traced != c.propagate {
				t.Errorf("the trace was sent: %t", traced)
			}
		})
	}
}

func TestScopeDoesNotFollowARedirectElsewhere(t *testing.T) {
	t.Parallel()
	var reached atomic.Bool
	other, _ := provider(t, func(_ http.ResponseWriter, r *http.Request) {
		if reached.Store(true); r.Header.Get(semel.HeaderScope) != "" {
			t.Error("another server was told the scope")
		}
	})
	ours, transport := provider(t, func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, other.URL, http.StatusFound) })
	transport.Propagate = true
	req := must(http.NewRequestWithContext(semel.WithScope(t.Context(), "acme"), "GET", ours.URL, nil))
	resp, err := (&http.Client{Transport: transport}).Do(req)
	if err != nil || !reached.Load() {
		t.Fatalf("the read did not follow its redirect: %v", err)
	}
	_ = resp.Body.Close()
}

func TestTwoCallsDifferAndTheirRetriesDoNot(t *testing.T) {
	t.Parallel()
	stock := serve(t, httpkey.Config{Trust: func(*http.Request) bool { return true }}, created)
	client := &http.Client{Transport: &httpkey.Transport{Base: stock.server.Client().Transport, Propagate: true}}
	post := func(ctx context.Context) error {
		resp, err := client.Do(must(http.NewRequestWithContext(ctx, "POST", stock.server.URL, strings.NewReader("{}"))))
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		return httpkey.Check(resp)
	}
	front := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		wantClass(t, post(ctx), semel.ClassPermanent) // It has no name.
		for _, ctx := range []context.Context{httpkey.Child(ctx, "a"), httpkey.Child(ctx, "b"), httpkey.Handoff(ctx, "a"), httpkey.Handoff(ctx, "b")} {
			if err := post(ctx); err != nil {
				t.Error(err)
			}
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	for range 3 {
		front.post("k", "", "X-Tenant", "acme").is(t, 503, "")
	}
	front.expect(3, 0)
	stock.expect(4, 4)
	child := semel.Identity{Key: "k", Scope: "acme"}.Child("shop", "a")
	if n := stock.count(`SELECT count(*) FROM orders WHERE scope = 'acme' AND key IN ('k', '` + child.Key + `')`); n != 3 {
		t.Errorf("%d orders have the expected keys and scope, want 3", n)
	}
}
