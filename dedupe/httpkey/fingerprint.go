package httpkey

import (
	"net/http"
	"strings"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/task"
)

// maxInflation is how many times MaxRequestBytes a compressed body is inflated
// to. A larger one counts by its bytes.
const maxInflation = 8

// body is a request's body, as it was sent and without its compression.
type body struct {
	sent, plain []byte
	// drained is set if outer middleware has parsed the form, and left nothing to read.
	drained bool
}

// fingerprint is that of the request's content, however it is encoded. It is a stored format.
func (m *Middleware) fingerprint(r *http.Request, b body) []byte {
	path, query, _ := strings.Cut(targetOf(r), "?")
	if query != "" {
		path += "?" + httpbody.Query(query)
	}
	subject := m.subject(r, path, plainHeader)
	kind, content := httpbody.Content(r.Header.Get("Content-Type"), b.plain)
	if b.drained && len(b.plain) == 0 {
		kind, content = "parsed form", parsedParts(r.MultipartForm)
	}
	if kind != "" {
		subject += "\n" + kind
	}
	fingerprint, _ := canon.Fingerprint(subject, content, m.cfg.Fields...) // A body need not be JSON.
	return fingerprint
}

// asSent is what keys from schema versions 1 and 2 know a request by.
func (m *Middleware) asSent(r *http.Request, b body) *task.Sent {
	subject := m.subject(r, targetOf(r), func(_, value string) string { return value })
	fingerprint, _ := canon.Fingerprint(subject, b.sent, m.cfg.Fields...)
	return &task.Sent{Fingerprint: fingerprint, Bodiless: len(b.sent) == 0}
}

// plainHeader is a header's value without what only tells how the body is encoded.
func plainHeader(name, value string) string {
	switch name {
	case "content-type":
		return httpbody.Type(value)
	case "content-length":
		return ""
	}
	return value
}

// targetOf is the target that was sent, before any prefix was stripped.
func targetOf(r *http.Request) string {
	if strings.HasPrefix(r.RequestURI, "/") {
		return r.RequestURI
	}
	return r.URL.RequestURI()
}

// subject is all of a request but its body that counts in a fingerprint.
func (m *Middleware) subject(r *http.Request, target string, spell func(name, value string) string) string {
	lines := []string{r.Method + " " + target}
	for _, name := range m.cfg.Headers {
		values := r.Header.Values(name)
		if name == "host" {
			values = []string{r.Host} // net/http moves it out of the header.
		}
		if len(values) > 0 {
			lines = append(lines, name+": "+spell(name, strings.Join(values, ", ")))
		}
	}
	return strings.Join(lines, "\n")
}
