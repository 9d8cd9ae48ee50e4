package proxy

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
)

// output is the upstream's response in the ledger, in a form that an operator can write too.
type output struct {
	Status int         `json:"status"`
	Header http.Header `json:"header,omitempty"`
	// RawHeader has the headers that are not UTF-8, which JSON would change.
	RawHeader map[string][][]byte `json:"header_base64,omitempty"`
	Body      string              `json:"body,omitempty"`
	Base64    []byte              `json:"body_base64,omitempty"`
}

// encodeOutput returns the response to a request with that header, without its cookies.
func encodeOutput(response *request.Stored, asked http.Header) ([]byte, error) {
	o := output{Status: response.Status, Header: http.Header{}, RawHeader: map[string][][]byte{}}
	for name, values := range response.Header {
		switch {
		case name == "Set-Cookie":
		case slices.ContainsFunc(values, func(value string) bool { return !utf8.ValidString(value) }):
			for _, value := range values {
				o.RawHeader[name] = append(o.RawHeader[name], []byte(value))
			}
		default:
			o.Header[name] = values
		}
	}
	httpbody.Mark(o.Header, asked, o.Header) // In the header, since readOutput refuses a member that it does not know.
	if isPlainText(response.Body) {
		o.Body = string(response.Body)
	} else {
		o.Base64 = response.Body
	}
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(o)
	return bytes.TrimSpace(encoded.Bytes()), err
}

// isPlainText reports whether a body is better stored as a string, which Postgres
// compresses well, than in base64. Escapes can make a string six times as long.
func isPlainText(body []byte) bool {
	escapes := 3 * (bytes.Count(body, []byte("\u2028")) + bytes.Count(body, []byte("\u2029")))
	for _, c := range body {
		switch {
		case c == '"' || c == '\\' || c == '\n' || c == '\t':
			escapes++
		case c < ' ':
			escapes += 5
		}
	}
	return escapes <= max(len(body)/2, 1<<10) && utf8.Valid(body)
}

// readOutput reads what encodeOutput wrote, or what an operator gave on resolving a
// call as done: nothing, a response in the same form, or any JSON for a body.
func readOutput(recorded []byte) *request.Stored {
	if len(recorded) == 0 || string(bytes.TrimSpace(recorded)) == "null" {
		return &request.Stored{Status: http.StatusNoContent, Header: http.Header{}}
	}
	var o output
	decoder := json.NewDecoder(bytes.NewReader(recorded))
	if decoder.DisallowUnknownFields(); decoder.Decode(&o) != nil || o.Status < 200 || o.Status > 599 {
		return &request.Stored{Status: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: recorded}
	}
	header := http.Header{}
	for name, values := range o.Header {
		for _, value := range values {
			header.Add(name, value)
		}
	}
	for name, values := range o.RawHeader {
		for _, value := range values {
			header.Add(name, string(value))
		}
	}
	request.DropHopByHop(header)
	return &request.Stored{Status: o.Status, Header: header, Trailer: o.Header, Body: append([]byte(o.Body), o.Base64...)}
}
