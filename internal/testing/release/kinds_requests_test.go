//go:build deployment

package release_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/testing/testenv"
)

// A request is what an HTTP fingerprint is made of, besides the path.
type request struct{ query, contentType, encoding, body string }

// post returns the status and the body, as in "200 charge#1".
func (r record) post(url string, sent request, header ...string) string {
	r.t.Helper()
	req, err := http.NewRequestWithContext(r.t.Context(), http.MethodPost, r.expand(url)+sent.query, strings.NewReader(sent.body))
	must(r.t, err)
	req.Close = true
	req.Header.Set("Idempotency-Key", r.key)
	req.Header.Set("Content-Type", sent.contentType)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	if sent.encoding != "" {
		req.Header.Set("Content-Encoding", sent.encoding)
	}
	resp, err := (&http.Client{Timeout: testenv.Timeout}).Do(req)
	must(r.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(r.t, err)
	return fmt.Sprint(resp.StatusCode, " ", string(body))
}

// door uses the library with no worker. testdata/app/serve.go has the doors.
func (r record) door(path string) string { return r.post(r.server("app")+"/door/"+path, request{}) }

// ask has the provider do something, through the "proxy" or the "middleware".
func (r record) ask(through, what string, sent request) string {
	r.t.Helper()
	if through == "middleware" {
		return r.post(r.server("app")+"/middleware/"+what+"/KEY", sent)
	}
	return r.post(r.server("proxy")+"/"+what+"/KEY", sent)
}

// tool has the provider do something through the gateway. It returns the text of the
// result, and then its _meta.
func (r record) tool(what string, meta mcp.Meta) string {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), testenv.Timeout)
	defer cancel()
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(ctx,
		&mcp.StreamableClientTransport{Endpoint: r.server("gateway"), HTTPClient: client}, nil)
	must(r.t, err)
	defer session.Close()
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Meta: meta, Name: "do", Arguments: toolArguments{what, r.key}})
	must(r.t, err)
	return fmt.Sprint(result.Content[0].(*mcp.TextContent).Text, " ", result.Meta)
}

func (r record) keyed() mcp.Meta { return mcp.Meta{"semel/idempotency-key": r.key} }

func jsonBody(text string) request { return request{contentType: "application/json", body: text} }

func gzipped(level int, text string) request {
	var body bytes.Buffer
	w, _ := gzip.NewWriterLevel(&body, level)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return request{contentType: "application/json", encoding: "gzip", body: body.String()}
}

func multipart(boundary, value string) request {
	return request{
		contentType: "multipart/form-data; boundary=" + boundary,
		body:        "--" + boundary + "\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n" + value + "\r\n--" + boundary + "--\r\n",
	}
}

// encodings has requests, each with the same content in other bytes, and with other content.
var encodings = []struct {
	name                string
	first, equal, other request
	// twoFingerprints is set if the first's bytes have another fingerprint than its content.
	twoFingerprints bool
	// equalSince is the first format whose keys take the equal request for a repeat.
	equalSince int
}{
	{"json", jsonBody(`{"a":1,"b":2}`), jsonBody(`{"b":2, "a":1.0}`), jsonBody(`{"a":2,"b":2}`), false, 1},
	{"multipart", multipart("x", "1"), multipart("y", "1"), multipart("x", "2"), true, 2},
	{"gzip", gzipped(gzip.BestSpeed, `{"a":1}`), gzipped(gzip.NoCompression, `{"a":1}`), gzipped(gzip.BestSpeed, `{"a":2}`), true, 2},
	{"query", request{query: "?b=1&a=2"}, request{query: "?a=2&b=1"}, request{query: "?b=1&a=3"}, true, 2},
}

// requestKinds has an answered and a held request in each encoding, for the proxy and
// for the middleware. They alternate, since unknown outcomes in a row would pause the proxy.
func requestKinds() (kinds []kind) {
	const held = `"code":"held"`
	for _, through := range []string{"proxy", "middleware"} {
		var rows []string
		if through == "middleware" { // Its handler also writes one.
			rows = []string{"row KEY"}
		}
		for _, e := range encodings {
			wantRepeats := func(r record, what, answer string) {
				r.t.Helper()
				r.wantIn(r.ask(through, what, e.first), answer)
				if r.format >= e.equalSince {
					r.wantIn(r.ask(through, what, e.equal), answer)
				}
			}
			kinds = append(kinds, kind{
				key: through + "-" + e.name,
				before: func(r record) {
					r.wantIn(r.ask(through, "charge", e.first), "200 charge#1")
					if r.format >= 2 && r.exists(finished+` AND content_fingerprint <> fingerprint`) != e.twoFingerprints {
						r.t.Errorf("%s: want two fingerprints to be %v", r.key, e.twoFingerprints)
					}
				},
				stored: []string{finished},
				after: func(r record) {
					r.wantIn(r.ask(through, "charge", e.other), "422")
					wantRepeats(r, "charge", "200 charge#1")
				},
				want: append([]string{"call charge KEY"}, rows...),
			}, kind{
				key:    through + "-" + e.name + "-held",
				before: func(r record) { r.wantIn(r.ask(through, "lost", e.first), held) },
				stored: []string{`effects WHERE key = 'KEY' AND state = 'unknown'`},
				after: func(r record) {
					if through == "proxy" { // Its key stays bound to the first request.
						r.wantIn(r.ask(through, "lost", e.other), "422")
					}
					wantRepeats(r, "lost", held)
					r.resolveAsDone()
					wantRepeats(r, "lost", "found")
				},
				want: append([]string{"call lost KEY"}, rows...),
			})
		}
	}
	return slices.Concat(kinds, callerKinds(), inboxAndToolKinds)
}

// callerKinds has calls through the proxy whose scope is a token, and whose fingerprint has a cookie.
func callerKinds() (kinds []kind) {
	ask := func(r record, what, token, cookie string) string {
		return r.post(r.server("proxy")+"/"+what+"/KEY", jsonBody(`{}`), "Authorization", token, "Cookie", cookie)
	}
	for _, c := range []struct{ what, answer, state string }{{"charge", "200 charge#1", "done"}, {"lost", `"code":"held"`, "unknown"}} {
		kinds = append(kinds, kind{
			key:    "proxy-caller-" + c.what,
			before: func(r record) { r.wantIn(ask(r, c.what, "ann", "a"), c.answer) },
			stored: []string{`effects WHERE key = 'KEY' AND scope <> '' AND state = '` + c.state + `'`},
			after: func(r record) {
				r.wantIn(ask(r, c.what, "renewed", "a"), "caller_differs")
				r.wantIn(r.ask("proxy", c.what, jsonBody(`{}`)), "caller_differs")
				r.wantIn(ask(r, c.what, "ann", "other"), "key_reused")
				r.wantIn(ask(r, c.what, "ann", "a"), c.answer)
				if c.state == "unknown" {
					r.resolveAsDone()
					r.wantIn(ask(r, c.what, "renewed", "a"), "caller_differs")
					r.wantIn(ask(r, c.what, "ann", "a"), "found")
				}
			},
			want: []string{"call " + c.what + " KEY"},
		})
	}
	return kinds
}

var inboxAndToolKinds = []kind{
	{
		key:    "dedupe",
		before: func(r record) { r.wantIn(r.door("dedupe/a"), "200 result of KEY") },
		stored: []string{finished},
		after: func(r record) {
			r.wantIn(r.door("dedupe/a"), "200 result of KEY")
			r.wantIn(r.door("dedupe/b"), semel.ErrConflict.Error())
		},
		want: []string{"row KEY"},
	},
	{
		key:    "claimed",
		before: func(r record) { r.wantIn(r.door("claim/"), "200") },
		stored: []string{finished},
		after:  func(r record) { r.wantIn(r.door("claim/"), "200") },
		want:   []string{"row KEY"},
	},
	{
		key: "tool", since: 2,
		before: func(r record) { r.wantIn(r.tool("mail", r.keyed()), "mail#1") },
		stored: []string{`effects e JOIN semel.tool_requests t ON t.effect = e.id WHERE e.state = 'done' AND t.state = 'answered'`},
		after: func(r record) {
			r.wantIn(r.tool("mail", r.keyed()), "semel/replayed:true")
			r.wantIn(r.tool("mail", r.keyed()), "mail#1")
			r.wantIn(r.tool("other", r.keyed()), "key_reused")
		},
		want: []string{"call mail KEY"},
	},
	{
		key: "tool-held", since: 2,
		before: func(r record) { r.wantIn(r.tool("lost", nil), "semel/problem:held") },
		stored: []string{`effects e JOIN semel.tool_requests t ON t.effect = e.id WHERE e.state = 'unknown'`},
		after: func(r record) {
			answer := r.tool("lost", nil)
			r.wantIn(answer, "semel/problem:held")
			r.operate(`resolve --done --yes --output "found" ` + reference.FindString(answer))
			r.wantIn(r.tool("lost", nil), "found")
		},
		want: []string{"call lost KEY"},
	},
}

var reference = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)
