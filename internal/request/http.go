package request

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// HTTP returns the problem as a response of RFC 9457.
func (p *Problem) HTTP() (status int, header http.Header, body []byte) {
	switch p.Code {
	case CodeKeyMissing, CodeKeyInvalid, CodeBadRequest:
		status = http.StatusBadRequest
	case CodeUnauthorized:
		status = http.StatusUnauthorized
	case CodeNoScope, CodeCrossOrigin, CodeSubjectForbidden:
		status = http.StatusForbidden
	case CodeNoRoute, CodeNoStream:
		status = http.StatusNotFound
	case CodeWrongMethod:
		status = http.StatusMethodNotAllowed
	case CodeMailboxFull:
		status = http.StatusTooManyRequests
	case CodeRunning:
		status = http.StatusConflict
	case CodeGivenUp, CodeErased:
		status = http.StatusGone
	case CodeRequestTooLarge:
		status = http.StatusRequestEntityTooLarge
	case CodeConflict, CodeOtherCaller, CodeOtherName:
		status = http.StatusUnprocessableEntity
	case CodeHeld:
		status = http.StatusBadGateway
	case CodeUnavailable, CodeOverloaded, CodeNotSent:
		status = http.StatusServiceUnavailable
	default:
		status = http.StatusInternalServerError
	}
	body, _ = json.Marshal(struct { // Strings and an integer always encode.
		Type   string `json:"type"`
		Title  string `json:"title"`
		Status int    `json:"status"`
		Code   Code   `json:"code"`
		Detail string `json:"detail"`
	}{"about:blank", http.StatusText(status), status, p.Code, p.Detail})
	header = http.Header{"Content-Type": {"application/problem+json"}, "X-Content-Type-Options": {"nosniff"}}
	if p.RetryAfter > 0 {
		header.Set("Retry-After", strconv.FormatInt(int64((p.RetryAfter-1)/time.Second)+1, 10))
	}
	return status, header, append(body, '\n')
}

// Write sends the problem.
func (p *Problem) Write(w http.ResponseWriter) {
	status, header, body := p.HTTP()
	for name, values := range header {
		w.Header()[name] = values
	}
	w.WriteHeader(status)
	_, _ = w.Write(body) // A caller that has gone needs no answer.
}

// SafeMethod reports whether HTTP defines the method as one that changes nothing.
func SafeMethod(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

// DropHopByHop removes the headers that describe one connection or one framing
// of a message, and not the message.
func DropHopByHop(header http.Header) {
	for _, value := range header["Connection"] {
		for name := range strings.SplitSeq(value, ",") {
			header.Del(strings.TrimSpace(name))
		}
	}
	for _, name := range [...]string{
		"Connection", "Content-Length", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection",
		"Te", "Trailer", "Transfer-Encoding", "Upgrade",
	} {
		header.Del(name)
	}
}

// HeaderSize is what a header counts towards the limit on a response.
func HeaderSize(header http.Header) (size int) {
	for name, values := range header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	return size
}
