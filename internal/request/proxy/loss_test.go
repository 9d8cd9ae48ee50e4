package proxy_test

import (
	"testing"

	"github.com/semel/semel/internal/request/proxy"
)

func TestNothingIsForwardedWhileALossOfCommitsWaitsForAnOperator(t *testing.T) {
	r := start(t, proxy.Config{})
	r.Exec(`INSERT INTO semel.recovery_losses (consumer, broker_time, acked_through) VALUES ('shop', now(), 0)`)
	r.send("POST /201", "lost", "order", 503, "unavailable")
	r.calls(0)
	r.Exec(`UPDATE semel.recovery_losses SET recovered_at = now()`)
	r.Pool.Reset() // The proxy reads the record again for a new session, and otherwise after a second.
	r.send("POST /201", "lost", "order", 201, "call")
	r.calls(1)
}
