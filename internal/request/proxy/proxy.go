// Package proxy puts httpkey's middleware in front of a service that cannot be
// changed, and makes each call to that service through the effect ledger.
package proxy

import (
	"cmp"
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

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpwait"
)

const (
	// DefaultTimeout bounds a call to the upstream.
	DefaultTimeout = 30 * time.Second
	// minResponse leaves room for the proxy's own answers.
	minResponse = 1 << 10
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

	Timeout, Wait, Lease, Retention   time.Duration
	MaxRequestBytes, MaxResponseBytes int
	Logger                            *slog.Logger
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
	cfg     Config
	reads   *http.Transport
	writes  *httpkey.Transport
	handler http.Handler
}

// New checks cfg and fills in its defaults. It does not touch the database.
func New(cfg Config) (*Proxy, error) {
	cfg.Name = cmp.Or(cfg.Name, "proxy:"+cfg.Upstream.Host+strings.TrimSuffix(cfg.Upstream.EscapedPath(), "/"))
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	cfg.MaxResponseBytes = cmp.Or(cfg.MaxResponseBytes, request.DefaultMaxSize)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	if cfg.Timeout < 0 {
		return nil, errors.New("the timeout is negative")
	}
	if i := slices.IndexFunc(cfg.Refusals, func(status int) bool { return status < 400 || status > 599 }); i >= 0 {
		return nil, fmt.Errorf("status %d cannot mean that nothing was done; it must be 400 to 599", cfg.Refusals[i])
	}
	if cfg.MaxResponseBytes < minResponse || cfg.MaxResponseBytes > request.MaxResponse {
		return nil, fmt.Errorf("the limit on a response is %d bytes; it must be %d to %d", cfg.MaxResponseBytes, minResponse, request.MaxResponse)
	}
	keys := httpkey.Config{
		Pool: cfg.Pool, Schema: cfg.Schema, Name: cfg.Name, Logger: cfg.Logger,
		Wait: cfg.Wait, Lease: cfg.Lease, Retention: cfg.Retention, Timeout: cfg.Timeout + min(time.Minute, math.MaxInt64-cfg.Timeout),
		MaxRequestBytes: cfg.MaxRequestBytes, MaxResponseBytes: cfg.MaxResponseBytes,
		Scope: scopeBy(cfg.ScopeHeaders), Trust: func(*http.Request) bool { return cfg.TrustScope },
	}
	if len(cfg.ScopeHeaders) == 0 && !cfg.TrustScope {
		// A cookie may be the credential, yet changes too freely to be a scope: a
		// retry would run again. In the fingerprint it gets a 422 instead.
		keys.Scope, keys.Headers = scopeBy([]string{"Authorization", "X-Api-Key"}), []string{"Cookie"}
	}
	middleware, err := httpkey.New(keys)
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
	p := &Proxy{cfg: cfg, reads: reads, writes: &httpkey.Transport{Base: writes}}
	p.handler = middleware.Wrap(&httputil.ReverseProxy{
		Rewrite: p.rewrite, Transport: p, ErrorHandler: p.fail, ErrorLog: slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn),
	})
	return p, nil
}

// Name is the proxy's name in the inbox, and that of its effect in the ledger.
func (p *Proxy) Name() string { return p.cfg.Name }

// Close closes the idle connections to the upstream.
func (p *Proxy) Close() { p.reads.CloseIdleConnections() }

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	out := httpwait.NewWriter(w, r, p.cfg.Timeout)
	defer out.Finish()
	segments := strings.FieldsFunc(r.URL.Path, func(r rune) bool { return r == '/' || r == '\\' || r == ';' })
	if r.Method == http.MethodConnect || r.URL.Opaque != "" || slices.Contains(segments, "..") {
		(&request.Problem{Code: request.CodeBadRequest, Detail: "The target must be a path below the upstream's, with no .. in it."}).Write(out)
		return
	}
	p.handler.ServeHTTP(out, r.WithContext(request.WithClaimWait(r.Context(), p.cfg.Timeout)))
}

// scopeBy tells callers apart by a hash of headers, which keeps their
// credentials out of the tables.
func scopeBy(names []string) func(*http.Request) (string, error) {
	names = slices.Clone(names)
	for i, name := range names {
		names[i] = strings.ToLower(name)
	}
	slices.Sort(names)
	return func(r *http.Request) (string, error) {
		var parts []string
		for _, name := range names {
			values := r.Header.Values(name)
			if name == "host" {
				values = []string{r.Host}
			}
			for _, value := range values {
				parts = append(parts, name, value)
			}
		}
		if len(parts) == 0 {
			return "", nil
		}
		return digest.Hex("semel/caller/v1", parts...), nil
	}
}

func (p *Proxy) rewrite(r *httputil.ProxyRequest) {
	r.SetURL(p.cfg.Upstream)
	r.SetXForwarded()
	r.Out.URL.RawQuery = r.In.URL.RawQuery // Whole, as the fingerprint has it.
	r.Out.Header.Del(headerReference)
}

// fail answers for a request that has no response from the upstream. If its
// effect is unknown or paused, the middleware answers in place of this.
func (p *Proxy) fail(w http.ResponseWriter, r *http.Request, err error) {
	_, reused := errors.AsType[*effect.InputError](err)
	class, _ := semel.Classify(err)
	switch {
	case reused:
		request.Forget(r.Context()) // The key stays free for the request that it belongs to.
		request.Conflict().Write(w)
	case errors.Is(err, effect.ErrRejected):
		request.GivenUp().Write(w)
	case errors.Is(err, semel.ErrErased):
		request.Erased().Write(w)
	case class == semel.ClassDefinite || request.SafeMethod(r.Method):
		if r.Context().Err() == nil {
			p.cfg.Logger.Warn("semel: the upstream did not answer", "key", semel.FromContext(r.Context()).Key, "error", err)
		}
		(&request.Problem{Code: request.CodeNotSent, RetryAfter: time.Second,
			Detail: "The upstream could not be reached or did not answer, and nothing was changed. Send the request again."}).Write(w)
	default:
		request.Unavailable(0).Write(w)
	}
}
