package main

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
)

const agentTurns, agentsAtOnce = 20, 1000

func (b *bench) long(ctx context.Context, lineUp []*contender) error {
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Long tasks", "A recorded plan, then an outside call, which is the publishing of the event. There is no business write. "+
		"Semel also commits the call's intent before making it; a DBOS step records only its outcome.")
	b.reportRates(all, "dbos-long", ownTarget)
	return nil
}

// agents times one wave of loops, all under way at once.
func (b *bench) agents(ctx context.Context, lineUp []*contender) error {
	all := make([]series, len(lineUp))
	for round := range b.rounds {
		for i, c := range lineUp {
			res, err := b.timed(ctx, "round "+strconv.Itoa(round+1), c, backlogOf(cmp.Or(b.orders, agentsAtOnce)))
			if err != nil {
				return err
			}
			all[i] = series{c, append(all[i].results, res)}
		}
	}
	b.report.section("Agent loops", fmt.Sprintf("Each task takes %d turns, and %s run at once on %d connections. A turn records a model's answer, "+
		"and then makes a call with it: a memo and an effect, or two steps. Models and tools take no time.", agentTurns, whole(agentsAtOnce), lineUp[0].Pool))
	b.reportRates(all, "dbos-agent", ownTarget)
	return nil
}
