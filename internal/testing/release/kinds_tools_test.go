//go:build deployment

package release_test

import (
	"io"
	"net/http"
	"strings"

	"github.com/semel/semel/internal/testing/testenv"
)

// mcpAs sends the gateway a message with a token, and returns the response.
func (r record) mcpAs(token, message string) string {
	r.t.Helper()
	req, err := http.NewRequestWithContext(r.t.Context(), http.MethodPost, r.server("gateway"), strings.NewReader(r.expand(message)))
	must(r.t, err)
	req.Close = true
	req.Header = http.Header{"Authorization": {token}, "Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	resp, err := (&http.Client{Timeout: testenv.Timeout}).Do(req)
	must(r.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(r.t, err)
	return string(body)
}

const underKey = `,"_meta":{"semel/idempotency-key":"KEY"}`

func toolCall(what, meta string) string {
	return `{"jsonrpc":"2.0","id":"KEY","method":"tools/call","params":{"name":"do","arguments":{"what":"` + what + `","key":"KEY"}` + meta + `}}`
}

// The gateway of format 2 gave each token a scope of its own.
var toolKinds = []kind{
	{
		key: "tool-token", since: 2,
		before: func(r record) { r.wantIn(r.mcpAs("old", toolCall("mail", underKey)), "mail#1") },
		stored: []string{`effects WHERE key = 'KEY' AND scope <> '' AND state = 'done'`},
		after: func(r record) {
			r.wantIn(r.mcpAs("new", toolCall("mail", underKey)), "caller_differs")
			r.wantIn(r.mcpAs("old", toolCall("mail", underKey)), "mail#1")
		},
		want: []string{"call mail KEY"},
	},
	{
		key: "tool-token-held", since: 2,
		before: func(r record) { r.wantIn(r.mcpAs("old", toolCall("lost", underKey)), `"held"`) },
		stored: []string{`effects WHERE key = 'KEY' AND scope <> '' AND state = 'unknown'`},
		after: func(r record) {
			r.wantIn(r.mcpAs("new", toolCall("lost", underKey)), "caller_differs")
			r.wantIn(r.mcpAs("new", toolCall("lost", "")), `"held"`)
			r.wantIn(r.mcpAs("old", toolCall("lost", underKey)), `"held"`)
			r.resolveAsDone()
			r.wantIn(r.mcpAs("old", toolCall("lost", underKey)), "found")
		},
		want: []string{"call lost KEY"},
	},
	{
		key: "tool-undelivered", since: 2,
		before: func(r record) {
			r.wantIn(r.mcpAs("old", toolCall("mail", "")), "mail#1")
			r.mcpAs("old", `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"KEY"}}`)
		},
		stored: []string{`tool_requests WHERE state = 'left'`},
		after: func(r record) {
			r.wantIn(r.mcpAs("new", toolCall("mail", "")), "caller_differs")
			r.wantIn(r.mcpAs("old", toolCall("mail", "")), "This is a replay")
		},
		want: []string{"call mail KEY"},
	},
	{
		key: "mcptool", since: 2,
		before: func(r record) { r.wantIn(r.door("tools/mail,lost"), "outcome unknown") },
		stored: []string{`effects WHERE key = 'KEY' AND state = 'done'`, `effects WHERE key = 'KEY' AND state = 'unknown'`},
		after: func(r record) {
			held := r.door("tools/mail,lost")
			r.wantIn(held, "outcome unknown")
			r.operate(`resolve --done --yes --output {"content":[{"type":"text","text":"found"}]} ` + reference.FindString(held))
			r.wantIn(r.door("tools/mail,lost,charge"), "mail#1 found charge#1")
		},
		want: []string{"call mail KEY", "call lost KEY", "call charge KEY"},
	},
}
