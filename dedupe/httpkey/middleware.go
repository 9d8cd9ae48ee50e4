package httpkey

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/internal/task"
)

// HeaderReplayed is set to "true" on a response that comes from the inbox.
const HeaderReplayed = "Idempotent-Replayed"

// Middleware runs a handler once for each key. It is safe for concurrent use,
// and needs no closing.
type Middleware struct {
	cfg    Config
	server *request.Server
}

// New checks cfg and fills in its defaults. It does not touch the database.
func New(cfg Config) (*Middleware, error) {
	switch {
	case cfg.Scope == nil && cfg.Trust == nil:
		return nil, request.ErrNoScopeRule
	case cfg.MaxRequestBytes < 0:
		return nil, errors.New("semel: Config.MaxRequestBytes is negative")
	}
	cfg.MaxRequestBytes = cmp.Or(cfg.MaxRequestBytes, request.DefaultMaxSize)
	cfg.Fields, cfg.Headers = slices.Clone(cfg.Fields), slices.Clone(cfg.Headers)
	for i, name := range cfg.Headers {
		cfg.Headers[i] = strings.ToLower(name)
	}
	cfg.Headers = slices.Compact(slices.Sorted(slices.Values(cfg.Headers)))
	server, err := request.NewServer(request.Config{
		Wait: cfg.Wait, Timeout: cfg.Timeout, MaxResponse: cfg.MaxResponseBytes,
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
// stored together with the handler's writes. A 4xx is stored without them. A
// 5xx, 401, 403, 408, 425, 429 or a panic stores nothing, and a retry runs the
// handler again; effects and memos under the request's context are kept for it.
func (m *Middleware) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if problem := m.serve(w, r, next); problem != nil {
			problem.Write(w)
		}
	})
}

// Tx opens the transaction of the request that ctx belongs to, or returns the
// one that is open. It commits with the key and the response, after the handler
// has returned, and cannot be ended by hand. Until it is called, the request
// holds no connection; call effects and memos first.
func Tx(ctx context.Context) (pgx.Tx, error) { return request.Tx(ctx) }

func (m *Middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) *request.Problem {
	r, id, problem := m.identify(r)
	var b *body
	if problem == nil && m.cfg.Key != nil && !request.SafeMethod(r.Method) {
		b, problem = m.readBody(w, r)
		if problem != nil {
			return problem
		}
		r = r.WithContext(r.Context())
		r.Body = io.NopCloser(bytes.NewReader(b.sent))
		id.Key, problem = m.findKey(r, b.plain)
	}
	unprotected := problem == nil && id.Key == "" && m.cfg.Optional && !m.cfg.MakeKey
	switch {
	case request.SafeMethod(r.Method), unprotected:
		next.ServeHTTP(w, r.WithContext(semel.NewContext(r.Context(), semel.Identity{Scope: id.Scope})))
		return nil
	case problem != nil:
		return problem
	case id.Key == "" && !m.cfg.MakeKey:
		return request.KeyMissing()
	case id.Key == "":
		id.Key = semel.NewKey()
		w.Header().Set(semel.HeaderKey, id.Key)
	}
	if b == nil {
		b, problem = m.readBody(w, r)
	}
	if problem != nil {
		return problem
	}
	return m.serveOnce(w, r, id, *b, next)
}

func (m *Middleware) serveOnce(w http.ResponseWriter, r *http.Request, id semel.Identity, b body, next http.Handler) *request.Problem {
	rec := newRecorder(m.server.MaxResponse, r.Header)
	call := request.Request{Route: cmp.Or(r.Pattern, "HTTP"), Identity: id, Header: r.Header}
	call.Fingerprint, call.Sent = m.fingerprint(r, b), m.asSent(r, b)
	sent := b.sent
	first, problem := m.server.Serve(r.Context(), call, func(ctx context.Context) ([]byte, request.Verdict) {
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
	case first == nil:
		send(w, r, &rec.response)
		return nil
	}
	stored := request.Decode(request.FormatHTTP, first)
	if stored == nil || stored.Status < http.StatusOK {
		return request.Unreadable()
	}
	replay(w, r, stored)
	return nil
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

func (m *Middleware) readBody(w http.ResponseWriter, r *http.Request) (*body, *request.Problem) {
	limit := int64(m.cfg.MaxRequestBytes)
	var sent []byte
	var err error
	if r.Body != nil && r.ContentLength <= limit {
		err = httpwait.ReadWithin(w, r, m.server.Timeout, func() (err error) {
			sent, err = io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
			return err
		})
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok || r.ContentLength > limit {
		if ok {
			limit = tooLarge.Limit
		}
		return nil, &request.Problem{Code: request.CodeRequestTooLarge, Detail: fmt.Sprintf("The body is over the limit of %d bytes.", limit)}
	}
	if err != nil {
		return nil, &request.Problem{Code: request.CodeBadRequest, Detail: "The body could not be read to its end."}
	}
	if len(sent) == 0 && (r.PostForm != nil || r.MultipartForm != nil) {
		return drainedBody(r), nil
	}
	return &body{sent: sent, plain: httpbody.Plain(r.Header, sent, maxInflation*min(limit, math.MaxInt32))}, nil
}
