package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

func TestTheCheckerSeesEachKindOfDamageToAClaim(t *testing.T) {
	plan := meddle.Plan{Signal: meddle.InWait, Cancel: meddle.AtStart, Verdict: meddle.Verdict{Approved: true}}
	for name, c := range map[string]struct {
		damage func(*claimTrace)
		want   string
	}{
		"none":              {func(*claimTrace) {}, "<nil>"},
		"no ending":         {func(c *claimTrace) { c.Outcomes = nil }, "promised approved"},
		"two endings":       {func(c *claimTrace) { c.Outcomes = append(c.Outcomes, "cancelled") }, "promised approved"},
		"lost signal":       {func(c *claimTrace) { c.Outcomes[0] = "expired" }, "promised approved"},
		"late signal used":  {func(c *claimTrace) { c.told.Signal = tasks.Late }, "promised expired"},
		"lost cancel":       {func(c *claimTrace) { c.told.Cancel = tasks.Delivered }, "promised cancelled"},
		"ran though stored": {func(c *claimTrace) { c.told.Cancel, c.Outcomes[0] = tasks.Stored, "cancelled" }, "it ran after"},
		"second child":      {func(c *claimTrace) { c.Reviewers = append(c.Reviewers, "policy") }, "has the reviews"},
		"lost child":        {func(c *claimTrace) { c.Reviewers = c.Reviewers[1:] }, "has the reviews"},
		"second question":   {func(c *claimTrace) { c.asked++ }, "asked 2 times"},
		"wrong result":      {func(c *claimTrace) { c.Seen[0]++ }, "did not commit"},
		"wrong receipt":     {func(c *claimTrace) { c.told.Signal = tasks.Stored }, `was told "stored"`},
	} {
		trace := claimTrace{
			Outcomes: []string{"approved"}, Seen: []int64{1, 2}, Reviewers: []string{"amount", "policy"}, Nonces: []int64{1, 2},
			asked: 1, told: meddle.Told{Signal: tasks.Delivered, Cancel: tasks.Late},
		}
		c.damage(&trace)
		if got := fmt.Sprint(trace.check(plan)); !strings.Contains(got, c.want) {
			t.Errorf("%s: the checker says %q, want %q", name, got, c.want)
		}
	}
}
