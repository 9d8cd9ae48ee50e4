package httpkey

import (
	"net/http"
	"strings"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request/httpbody"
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

// fingerprints returns that of the request's bytes, which is a stored format, and
// that of its content. They are equal for a request that needs no decoding.
func (m *Middleware) fingerprints(r *http.Request, b body) (ofBytes, ofContent []byte) {
	subject := m.subject(r, targetOf(r), func(_, value string) string { return value })
	ofBytes, _ = canon.Fingerprint(subject, b.sent, m.cfg.Fields...) // A body need not be JSON.

	path, query, _ := strings.Cut(targetOf(r), "?")
	if query != "" {
		path += "?" + httpbody.Query(query)
	}
	plainSubject := m.subject(r, path, plainHeader)
	kind, content := httpbody.Content(r.Header.Get("Content-Type"), b.plain)
	if b.drained && len(b.plain) == 0 {
		// The kind also sets an empty form apart from a key that has no content stored.
		kind, content = "parsed form", parsedParts(r.MultipartForm)
	}
	if kind != "" {
		plainSubject += "\n" + kind
	}
	if plainSubject == subject && string(content) == string(b.sent) {
		return ofBytes, ofBytes
	}
	ofContent, _ = canon.Fingerprint(plainSubject, content, m.cfg.Fields...)
	return ofBytes, ofContent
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
