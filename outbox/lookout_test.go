package outbox_test

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestRelayFindsAMessageFromSQLWithoutItsPoll(t *testing.T) {
	r := relaytest.New(t)
	r.Enqueue(subject, []string{"first"})
	r.Relay(outbox.RelayConfig{Poll: time.Hour, Lease: time.Hour})
	r.Drained()
	// A stall could make one message look like that of a slow transaction, so more follow.
	for round := range 2 {
		sent := len(r.Stored())
		testenv.Eventually(t, "a message from SQL", func() bool {
			r.Exec(`SELECT semel.enqueue($1, gen_random_uuid()::text, $2::int::text)`, subject, round)
			return len(r.Stored()) > sent
		})
	}
}
