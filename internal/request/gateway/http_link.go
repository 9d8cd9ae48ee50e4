package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
)

const headerParameter = "Mcp-Param-"

// httpLink is one POST of a client, and the requests that are made for it.
type httpLink struct {
	web    *web
	call   *call
	header http.Header
	out    http.ResponseWriter
	// client ends when the client hangs up before it has its answer.
	client       context.Context
	stopWatching func() bool
	// answered is closed when out is no longer used.
	answered chan struct{}

	status    int
	streaming bool
	broken    bool
	// refusal is the body with which the upstream turned the request away. The
	// client gets that as it is, so that it can sign in or open a new session.
	refusal []byte
}

func newHTTPLink(w *web, out http.ResponseWriter, r *http.Request) *httpLink {
	client, hangUp := context.WithCancel(context.WithoutCancel(r.Context()))
	return &httpLink{
		web: w, header: forwardable(r.Header), out: out, status: http.StatusOK, answered: make(chan struct{}),
		client: client, stopWatching: context.AfterFunc(r.Context(), hangUp),
	}
}

// forwardable leaves compression to the transport, since the gateway reads responses.
func forwardable(header http.Header) http.Header {
	header = header.Clone()
	request.DropHopByHop(header)
	header.Del("Accept-Encoding")
	header.Del("Expect")
	return header
}

func (w *web) newRequest(ctx context.Context, method string, header http.Header, body []byte) *http.Request {
	req, _ := http.NewRequestWithContext(ctx, method, w.upstream.String(), bytes.NewReader(body)) // The URL has been parsed before.
	req.Header = header
	return req
}

func (l *httpLink) forward(ctx context.Context, request object) (object, error) {
	if name := l.call.rule.keyArgument; name != "" && l.call.sessionless() {
		l.repeatInHeaders(ctx, l.header, l.call.tool, object{name: request.child("params").child("arguments")[name]})
	}
	resp, err := l.web.writing.RoundTrip(l.web.newRequest(ctx, http.MethodPost, l.header, encode(request)))
	if class, _ := semel.Classify(err); class == semel.ClassPermanent {
		return nil, semel.Definite(err)
	} else if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	switch status := resp.StatusCode; {
	case status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect:
		return nil, semel.Definite(redirected(resp))
	case status/100 == 4:
		return l.turnedAway(resp)
	case status/100 != 2:
		return nil, fmt.Errorf("the server answered HTTP %d", status)
	}
	l.adoptHeader(resp)
	if isStream(resp) {
		l.streaming = true
		l.write(nil)
	}
	return l.web.readResponse(ctx, resp, l.header, request, l.relay)
}

func (l *httpLink) relay(e event) {
	if e.id != "" {
		e.id = ownEventID(l.call)
	}
	l.write(e.bytes())
}

func (l *httpLink) turnedAway(resp *http.Response) (object, error) {
	body, _ := readAll(resp.Body) // The status says enough.
	l.adoptHeader(resp)
	l.status = resp.StatusCode
	// Revision 2026-07-28 gives this error the status 400 even if the tool itself returned it.
	if reply := parse(body); l.status == http.StatusBadRequest && reply.errorCode() == jsonrpc.CodeInvalidParams {
		return reply, nil
	}
	l.refusal = append([]byte{}, body...)
	return nil, semel.Definite(fmt.Errorf("the server answered HTTP %d", resp.StatusCode))
}

func (l *httpLink) adoptHeader(resp *http.Response) {
	request.DropHopByHop(resp.Header)
	maps.Copy(l.out.Header(), resp.Header)
}

func (l *httpLink) ask(ctx context.Context, method string, params object) (object, error) {
	header := l.header.Clone()
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return strings.HasPrefix(name, headerParameter) || name == "Mcp-Name" || name == "Mcp-Method" || name == semel.HeaderKey
	})
	if l.call.sessionless() {
		header.Set("Mcp-Method", method)
		if tool := params.text("name"); method == methodCall {
			header.Set("Mcp-Name", tool)
			l.repeatInHeaders(ctx, header, tool, params.child("arguments"))
		}
	}
	question := newRequest(ownID(), method, params)
	resp, err := l.web.reading.RoundTrip(l.web.newRequest(ctx, http.MethodPost, header, encode(question)))
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the server answered HTTP %d", resp.StatusCode)
	}
	return l.web.readResponse(ctx, resp, header, question, func(event) {})
}

// repeatInHeaders sets the headers in which a tool wants arguments repeated.
func (l *httpLink) repeatInHeaders(ctx context.Context, header http.Header, tool string, arguments object) {
	for argument, name := range l.web.catalog.facts(ctx, l.call, tool).headers {
		if !arguments.has(argument) {
			continue
		}
		value := cmp.Or(arguments.text(argument), string(arguments[argument]))
		if strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' }) {
			value = "=?base64?" + base64.StdEncoding.EncodeToString([]byte(value)) + "?="
		}
		header.Set(headerParameter+name, value)
	}
}

func (l *httpLink) answer(response object) bool {
	defer close(l.answered)
	// A client may hang up as soon as it has its answer, which is not leaving.
	present := l.stopWatching()
	body := []byte(encode(response))
	switch {
	case l.streaming:
		return l.write(event{message: body}.bytes()) && present
	case l.refusal != nil:
		body = l.refusal
	default:
		l.out.Header().Set("Content-Type", "application/json")
	}
	l.out.Header().Set("Content-Length", strconv.Itoa(len(body)))
	l.out.WriteHeader(l.status)
	return l.write(body) && present
}

// write gives up on a client that does not read, so that the call can go on.
func (l *httpLink) write(data []byte) bool {
	if l.broken {
		return false
	}
	control := http.NewResponseController(l.out)
	_ = control.SetWriteDeadline(time.Now().Add(transferTimeout))
	_, err := l.out.Write(data)
	l.broken = err != nil || control.Flush() != nil
	_ = control.SetWriteDeadline(time.Time{})
	return !l.broken
}
