package proxy_test

import (
	"math"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/proxy"
)

func TestTheLongestDurationsDoNotOverflow(t *testing.T) {
	for name, cfg := range map[string]proxy.Config{
		"wait":    {Wait: math.MaxInt64},
		"timeout": {Timeout: math.MaxInt64},
		"both":    {Wait: time.Hour, Timeout: math.MaxInt64 - time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, cfg)
			for range 2 {
				r.send("POST /201", "k", "", 201, "call 1")
			}
			r.send("GET /200", "", "", 200, "call 2")
		})
	}
}
