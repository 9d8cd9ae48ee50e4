package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"maps"
	"net/http"
	"strconv"
	"strings"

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
	// stopWatching reports whether the client is still there, and keeps its hanging up from counting as leaving.
	stopWatching func() bool
	// answered is closed when out is no longer used.
	answered chan struct{}

	streaming, broken bool
}

// forwardable leaves compression to the transport, since the gateway reads responses.
func forwardable(header http.Header) http.Header {
	header = header.Clone()
	request.DropHopByHop(header)
	header.Del("Accept-Encoding")
	header.Del("Expect")
	header["User-Agent"] = append([]string{}, header["User-Agent"]...) // Without the entry, net/http sends its own.
	return header
}

func (w *web) newRequest(ctx context.Context, method string, header http.Header, body []byte) *http.Request {
	req, _ := http.NewRequestWithContext(ctx, method, w.upstream.String(), bytes.NewReader(body)) // The URL has been parsed before.
	req.Header = header
	return req
}

func (l *httpLink) forward(ctx context.Context, call []byte) (reply, error) {
	if name := l.call.rule.keyArgument; name != "" && l.call.sessionless() {
		l.repeatInHeaders(ctx, l.header, l.call.tool, object{name: split(call).child("params").child("arguments")[name]})
	}
	resp, err := l.web.writing.RoundTrip(l.web.newRequest(ctx, http.MethodPost, l.header, call))
	if class, _ := semel.Classify(err); class == semel.ClassPermanent {
		return reply{}, semel.Definite(err)
	} else if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	request.DropHopByHop(resp.Header)
	if isStream(resp) {
		maps.Copy(l.out.Header(), resp.Header)
		l.out.WriteHeader(resp.StatusCode)
		l.streaming = true
		l.write(nil)
	}
	return l.readReply(ctx, resp, l.header, l.call.message["id"], func(event []byte) { l.write(event) })
}

func (l *httpLink) busy() bool { return false }

func (l *httpLink) ask(ctx context.Context, method string, params object) (reply, error) {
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
	id := ownID(l.call.message["id"])
	resp, err := l.web.reading.RoundTrip(l.web.newRequest(ctx, http.MethodPost, header, encode(newRequest(id, method, params))))
	if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	got, err := l.readReply(ctx, resp, header, id, func([]byte) {})
	got.release()
	return got, err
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

func (l *httpLink) answer(r reply) bool {
	defer close(l.answered)
	present := l.stopWatching()
	switch {
	case l.streaming && r.raw == nil:
		r.raw = messageEvent(r.object)
	case !l.streaming:
		if r.header == nil {
			r.raw, r.status, r.header = encode(r.object), http.StatusOK, http.Header{"Content-Type": {"application/json"}}
		}
		maps.Copy(l.out.Header(), r.header)
		l.out.Header().Set("Content-Length", strconv.Itoa(len(r.raw)))
		l.out.WriteHeader(r.status)
	}
	return l.write(r.raw) && present
}

// write gives up on a client that does not read, so that the call can go on.
func (l *httpLink) write(data []byte) bool {
	if !l.broken {
		_, err := l.out.Write(data)
		l.broken = err != nil || http.NewResponseController(l.out).Flush() != nil
	}
	return !l.broken
}
