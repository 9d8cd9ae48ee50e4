package httptasks

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
)

type route struct {
	method, path string
	serve        func(*call) *request.Problem
}

// routes are matched here and not by a ServeMux, which answers in plain text and with redirects.
var routes = []route{
	{http.MethodPost, "/submit/{subject}", (*call).submit},
	{http.MethodGet, "/tasks/{key}", (*call).state},
	{http.MethodGet, "/tasks/{key}/events", (*call).events},
	{http.MethodPost, "/tasks/{key}/signals/{name}", (*call).signal},
	{http.MethodPost, "/tasks/{key}/messages/{name}", (*call).message},
	{http.MethodPost, "/tasks/{key}/cancel", (*call).cancel},
}

// call is one request.
type call struct {
	*Handler
	x *httpserve.Exchange
	w http.ResponseWriter
	r *http.Request
	// ctx is the request's, with the caller's scope and no other identity.
	ctx context.Context

	scope, key, subject, name string
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	httpserve.Serve(h.server, w, r, func(x *httpserve.Exchange) *request.Problem {
		c := &call{Handler: h, x: x, w: w, r: r}
		if problem := c.admit(); problem != nil {
			return problem
		}
		serve, problem := c.findRoute()
		if problem != nil {
			return problem
		}
		return serve(c)
	})
}

// admit finds out who the caller is.
func (c *call) admit() *request.Problem {
	if c.origins.Check(c.r) != nil {
		return &request.Problem{Code: request.CodeCrossOrigin, Detail: "A page of another origin may not send this request."}
	}
	id, problem := request.Incoming(nil, false, func() (string, error) { return c.cfg.Scope(c.r) })
	if problem != nil {
		return problem
	}
	c.scope, c.ctx = id.Scope, semel.WithScope(semel.NewContext(c.r.Context(), semel.Identity{}), id.Scope)
	if !c.x.Start(request.HeaderSize(c.r.Header)) {
		return request.Overloaded()
	}
	return nil
}

// findRoute does not call what it finds, so that its frame is not on the stack of each idle reader.
func (c *call) findRoute() (serve func(*call) *request.Problem, problem *request.Problem) {
	// EscapedPath alone would turn %2F into a slash, if the path also has a byte that was left unescaped.
	path := cmp.Or(c.r.URL.RawPath, c.r.URL.EscapedPath())
	for _, route := range routes {
		values, matches := match(route.path, path)
		if !matches {
			continue
		}
		c.key, c.subject, c.name = values["{key}"], values["{subject}"], values["{name}"]
		if c.r.Method != route.method && (c.r.Method != http.MethodHead || route.method != http.MethodGet) {
			c.w.Header().Set("Allow", strings.Replace(route.method, "GET", "GET, HEAD", 1))
			return nil, &request.Problem{Code: request.CodeWrongMethod, Detail: fmt.Sprintf("%s takes %s.", route.path, route.method)}
		}
		if err := (semel.Identity{Key: c.key}).Validate(); err != nil && c.key != "" {
			return nil, &request.Problem{Code: request.CodeKeyInvalid, Detail: "The path has an " + err.Error() + "."}
		}
		return route.serve, nil
	}
	return nil, &request.Problem{Code: request.CodeNoRoute, Detail: fmt.Sprintf(
		"There is no route %s. Paths begin with /submit/SUBJECT or /tasks/KEY, and a slash in a key or a name is written %%2F.", text.Clip(path, 100))}
}

// match returns the segments of an escaped path that stand where the pattern has braces.
func match(pattern, path string) (values map[string]string, matches bool) {
	wanted := strings.Split(pattern[1:], "/")
	segments := strings.SplitN(strings.TrimPrefix(path, "/"), "/", len(wanted)+1)
	if len(segments) != len(wanted) {
		return nil, false
	}
	values = map[string]string{}
	for i, want := range wanted {
		segment, err := url.PathUnescape(segments[i])
		if err != nil || segment == "" || want[0] != '{' && segment != want {
			return nil, false
		}
		values[want] = segment
	}
	return values, true
}

// headerKey is the request's Idempotency-Key, which may be absent.
func (c *call) headerKey() (string, *request.Problem) {
	id, problem := request.Incoming(http.Header{semel.HeaderKey: c.r.Header.Values(semel.HeaderKey)}, true, nil)
	return id.Key, problem
}

// bounded is the context for one exchange with Postgres or NATS.
func (c *call) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(c.ctx, patience)
}

// failed logs the error of a server, which the caller is not shown.
func (c *call) failed(err error) *request.Problem {
	if c.ctx.Err() == nil {
		c.server.Engine.Logger.ErrorContext(c.ctx, "semel: request not finished", "key", c.key, "scope", c.scope, "error", err)
	}
	if pg.Misconfigured(err) {
		return &request.Problem{Code: request.CodeFailed, Detail: "The server cannot use its database. The cause is in its log."}
	}
	return request.Unavailable(0)
}

func badRequest(format string, args ...any) *request.Problem {
	return &request.Problem{Code: request.CodeBadRequest, Detail: fmt.Sprintf(format, args...)}
}
