// Package proxy gives idempotency keys to an HTTP service that cannot be changed. Each
// call to it goes through the effect ledger, which also keeps its response and who asked.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/task"
)

const (
	// DefaultTimeout bounds a call to the upstream.
	DefaultTimeout = 30 * time.Second
	// minResponse leaves room for the proxy's own answers.
	minResponse = 1 << 10
	// defaultPrefix begins a name that comes from the upstream's address.
	defaultPrefix = "proxy:"
	// callMemory is about what a request takes while it has a connection to the upstream.
	callMemory = 48 << 10
)

// Config is the flags of `semel proxy`, which document them.
type Config struct {
	Pool     *pgxpool.Pool
	Schema   string
	Upstream *url.URL
	Name     string

	ScopeHeaders []string
	TrustScope   bool
	// Refusals are statuses with which the upstream says that it did nothing.
	Refusals []int

	Timeout, Wait, Lease, Retention                     time.Duration
	MaxRequestBytes, MaxResponseBytes, MaxBytesInFlight int

	Logger        *slog.Logger
	MeterProvider metric.MeterProvider
}

// ParseUpstream reads the one URL that a proxy forwards to.
func ParseUpstream(raw string) (*url.URL, error) {
	// The URL is not quoted, since it may hold a password.
	u, err := url.Parse(raw)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return nil, errors.New("the upstream must be an http or https URL, such as http://127.0.0.1:9000")
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		return nil, errors.New("the upstream URL may have a path, but no user, query or fragment")
	}
	return u, nil
}

// Proxy is an [http.Handler].
type Proxy struct {
	cfg    Config
	server *request.Server
	// unnamed is set if the name comes from the upstream's address, and so changes with it.
	unnamed bool

	reads  *http.Transport
	writes *httpkey.Transport
	// passOn serves the requests that change nothing, within readers.
	passOn  http.Handler
	readers *request.Budget
}

// New checks cfg and fills in its defaults. It does not touch the database.
func New(cfg Config) (*Proxy, error) {
	unnamed := cfg.Name == ""
	cfg.Name = cmp.Or(cfg.Name, defaultPrefix+cfg.Upstream.Host+strings.TrimSuffix(cfg.Upstream.EscapedPath(), "/"))
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	cfg.MaxResponseBytes = cmp.Or(cfg.MaxResponseBytes, request.DefaultMaxSize)
	cfg.Logger = redact.Logger(cfg.Logger)
	if cfg.Timeout < 0 {
		return nil, errors.New("the timeout is negative")
	}
	if i := slices.IndexFunc(cfg.Refusals, func(status int) bool { return status < 400 || status > 599 }); i >= 0 {
		return nil, fmt.Errorf("status %d cannot mean that nothing was done; it must be 400 to 599", cfg.Refusals[i])
	}
	if cfg.MaxResponseBytes < minResponse || cfg.MaxResponseBytes > request.MaxResponse {
		return nil, fmt.Errorf("the limit on a response is %d bytes; it must be %d to %d", cfg.MaxResponseBytes, minResponse, request.MaxResponse)
	}
	server, err := request.NewServer(request.Config{
		Wait: cfg.Wait, Timeout: cfg.Timeout + min(time.Minute, math.MaxInt64-cfg.Timeout),
		MaxRequest: cfg.MaxRequestBytes, MaxResponse: cfg.MaxResponseBytes, MaxInFlight: cfg.MaxBytesInFlight,
		Engine: task.Config{
			Pool: cfg.Pool, Schema: cfg.Schema, Name: cfg.Name, Lease: cfg.Lease, Retention: cfg.Retention,
			Logger: cfg.Logger, MeterProvider: cfg.MeterProvider,
		},
	})
	if err != nil {
		return nil, err
	}

	// No proxy is taken from the environment, and nothing is decompressed.
	reads := &http.Transport{
		DialContext: (&net.Dialer{Timeout: cfg.Timeout}).DialContext, ForceAttemptHTTP2: true, DisableCompression: true,
		TLSHandshakeTimeout: cfg.Timeout, MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute, MaxResponseHeaderBytes: 256 << 10,
	}
	// On a kept connection, an upstream that closes it as idle just as a request
	// is written would make that outcome unknown, and cost a person's time.
	writes := reads.Clone()
	writes.DisableKeepAlives = true
	p := &Proxy{
		cfg: cfg, server: server, unnamed: unnamed,
		reads: reads, writes: &httpkey.Transport{Base: writes}, readers: request.NewBudget(server.MaxInFlight / 4),
	}
	p.passOn = &httputil.ReverseProxy{
		Rewrite: p.rewrite, Transport: readTransport{p}, ErrorLog: slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn),
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) { p.refuse(w, r, p.notSent(r.Context(), err)) },
	}
	return p, nil
}

// Name is the proxy's name in the inbox, and that of its effect in the ledger.
func (p *Proxy) Name() string { return p.cfg.Name }

// Limit returns a listener that bounds the memory of server's connections.
func (p *Proxy) Limit(server *http.Server, listener *net.TCPListener) net.Listener {
	return httpserve.Limit(server, listener, p.server.MaxInFlight/8*3, func(problem *request.Problem) {
		p.server.Count(context.Background(), problem)
	})
}

// Close closes the idle connections to the upstream.
func (p *Proxy) Close() { p.reads.CloseIdleConnections() }

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	segments := strings.FieldsFunc(r.URL.Path, func(r rune) bool { return r == '/' || r == '\\' || r == ';' })
	switch {
	case r.Method == http.MethodConnect || r.URL.Opaque != "" || slices.Contains(segments, ".."):
		p.refuse(w, r, &request.Problem{Code: request.CodeBadRequest, Detail: "The target must be a path below the upstream's, with no .. in it."})
	case request.SafeMethod(r.Method):
		p.serveRead(w, r)
	default:
		httpserve.Serve(p.server, w, r, func(x *httpserve.Exchange) *request.Problem {
			x.Patience = p.cfg.Timeout
			return (&write{Proxy: p, x: x, r: r}).serve()
		})
	}
}

func (p *Proxy) refuse(w http.ResponseWriter, r *http.Request, problem *request.Problem) {
	p.server.Count(r.Context(), problem)
	problem.Write(w)
}

func (p *Proxy) rewrite(r *httputil.ProxyRequest) {
	r.SetURL(p.cfg.Upstream)
	r.SetXForwarded()
	r.Out.URL.RawQuery = r.In.URL.RawQuery // Whole, as the fingerprint has it.
	r.Out.Header.Del(headerReference)
	if !p.cfg.TrustScope {
		request.DropClaims(r.Out.Header)
	}
}

// notSent answers for a request that has changed nothing, and has no response from the upstream.
func (p *Proxy) notSent(ctx context.Context, err error) *request.Problem {
	if ctx.Err() == nil {
		p.cfg.Logger.Warn("semel: the upstream did not answer", "key", semel.FromContext(ctx).Key, "error", err)
	}
	return &request.Problem{Code: request.CodeNotSent, RetryAfter: time.Second,
		Detail: "The upstream could not be reached or did not answer, and nothing was changed. Send the request again."}
}
