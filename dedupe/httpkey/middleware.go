package httpkey

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/task"
)

// HeaderReplayed is Idempotent-Replayed, which is set to "true" on a response that comes from the inbox.
const HeaderReplayed = httpserve.HeaderReplayed

// Middleware runs a handler once for each key. It is safe for concurrent use,
// and needs no closing.
type Middleware struct {
	cfg    Config
	server *request.Server
}

// New checks cfg and fills in its defaults. It does not touch the database.
func New(cfg Config) (*Middleware, error) {
	if cfg.Scope == nil && cfg.Trust == nil {
		return nil, request.ErrNoScopeRule
	}
	cfg.Fields, cfg.Headers = slices.Clone(cfg.Fields), slices.Clone(cfg.Headers)
	for i, name := range cfg.Headers {
		cfg.Headers[i] = strings.ToLower(name)
	}
	cfg.Headers = slices.Compact(slices.Sorted(slices.Values(cfg.Headers)))
	server, err := request.NewServer(request.Config{
		Wait: cfg.Wait, Timeout: cfg.Timeout,
		MaxRequest: cfg.MaxRequestBytes, MaxResponse: cfg.MaxResponseBytes, MaxInFlight: cfg.MaxBytesInFlight,
		Engine: task.Config{
			Pool: cfg.Pool, Name: cfg.Name, Schema: cfg.Schema, Lease: cfg.Lease, Retention: cfg.Retention,
			Isolation: cfg.Isolation, OnBegin: cfg.OnBegin,
			Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
		},
	})
	if err != nil {
		return nil, err
	}
	return &Middleware{cfg: cfg, server: server}, nil
}

// Wrap protects next. Put it inside your authentication, since a replay does
// not reach next. GET, HEAD, OPTIONS and TRACE pass through.
//
// The response is held back until its fate is committed. A status below 400 is
// stored together with the handler's writes. A 4xx is stored without them. A 5xx,
// 401, 403, 407, 408, 421, 424, 425, 429, 460, 499 or a panic stores nothing, and a
// retry runs the handler again; effects and memos under the request's context are
// kept for it. With [Config.Key] that holds for every 4xx.
func (m *Middleware) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r, id, problem := m.identify(r)
		keyless := problem == nil && id.Key == "" && m.cfg.Key == nil
		if request.SafeMethod(r.Method) || keyless && m.passesKeyless() {
			next.ServeHTTP(w, r.WithContext(semel.NewContext(r.Context(), semel.Identity{Scope: id.Scope})))
			return
		}
		if keyless && !m.cfg.MakeKey {
			problem = request.KeyMissing()
		}
		httpserve.Serve(m.server, w, r, func(x *httpserve.Exchange) *request.Problem {
			if problem != nil {
				return problem
			}
			return m.serve(x, w, r, id, next)
		})
	})
}

func (m *Middleware) passesKeyless() bool { return m.cfg.Optional && !m.cfg.MakeKey }

// Tx opens the transaction of the request that ctx belongs to, or returns the
// one that is open. It commits with the key and the response, after the handler
// has returned, and cannot be ended by hand. Until it is called, the request
// holds no connection; call effects and memos first.
func Tx(ctx context.Context) (pgx.Tx, error) { return request.Tx(ctx) }

func (m *Middleware) serve(x *httpserve.Exchange, w http.ResponseWriter, r *http.Request, id semel.Identity, next http.Handler) *request.Problem {
	if problem := x.ReadBody(); problem != nil {
		return problem
	}
	r = r.WithContext(r.Context())
	r.Body = io.NopCloser(bytes.NewReader(x.Sent))
	call := request.Request{Route: cmp.Or(r.Pattern, "HTTP"), Identity: id, Header: r.Header}
	var badKey *request.Problem
	overloaded := x.Examine(func(c httpserve.Content) {
		if m.cfg.Key != nil {
			call.Identity.Key, badKey = m.findKey(r, c.Plain)
		}
		call.Fingerprint, call.Sent = c.Fingerprints(m.cfg.Headers, m.cfg.Fields)
	})
	switch {
	case overloaded != nil || badKey != nil:
		return cmp.Or(overloaded, badKey)
	case call.Identity.Key == "" && m.passesKeyless():
		next.ServeHTTP(w, r.WithContext(semel.NewContext(r.Context(), semel.Identity{Scope: id.Scope})))
		return nil
	case !x.Start(request.HeaderSize(r.Header)):
		return request.Overloaded()
	case call.Identity.Key == "":
		call.Identity.Key = semel.NewKey()
		w.Header().Set(semel.HeaderKey, call.Identity.Key)
	}
	return m.serveOnce(x, r, call, next)
}

func (m *Middleware) serveOnce(x *httpserve.Exchange, r *http.Request, call request.Request, next http.Handler) *request.Problem {
	rec, sent := newRecorder(m.server.MaxResponse, r.Header), x.Sent
	// A webhook's sender repeats its delivery until that succeeds, and cannot take a new key.
	rec.onlySuccesses = m.cfg.Key != nil
	first, problem := m.server.Serve(r.Context(), call, func(ctx context.Context) ([]byte, request.Verdict) {
		rec.grow = func(size int) bool { return x.Grow(ctx, size) }
		inner := r.WithContext(ctx)
		inner.Body = io.NopCloser(bytes.NewReader(sent))
		defer func() {
			// The server cleans up only after the request that it made.
			if form := inner.MultipartForm; form != nil && form != r.MultipartForm {
				_ = form.RemoveAll()
			}
		}()
		next.ServeHTTP(rec, inner)
		return rec.finish(ctx.Err() != nil)
	})
	switch {
	case problem != nil:
		return problem
	case first != nil:
		return x.ReplayStored(first)
	case rec.noRoom:
		return request.Overloaded()
	}
	return x.Respond(&rec.response)
}

// identify returns r without the claims that are not believed, so that neither
// Scope nor the handler can believe them.
func (m *Middleware) identify(r *http.Request) (*http.Request, semel.Identity, *request.Problem) {
	trusted := m.cfg.Trust != nil && m.cfg.Trust(r)
	if !trusted {
		r = r.WithContext(r.Context())
		r.Header = r.Header.Clone()
		request.DropClaims(r.Header)
	}
	var scope func() (string, error)
	if m.cfg.Scope != nil {
		scope = func() (string, error) { return m.cfg.Scope(r) }
	}
	header := r.Header
	if m.cfg.Key != nil {
		// Config.Key alone says which requests are one.
		header = header.Clone()
		header.Del(semel.HeaderKey)
		header.Del(semel.HeaderHop)
	}
	if request.SafeMethod(r.Method) {
		// A bad key must not cost a read its scope.
		header = http.Header{semel.HeaderScope: header.Values(semel.HeaderScope)}
	}
	id, problem := request.Incoming(header, trusted, scope)
	return r, id, problem
}
