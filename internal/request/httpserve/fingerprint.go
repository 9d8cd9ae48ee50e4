package httpserve

import (
	"bytes"
	"math"
	"net/http"
	"strings"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/task"
)

const (
	// maxInflation is how many times the limit on a request a compressed body is
	// inflated to. A larger one counts by its bytes.
	maxInflation = 8
	// smallInflated is what a compressed body is first given room for, so that a
	// small one does not wait as the largest must.
	smallInflated = 64 << 10
)

// Content is a request whose body has been decoded.
type Content struct {
	// Plain is the body without its compression.
	Plain []byte
	x     *Exchange
}

// Examine calls use with the content of a body that has been read. There is
// room for it only during that call.
func (x *Exchange) Examine(use func(Content)) *request.Problem {
	ctx, codings := x.r.Context(), httpbody.Codings(x.r.Header)
	most := maxInflation * min(x.server.MaxRequest, math.MaxInt32)
	limits := []int{0}
	if len(codings) > 0 {
		limits = []int{min(smallInflated, most), most}
	}
	for _, limit := range limits {
		done := false
		hadRoom := x.Parse(ctx, httpbody.DecoderSize(codings)+request.ParseCopies*max(limit, len(x.Sent)), func() {
			plain, fits := x.plain(limit)
			if done = fits || limit == most; done {
				use(Content{plain, x})
			}
		})
		if done {
			return nil
		}
		if !hadRoom {
			break
		}
	}
	return request.Overloaded()
}

func (x *Exchange) plain(limit int) (plain []byte, fits bool) {
	switch {
	case !x.parsed:
		return httpbody.Plain(x.r.Header, x.Sent, int64(limit))
	case x.r.MultipartForm != nil:
		return nil, true // Only a URL-encoded form can be written out again.
	}
	return []byte(x.r.PostForm.Encode()), true
}

// Fingerprints returns that of the request's content, however it is encoded, and what keys from schema
// versions 1 and 2 know the request by. Both are stored formats. The headers are in lower case and sorted.
func (c Content) Fingerprints(headers, fields []string) (ofContent []byte, asSent *task.Sent) {
	r := c.x.r
	path, query, _ := strings.Cut(targetOf(r), "?")
	if query != "" {
		path += "?" + httpbody.Query(query)
	}
	subject := subjectOf(r, path, headers, plainHeader)
	kind, content := httpbody.Content(r.Header.Get("Content-Type"), c.Plain)
	if c.x.parsed && len(c.Plain) == 0 {
		kind, content = "parsed form", parsedParts(r.MultipartForm)
	}
	if kind != "" {
		subject += "\n" + kind
	}
	ofContent, _ = canon.Fingerprint(subject, content, fields...) // A body need not be JSON.
	asSent = &task.Sent{Fingerprint: ofContent, Bodiless: len(c.x.Sent) == 0}
	sentSubject := subjectOf(r, targetOf(r), headers, func(_, value string) string { return value })
	if sentSubject != subject || !bytes.Equal(c.x.Sent, content) {
		asSent.Fingerprint, _ = canon.Fingerprint(sentSubject, c.x.Sent, fields...)
	}
	return ofContent, asSent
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

// subjectOf is all of a request but its body that counts in a fingerprint.
func subjectOf(r *http.Request, target string, headers []string, spell func(name, value string) string) string {
	lines := []string{r.Method + " " + target}
	for _, name := range headers {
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
