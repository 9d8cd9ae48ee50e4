package examples_test

import (
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestAgentsRefundAndEmailOnceAndCatchTheLostKey(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.New(t), "agent", "-ticket", "t")
	f.start(2)
	f.awaitReady("orchestrator")
	f.await("the cases to close and the lost key to be held", func() bool {
		return f.Count(`SELECT count(*) FROM closed_cases`) >= 3 && f.Count(`SELECT count(*) FROM semel.pending WHERE state = 'held'`) > 0
	})
	for _, agent := range []string{"orchestrator", "billing", "support"} {
		f.awaitIdle(agent)
	}
	copies := f.copies
	f.drain()

	orders := []string{"t-lamp", "t-desk", "t-rug"}
	requireSame(t, "refunds", f.column(`SELECT order_id FROM refunds`), orders)
	requireSame(t, "emails", f.column(`SELECT order_id FROM emails`), orders)
	requireSame(t, "closed cases", f.column(`SELECT c.order_id FROM closed_cases c JOIN refunds r ON r.id = c.refund_id AND r.order_id = c.order_id`), orders)
	requireSame(t, "parked tasks", f.column(`SELECT concat_ws(' ', consumer, state, reason) FROM semel.pending`), []string{"billing held look_alike"})
	// Two cases kept their key from support to billing and back.
	if n := f.Count(`SELECT count(*) FROM (SELECT FROM semel.keys GROUP BY key HAVING count(DISTINCT hop) = 3) AS round_trips`); n != 2 {
		t.Errorf("%d keys made three hops, want 2", n)
	}
	if story := copies[0].Stdout() + copies[1].Stdout(); !strings.Contains(story, "is HELD") {
		t.Errorf("the hold is not told:\n%s", story)
	}
}
