package gateway

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/request/httpwait"
)

const (
	headerSession = "Mcp-Session-Id"
	dialTimeout   = 10 * time.Second
	// transferTimeout bounds the reading of a request.
	transferTimeout = time.Minute
	// listChanged is in the notification that a server's tools have changed. A false alarm only costs a new list.
	listChanged = "list_changed"
)

// ParseUpstream reads the one URL that a gateway forwards to.
func ParseUpstream(raw string) (*url.URL, error) {
	// The URL is not quoted, since it may hold a credential.
	u, err := url.Parse(raw)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return nil, errors.New("the upstream must be an http or https URL, such as http://127.0.0.1:9000/mcp")
	case u.User != nil || u.Fragment != "":
		return nil, errors.New("the upstream URL may have no user or fragment; let the client send an Authorization header")
	}
	return u, nil
}

// web serves any number of clients, on behalf of one URL.
type web struct {
	*gateway
	upstream *url.URL
	reading  *http.Transport
	writing  *httpkey.Transport
	// closing ends when the gateway shuts down.
	closing context.Context
	// background counts the work that has outlived its request.
	background sync.WaitGroup
}

// ServeHTTP stands between the clients on listener and upstream. It returns when
// ctx has ended and the calls in flight have been recorded.
func ServeHTTP(ctx context.Context, cfg Config, upstream *url.URL, listener net.Listener) error {
	g, err := newGateway(ctx, cfg, defaultName(upstream.Host, "http", upstream.String()))
	if err != nil {
		return err
	}
	// No proxy is taken from the environment.
	reading := &http.Transport{
		DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext, ForceAttemptHTTP2: true, TLSHandshakeTimeout: dialTimeout,
		MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute, MaxResponseHeaderBytes: 256 << 10,
	}
	defer reading.CloseIdleConnections()
	// A kept connection may be closed as idle just as a call is written, which would make its outcome unknown.
	writing := reading.Clone()
	writing.DisableKeepAlives = true
	w := &web{gateway: g, upstream: upstream, reading: reading, writing: &httpkey.Transport{Base: writing}, closing: ctx}
	server := &http.Server{
		Handler: w, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(g.Logger.Handler(), slog.LevelWarn),
	}
	if tcp, ok := listener.(*net.TCPListener); ok {
		listener = httpserve.Limit(server, tcp, maxConnections, func(*request.Problem) { g.count(ctx, handledOverloaded) })
	}
	stopped := make(chan error, 1)
	go func() { stopped <- server.Serve(listener) }()
	select {
	case err = <-stopped:
	case <-ctx.Done():
	}
	// Every handler has a bound of its own.
	err = errors.Join(err, server.Shutdown(context.WithoutCancel(ctx)))
	w.background.Wait()
	return err
}

func (w *web) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	patient := httpwait.NewWriter(out, r, cmp.Or(w.Patience, httpwait.Patience))
	defer patient.Finish()
	// At a shutdown, a write that has stood still since then is given up.
	defer w.afterClosing(stopGrace, func() { _ = http.NewResponseController(out).SetWriteDeadline(time.Now()) })()
	w.route(patient, r)
}

// afterClosing calls f a while after the gateway has begun to shut down, unless stop is called first.
func (w *web) afterClosing(grace time.Duration, f func()) (stop func()) {
	wanted, cancel := context.WithCancel(context.Background())
	unregister := context.AfterFunc(w.closing, func() {
		if pace.Sleep(wanted, grace) {
			f()
		}
	})
	return func() { unregister(); cancel() }
}

func (w *web) route(out http.ResponseWriter, r *http.Request) {
	if !fromThisMachine(r) {
		writeJSON(out, http.StatusForbidden, protocolError(nil, jsonrpc.CodeInvalidRequest, "on loopback, Host and Origin must name this machine"))
		return
	}
	share := w.requests.Share()
	defer share.Release()
	body, read := w.readBody(out, r, share)
	if !read {
		return
	}
	from := w.Rules.callerOfRequest(r)
	var message, refusal object
	if len(body) > 0 {
		message, refusal = readClient(body)
	}
	switch method := message.method(); {
	case refusal != nil:
		writeJSON(out, http.StatusBadRequest, refusal)
		return
	case method == methodCall:
		if w.guard(out, r, from, message, body) {
			return
		}
	case w.answerResume(out, r):
		return
	case method == methodList:
		w.catalog.forget()
	case method == methodCancelled && w.absorbCancellation(r.Context(), from, message):
		out.WriteHeader(http.StatusAccepted)
		return
	case r.Method == http.MethodDelete && w.postponeDelete(r, from):
		out.WriteHeader(http.StatusNoContent)
		return
	}
	w.pass(out, r, body, message)
}

// guard serves a call, or reports false if it only reads.
func (w *web) guard(out http.ResponseWriter, r *http.Request, from caller, message object, body []byte) bool {
	c := w.newCall(context.WithoutCancel(r.Context()), from, message, body)
	via := &httpLink{
		web: w, call: c, header: forwardable(r.Header), out: out, answered: make(chan struct{}),
		stopWatching: context.AfterFunc(r.Context(), c.cancel),
	}
	c.link = via
	if w.reads(c) {
		w.release(c)
		return false
	}
	// The response ends when the handler returns, which need not wait for the ledger.
	w.background.Go(func() { w.serve(c) })
	select {
	case <-via.answered:
	case <-c.ended:
	}
	return true
}

// absorbCancellation reports whether a cancellation is that of a write, and so ends at the gateway.
func (w *web) absorbCancellation(ctx context.Context, from caller, notification object) bool {
	handle := w.handle(from, notification.child("params")["requestId"])
	here := w.abandon(handle)
	return w.noteCancellation(ctx, handle) || len(here) > 0
}

// readBody takes the request's memory and reads it, or else refuses it.
func (w *web) readBody(out http.ResponseWriter, r *http.Request, share *request.Share) (body []byte, read bool) {
	control := http.NewResponseController(out)
	err := request.ErrNoRoom
	if share.Take(perRequest) {
		stop := w.afterClosing(stopGrace, func() { _ = control.SetReadDeadline(time.Now()) })
		err = httpwait.ReadWithin(out, r, transferTimeout, func() (err error) {
			body, err = share.ReadAll(r.Body, r.ContentLength, maxMessage)
			return err
		})
		stop()
	}
	status, why := http.StatusBadRequest, fmt.Sprint(err)
	switch {
	case err == nil:
		return canon.TrimBOM(body), true
	case errors.Is(err, request.ErrTooLarge):
		status, why = http.StatusRequestEntityTooLarge, errTooLarge.Error()
	case errors.Is(err, request.ErrNoRoom):
		status, why = http.StatusServiceUnavailable, tooManyBytes
		out.Header().Set("Retry-After", "1")
		w.count(r.Context(), handledOverloaded)
	}
	share.Release()
	// Some clients read no response until they have sent all of the request.
	_ = control.EnableFullDuplex()
	out.Header().Set("Connection", "close")
	writeJSON(out, status, protocolError(nil, jsonrpc.CodeInvalidRequest, why))
	_ = control.Flush()
	_ = control.SetReadDeadline(time.Now().Add(lingerFor))
	_, _ = io.Copy(io.Discard, r.Body)
	return nil, false
}

// fromThisMachine keeps web pages from a gateway on loopback. The upstream cannot
// check that: it sees its own Host, and does not see a replay at all.
func fromThisMachine(r *http.Request) bool {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if local == nil || !local.IP.IsLoopback() {
		return true
	}
	origin := r.Header.Get("Origin")
	return isLoopback("//"+r.Host) && (origin == "" || isLoopback(origin))
}

func isLoopback(address string) bool {
	u, err := url.Parse(address)
	if err != nil {
		return false
	}
	ip := net.ParseIP(u.Hostname())
	return strings.EqualFold(u.Hostname(), "localhost") || ip.IsLoopback() || ip.IsUnspecified()
}

// postponeDelete keeps a session until its writes have ended, since a server
// cancels what a deleted session was doing. It reports false if there are none.
func (w *web) postponeDelete(r *http.Request, from caller) bool {
	calls := w.serving(func(c *call) bool {
		return from.session != "" && c.session == from.session && c.scope == from.scope && isRunning(c)
	})
	if len(calls) == 0 {
		return false
	}
	header := forwardable(r.Header)
	for _, c := range calls {
		c.abandon()
	}
	w.background.Go(func() {
		for _, c := range calls {
			<-c.ended
		}
		ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
		defer cancel()
		if resp, err := w.reading.RoundTrip(w.newRequest(ctx, http.MethodDelete, header, nil)); err == nil {
			_ = resp.Body.Close()
		}
	})
	return true
}

// pass sends a request on and its response back, both as they are.
func (w *web) pass(out http.ResponseWriter, r *http.Request, body []byte, message object) {
	// At a shutdown a request gets a moment to finish. A stream would never do so.
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	grace := stopGrace
	if r.Method == http.MethodGet || message.method() == "subscriptions/listen" {
		grace = 0
	}
	defer w.afterClosing(grace, cancel)()

	r = r.WithContext(ctx)
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	proxy := httputil.ReverseProxy{
		Transport: w.reading, ErrorLog: slog.NewLogLogger(w.Logger.Handler(), slog.LevelDebug),
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL, p.Out.Host, p.Out.Header = new(*w.upstream), "", forwardable(p.In.Header)
		},
		ModifyResponse: func(resp *http.Response) error {
			if isRedirect(resp) {
				return redirected(resp.StatusCode)
			}
			resp.Body = &changeWatcher{ReadCloser: resp.Body, changed: w.catalog.forget}
			return nil
		},
		ErrorHandler: func(out http.ResponseWriter, _ *http.Request, err error) {
			if ctx.Err() == nil {
				w.Logger.Warn("semel: the upstream did not answer", "error", err)
			}
			why := fmt.Sprintf("the server did not answer (%v); send the request again", err)
			writeJSON(out, http.StatusBadGateway, protocolError(message["id"], jsonrpc.CodeInternalError, why))
		},
	}
	proxy.ServeHTTP(out, r)
}

func isRedirect(resp *http.Response) bool {
	return resp.StatusCode/100 == 3 && resp.Header.Get("Location") != ""
}

// redirected is an error, because a client that followed would go round the gateway.
func redirected(status int) error {
	return fmt.Errorf("the server redirects with %d; give --upstream its final URL", status)
}

// changeWatcher notices, in a stream that passes through, the word that tools have changed.
type changeWatcher struct {
	io.ReadCloser
	changed func()
	tail    []byte
}

func (c *changeWatcher) Read(b []byte) (int, error) {
	n, err := c.ReadCloser.Read(b)
	seen := append(c.tail, b[:n]...)
	if bytes.Contains(seen, []byte(listChanged)) {
		c.changed()
	}
	c.tail = append(seen[:0], seen[max(0, len(seen)-len(listChanged)+1):]...)
	return n, err
}

func writeJSON(out http.ResponseWriter, status int, message object) {
	out.Header().Set("Content-Type", "application/json")
	body := encode(message)
	out.Header().Set("Content-Length", strconv.Itoa(len(body)))
	out.WriteHeader(status)
	_, _ = out.Write(body) // A client that has gone needs no answer.
}
