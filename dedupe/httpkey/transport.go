package httpkey

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/telemetry"
)

// Transport is an [http.RoundTripper] for calls that are unsafe to repeat. The
// zero value is ready for a third party.
//
// Each of its errors has a class that [semel.Classify] finds, through the
// client's wrapping too: definite if no connection was ever handed the request
// or an HTTP/2 server has said that it will not process it,
// permanent if the call's key cannot be made, and otherwise unknown. A response
// is never an error; give it to [Statuses.Check]. Set deadlines on the context:
// [http.Client.Timeout] replaces the error, and its class is lost.
//
// A request that has a key, or a method other than GET, HEAD, OPTIONS and TRACE,
// is sent at most once. It is not resent when a reused connection dies or an
// HTTP/2 stream is reset, and a redirect of it is an unknown outcome.
type Transport struct {
	// Base sends the requests. The default is [http.DefaultTransport]. It must
	// not retry by itself. If it does not end in an [http.Transport], all of its
	// errors are unknown.
	Base http.RoundTripper

	// Propagate sends the context's scope, hop, lineage and trace with each
	// request. Set it for your own services only. Without it, the Semel-
	// identity headers are removed, so that a third party sees only a key.
	Propagate bool
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	out, err := t.prepare(req)
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	}

	// Only these two hooks are certain to have run when RoundTrip returns. The
	// writing goes on in another goroutine, which may outlive a cancelled call.
	var asked, connected atomic.Bool
	out = out.WithContext(httptrace.WithClientTrace(out.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { asked.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	}))
	base := t.base()
	resp, err := base.RoundTrip(out)
	if err == nil {
		return resp, nil
	}
	_, standard := base.(*http.Transport)
	if (standard || asked.Load()) && !connected.Load() {
		return nil, unsent(req, err)
	}
	if unprocessedStream.MatchString(err.Error()) {
		return nil, unsent(req, err)
	}
	return nil, semel.Unknown(fmt.Errorf("the request may have arrived: %w", err))
}

// CloseIdleConnections closes those of Base, for [http.Client.CloseIdleConnections].
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

// prepare returns the copy of req that is sent.
func (t *Transport) prepare(req *http.Request) (*http.Request, error) {
	if from := req.Response; from != nil && from.Request != nil && once(from.Request) {
		return nil, semel.Unknown(fmt.Errorf("the server answered %d, and a request that is unsafe to repeat follows no redirect", from.StatusCode))
	}
	if err := req.Context().Err(); err != nil {
		return nil, unsent(req, err)
	}
	out := req.Clone(req.Context())
	if out.Header == nil {
		out.Header = http.Header{}
	}
	if err := identify(out, t.Propagate && !leftOrigin(req)); err != nil {
		return nil, semel.Permanent(fmt.Errorf("the request was not sent: %w", err))
	}
	if once(out) {
		if err := journal.BeforeSending(req.Context()); err != nil {
			return nil, unsent(req, err)
		}
		forbidResend(out)
	}
	return out, nil
}

// unsent is the error for a request that did not leave. After a redirect, an
// earlier one did.
func unsent(req *http.Request, err error) error {
	if req.Response != nil {
		return semel.Unknown(fmt.Errorf("the request arrived and was redirected: %w", err))
	}
	return semel.Definite(fmt.Errorf("the request was not sent: %w", err))
}

// leftOrigin reports whether redirects have led req away from the first server.
func leftOrigin(req *http.Request) bool {
	for from := req.Response; from != nil; from = from.Request.Response {
		if from.Request == nil || from.Request.URL.Scheme != req.URL.Scheme || from.Request.URL.Host != req.URL.Host {
			return true
		}
	}
	return false
}

// once reports whether req must not be sent twice.
func once(req *http.Request) bool {
	return !request.SafeMethod(req.Method) || telemetry.Header(req.Header, semel.HeaderKey) != "" || telemetry.Header(req.Header, "X-Idempotency-Key") != ""
}

// forbidResend gives req a body that net/http cannot rewind, which is the one
// thing that stops its resends in both HTTP/1 and HTTP/2.
func forbidResend(req *http.Request) {
	if req.GetBody = nil; req.Body != nil && req.Body != http.NoBody || req.ContentLength != 0 {
		return
	}
	req.Body = io.NopCloser(strings.NewReader(""))
	if !request.SafeMethod(req.Method) {
		// A body of unknown length would be chunked, which some servers refuse.
		// net/http drops this header only in its canonical spelling.
		req.TransferEncoding = []string{"identity"}
		req.Header[strings.ToLower("Content-Length")] = []string{"0"}
	}
}
