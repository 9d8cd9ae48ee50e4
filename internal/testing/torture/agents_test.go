package main

import (
	"slices"
	"testing"

	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/programs"
)

func TestTheCheckerSeesEachKindOfDamageToAnAgent(t *testing.T) {
	p := programs.Program{Acts: []string{"call", "row", "event"}, Result: "spare"}
	sound := func() agentTrace { return agentTrace{"spare", []string{"call"}, []string{"row"}, []string{"event"}} }
	tryDamage(t, sound, func(v *verdict, got agentTrace) { v.judgeAgent(0, p, got, true) }, map[string]damage[agentTrace]{
		"a second path":  {func(a *agentTrace) { a.calls = append(a.calls, "usual") }, g9},
		"another result": {func(a *agentTrace) { a.result = "usual" }, g9},
		"a second call":  {func(a *agentTrace) { a.calls = append(a.calls, "call") }, g4},
		"a second row":   {func(a *agentTrace) { a.rows = append(a.rows, "row") }, g1},
		"a second event": {func(a *agentTrace) { a.events = append(a.events, "event") }, g3},
		"a lost call":    {func(a *agentTrace) { a.calls = nil }, g2},
	})
}

func TestTheCheckerSeesAHoldThatNoUnknownOutcomeExplains(t *testing.T) {
	sound := func() hold {
		return hold{Subject: string(agent), Reason: schema.ReasonEffectUnknown, InDoubt: []string{programs.Blind}}
	}
	tryDamage(t, sound, func(v *verdict, h hold) { v.judgeHolds(map[string]hold{"": h}) }, map[string]damage[hold]{
		"no call is in doubt":        {func(h *hold) { h.InDoubt = nil }, needlessHold},
		"the call can be looked up":  {func(h *hold) { h.InDoubt[0] = programs.LookedUp }, needlessHold},
		"it is said to have strayed": {func(h *hold) { h.Reason = schema.ReasonUnreachedCall }, needlessHold},
		"a short task":               {func(h *hold) { *h = hold{Subject: string(batch), Reason: schema.ReasonTxEnded} }, needlessHold},
		"too old within retention":   {func(h *hold) { h.Reason = schema.ReasonTooOld }, needlessHold},
		"a look-alike of nothing":    {func(h *hold) { h.Reason = schema.ReasonLookAlike }, needlessHold},
		"a payout that was doubled":  {func(h *hold) { *h = hold{Subject: payoutSubject, Reason: schema.ReasonLookAlike} }, ""},
	})
}

func TestAQuarterOfTheTasksAreAgentsAndEachShareHasEveryMode(t *testing.T) {
	for _, s := range []settings{{tasks: 200, faults: 4}, {tasks: 603, faults: 12}, {tasks: 4000, faults: 40}, {tasks: 200_000, faults: 500}} {
		work := s.workload()
		modesOf := func(from, count int) (modes []mode) {
			for n := range count {
				modes = append(modes, work.job(from+n).mode)
			}
			return modes
		}
		for _, modes := range [][]mode{modesOf(0, s.tasks), modesOf(0, work.share), modesOf(s.tasks, topUp)} {
			if agents := len(slices.DeleteFunc(slices.Clone(modes), func(m mode) bool { return m != agent })); 4*agents < len(modes) {
				t.Errorf("%d of %d tasks are agents", agents, len(modes))
			}
			for _, m := range []mode{each, group, batch, pipelined, viaSQL, long} {
				if !slices.Contains(modes, m) {
					t.Errorf("none of %d tasks is of %s", len(modes), m)
				}
			}
		}
	}
}
