package gateway_test

import "testing"

func TestNoCallIsSentWhileALossOfCommitsWaitsForAnOperator(t *testing.T) {
	onWires(t, []wire{overHTTP}, "", func(t *testing.T, r *rig) {
		c, a := r.connect(), arguments{What: "order"}
		c.keyed("kept", "write", a).wantFresh(t, "run 1")
		r.env.Exec(`INSERT INTO semel.recovery_losses (consumer, broker_time, acked_through) VALUES ('shop', now(), 0)`)
		c.keyed("lost", "write", a).wantProblem(t, "unavailable")
		c.keyed("kept", "write", a).wantShared(t, "run 1")
		r.wantRuns(1)
		r.env.Exec(`UPDATE semel.recovery_losses SET recovered_at = now()`)
		c.keyed("lost", "write", a).wantFresh(t, "run 2")
	})
}
