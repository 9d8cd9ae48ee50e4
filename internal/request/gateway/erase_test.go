package gateway_test

import (
	"testing"
)

func TestARepeatOfAnErasedCallIsToldSo(t *testing.T) {
	onWires(t, []wire{overHTTP}, "{principal: alice, tools: {pay: {policy: replay}}}", func(t *testing.T, r *rig) {
		c, a := r.connect(), arguments{What: "1 Elm Street"}
		c.keyed("k", "write", a).wantFresh(t, "run 1")
		c.call("pay", a).wantFresh(t, "run 2")
		r.operate("erase", "--scope", "alice", "--all", "--yes")
		r.awaitRows(0, `journal_effects WHERE position('Elm' IN input) > 0 OR position('run ' IN output) > 0`)
		r.awaitRows(0, `gateway_calls`)
		c.keyed("k", "write", a).wantProblem(t, "erased")
		c.call("pay", a).wantProblem(t, "erased")
		r.wantRuns(2)
	})
}
