package httpkey_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

// call sends a keyed request, and returns the transport's error or the status's.
func call(ctx context.Context, rt http.RoundTripper, method, url, body string) error {
	req := must(http.NewRequestWithContext(ctx, method, url, strings.NewReader(body)))
	req.Header.Set(semel.HeaderKey, "k")
	resp, err := (&http.Client{Transport: rt}).Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return httpkey.Check(resp)
}

func provider(t *testing.T, handler http.HandlerFunc) (*httptest.Server, *httpkey.Transport) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server, &httpkey.Transport{Base: server.Client().Transport}
}

func TestNoResendWhenAReusedConnectionDies(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"POST", "{}"}, {"POST", ""}, {"DELETE", ""}, {"GET", ""}} {
		arrivals := func(protect bool) (int64, error) {
			var n atomic.Int64
			server, transport := provider(t, func(_ http.ResponseWriter, r *http.Request) {
				if len(r.TransferEncoding) > 0 || r.Method == "POST" && r.Header.Get("Content-Length") == "" {
					t.Errorf("%q was sent with no length", c)
				}
				if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path == "/charge" && n.Add(1) == 1 {
					panic(http.ErrAbortHandler)
				}
			})
			rt := transport.Base
			if protect {
				rt = transport
			}
			if err := call(t.Context(), rt, c[0], server.URL, c[1]); err != nil {
				t.Fatal(err)
			}
			err := call(t.Context(), rt, c[0], server.URL+"/charge", c[1])
			return n.Load(), err
		}
		// net/http may also give up on a connection that is slow to come free.
		testenv.Eventually(t, "net/http to resend by itself", func() bool { n, _ := arrivals(false); return n == 2 })
		n, err := arrivals(true)
		if wantClass(t, err, semel.ClassUnknown); n != 1 {
			t.Errorf("%q arrived %d times", c, n)
		}
	}
}

// resetting is an HTTP/2 server that takes each request and resets its stream
// with PROTOCOL_ERROR, until it has seen two. Then it hangs up.
func resetting(t *testing.T, arrivals *atomic.Int64) *httptest.Server {
	server := httptest.NewUnstartedServer(nil)
	server.EnableHTTP2 = true
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		const preface, headers, reset, settings = 24, 1, 3, 4
		_, _ = io.CopyN(io.Discard, conn, preface)
		_, _ = conn.Write([]byte{0, 0, 0, settings, 0, 0, 0, 0, 0})
		for frame := make([]byte, 9); ; {
			if _, err := io.ReadFull(conn, frame); err != nil {
				return
			}
			_, _ = io.CopyN(io.Discard, conn, int64(frame[0])<<16|int64(frame[1])<<8|int64(frame[2]))
			if frame[3] != headers {
				continue
			}
			if arrivals.Add(1) > 1 {
				return
			}
			_, _ = conn.Write(append(append([]byte{0, 0, 4, reset, 0}, frame[5:]...), 0, 0, 0, 1))
		}
	}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestNoResendWhenAnHTTP2StreamIsReset(t *testing.T) {
	t.Parallel()
	for _, body := range []string{"{}", ""} {
		var plain, protected atomic.Int64
		server := resetting(t, &plain)
		_ = call(t.Context(), server.Client().Transport, "POST", server.URL, body)
		server = resetting(t, &protected)
		wantClass(t, call(t.Context(), &httpkey.Transport{Base: server.Client().Transport}, "POST", server.URL, body), semel.ClassUnknown)
		if server.CloseClientConnections(); plain.Load() != 2 || protected.Load() != 1 {
			t.Errorf("body %q arrived %d times from net/http and %d from Transport, want 2 and 1", body, plain.Load(), protected.Load())
		}
	}
}

func TestEmptyPostOverHTTP2(t *testing.T) {
	t.Parallel()
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); r.ProtoMajor != 2 || err != nil || len(body) > 0 {
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	if err := call(t.Context(), &httpkey.Transport{Base: server.Client().Transport}, "POST", server.URL, ""); err != nil {
		t.Error(err)
	}
}

func TestRedirectIsNotFollowed(t *testing.T) {
	t.Parallel()
	var arrivals atomic.Int64
	for _, status := range []int{301, 302, 303, 307, 308} {
		server, transport := provider(t, func(w http.ResponseWriter, r *http.Request) {
			if arrivals.Add(1); r.URL.Path == "/" {
				http.Redirect(w, r, "/there", status)
			}
		})
		wantClass(t, call(t.Context(), transport, "POST", server.URL, "{}"), semel.ClassUnknown)
		if n := arrivals.Swap(0); n != 1 {
			t.Errorf("%d led to %d requests", status, n)
		}
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestNeverSentIsDefinite(t *testing.T) {
	t.Parallel()
	server := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a request arrived") }))
	defer server.Close()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	refusing := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("refused") }}
	silent := roundTripFunc(func(*http.Request) (*http.Response, error) { return nil, errors.New("who knows") })
	for name, c := range map[string]struct {
		ctx  context.Context
		base http.RoundTripper
		want semel.Class
	}{
		"no connection":         {t.Context(), refusing, semel.ClassDefinite},
		"wrapped":               {t.Context(), roundTripFunc(refusing.RoundTrip), semel.ClassDefinite},
		"untrusted certificate": {t.Context(), nil, semel.ClassDefinite},
		"cancelled before":      {cancelled, silent, semel.ClassDefinite},
		"base that says little": {t.Context(), silent, semel.ClassUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			wantClass(t, call(c.ctx, &httpkey.Transport{Base: c.base}, "POST", server.URL, "{}"), c.want)
		})
	}
}

func TestCancelAfterArrivalIsUnknown(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	g := newGate(t)
	defer g.open()
	server, transport := provider(t, func(http.ResponseWriter, *http.Request) {
		cancel()
		g.pass()
	})
	err := call(ctx, transport, "POST", server.URL, "{}")
	if wantClass(t, err, semel.ClassUnknown); !errors.Is(err, context.Canceled) {
		t.Errorf("the cause is lost: %v", err)
	}
}

func TestStatuses(t *testing.T) {
	t.Parallel()
	own := httpkey.Statuses{202: semel.ClassUnknown, 402: semel.ClassPermanent, 503: semel.ClassDefinite}
	common := httpkey.CommonStatuses()
	for _, c := range []struct {
		statuses   httpkey.Statuses
		code       int
		retryAfter string
		class      semel.Class
		wait       time.Duration
	}{
		{common, 201, "", semel.Unclassified, 0},
		{common, 402, "", semel.ClassPermanent, 0},
		{common, 409, "1", semel.ClassUnknown, 0},
		{common, 503, "1", semel.ClassUnknown, 0},
		{common, 307, "", semel.ClassUnknown, 0},
		{common, 429, "7", semel.ClassDefinite, 7 * time.Second},
		{common, 429, "Mon, 01 Jan 2001 00:01:00 GMT", semel.ClassDefinite, time.Minute},
		{common, 429, "Sun, 31 Dec 2000 00:00:00 GMT", semel.ClassDefinite, 0},
		{common, 429, strings.Repeat("9", 30), semel.ClassDefinite, 24 * time.Hour},
		{common, 429, "-1", semel.ClassDefinite, 0},
		{own, 202, "", semel.ClassUnknown, 0},
		{own, 400, "", semel.ClassUnknown, 0},
		{own, 503, "2", semel.ClassDefinite, 2 * time.Second},
	} {
		body := strings.Repeat("x", 5000)
		resp := &http.Response{StatusCode: c.code, Body: io.NopCloser(strings.NewReader(body)),
			Header: http.Header{"Retry-After": {c.retryAfter}, "Date": {"Mon, 01 Jan 2001 00:00:00 GMT"}}}
		err := c.statuses.Check(resp)
		if class, wait := semel.Classify(err); class != c.class || wait != c.wait || (err == nil) != (c.code == 201) {
			t.Errorf("%d, Retry-After %q: got class %d, wait %s, %v", c.code, c.retryAfter, class, wait, err)
		}
		if status, ok := errors.AsType[*httpkey.StatusError](err); err != nil && (!ok || status.Code != c.code || len(status.Body) != 4096) {
			t.Errorf("%d: the error is %#v", c.code, err)
		}
		if string(must(io.ReadAll(resp.Body))) != body || strings.Contains(fmt.Sprint(err), "xx") {
			t.Errorf("%d: the body was cut, or is in the error's text", c.code)
		}
	}
	redirected := &http.Response{StatusCode: 404, Request: &http.Request{Response: &http.Response{StatusCode: 303}}}
	wantClass(t, httpkey.Check(redirected), semel.ClassUnknown)
}
