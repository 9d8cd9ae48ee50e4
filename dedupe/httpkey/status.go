package httpkey

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
)

// maxErrorBody is how much of a response a StatusError keeps.
const maxErrorBody = 4 << 10

// Statuses lists the status codes with which a provider says that it did
// nothing: [semel.ClassDefinite] if a retry may succeed, [semel.ClassPermanent]
// if not. Of the codes that it leaves out, 2xx is success and all others are
// unknown. List a 2xx code as [semel.ClassUnknown] if it promises nothing.
type Statuses map[int]semel.Class

// CommonStatuses returns what status codes mean at most providers. 408, 425 and
// 429 are definite, and the other common 4xx codes are permanent. That leaves
// unknown 409, which may mean that an earlier call is running, and every 5xx,
// since a gateway may answer 503 after it has passed the request on.
func CommonStatuses() Statuses {
	s := Statuses{}
	for _, code := range [...]int{400, 401, 402, 403, 404, 405, 406, 410, 411, 412, 413, 414, 415, 422, 428, 431} {
		s[code] = semel.ClassPermanent
	}
	for _, code := range [...]int{408, 425, 429} {
		s[code] = semel.ClassDefinite
	}
	return s
}

// Check is [Statuses.Check] with [CommonStatuses].
func Check(resp *http.Response) error { return CommonStatuses().Check(resp) }

// Check returns nil for a success, and otherwise a [*StatusError] marked with
// the class of the status. A definite one waits for the response's Retry-After-Ms
// or Retry-After, up to a day. A failure at the end of a redirect is unknown, whatever its code.
// The body stays whole, and the caller closes it.
func (s Statuses) Check(resp *http.Response) error {
	class, listed := s[resp.StatusCode]
	if !listed && resp.StatusCode/100 == 2 {
		return nil
	}
	err := &StatusError{Code: resp.StatusCode, RetryAfter: retryAfter(resp.Header, time.Now())}
	if resp.Body != nil && resp.StatusCode != http.StatusSwitchingProtocols {
		err.Body, _ = io.ReadAll(io.LimitReader(resp.Body, maxErrorBody)) // The status stands without it.
		resp.Body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(bytes.NewReader(err.Body), resp.Body), resp.Body}
	}
	switch redirected := resp.Request != nil && resp.Request.Response != nil; {
	case !redirected && class == semel.ClassDefinite:
		return semel.RetryAfter(err.RetryAfter, err)
	case !redirected && class == semel.ClassPermanent:
		return semel.Permanent(err)
	}
	return semel.Unknown(err)
}

// StatusError is a response that was no success.
type StatusError struct {
	// Code is the status code.
	Code int
	// RetryAfter is the wait that the response asked for, or zero.
	RetryAfter time.Duration
	// Body is the first 4 KiB of the body. It is left out of the error's text,
	// which is logged and stored.
	Body []byte
}

func (e *StatusError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the server answered %d %s", e.Code, http.StatusText(e.Code)))
}

// retryAfter reads milliseconds, as the providers of models send them, or else seconds or a date.
// A date is measured from the response's own, since the two clocks may differ.
func retryAfter(header http.Header, now time.Time) time.Duration {
	if ms, err := strconv.ParseFloat(strings.TrimSpace(header.Get("Retry-After-Ms")), 64); err == nil && ms >= 0 {
		return time.Duration(min(ms*float64(time.Millisecond), float64(request.MaxRetryAfter)))
	}
	value := strings.TrimSpace(header.Get("Retry-After"))
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(min(seconds, uint64(request.MaxRetryAfter/time.Second))) * time.Second
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if date, err := http.ParseTime(header.Get("Date")); err == nil {
		now = date
	}
	return min(max(at.Sub(now), 0), request.MaxRetryAfter)
}
