package request_test

import (
	"math"
	"testing"
	"time"

	"github.com/semel/semel/internal/request"
)

func TestRetryAfterIsRoundedUp(t *testing.T) {
	for wait, want := range map[time.Duration]string{time.Second: "1", time.Second + 1: "2", math.MaxInt64: "9223372037"} {
		if _, header, _ := request.Unavailable(wait).HTTP(); header.Get("Retry-After") != want {
			t.Errorf("%s: got %s, want %s", wait, header.Get("Retry-After"), want)
		}
	}
}
