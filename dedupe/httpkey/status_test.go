package httpkey_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
)

func TestRetryAfterMsComesBeforeRetryAfter(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"250": 250 * time.Millisecond, " 1.5": 1500 * time.Microsecond, "0": 0, "1e300": 24 * time.Hour,
		"": 7 * time.Second, "-1": 7 * time.Second, "NaN": 7 * time.Second, "soon": 7 * time.Second,
	} {
		err := httpkey.Check(&http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After-Ms": {value}, "Retry-After": {"7"}}})
		if _, wait := semel.Classify(err); wait != want {
			t.Errorf("%q gave a wait of %s, want %s", value, wait, want)
		}
	}
}
