package main

import (
	"cmp"
	"context"
	"fmt"
)

// blockedAccount is the ordering key whose first task is dead.
const blockedAccount = "blocked"

func (b *bench) order(ctx context.Context, lineUp []*contender) error {
	behind := cmp.Or(b.parked, 100_000)
	for _, c := range lineUp {
		if c.name == "ordered-behind" {
			c.behind = behind
		}
	}
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Order", "The job of the throughput measurement, with each order under one of the ordering keys at random. "+
		"The baseline keeps no order, and the events keep none in any contender.")
	b.reportRates(all, "baseline", ownTarget)
	if free, blocked := rateOf(all, "ordered-group"), rateOf(all, "ordered-behind"); free > 0 && blocked > 0 {
		b.report.text("With %s tasks behind a dead one, the other keys run at %s their rate; target %s.",
			whole(behind), times(blocked/free), verdict("0.9×", blocked >= 0.9*free))
	}
	return nil
}

// blockAccount leaves the contender's tasks behind a dead one, and waits until all have their places.
func (t *trial) blockAccount(ctx context.Context) error {
	for _, l := range []load{{failing: 1, account: blockedAccount}, {others: t.behind, account: blockedAccount}} {
		if err := t.send(ctx, l); err != nil {
			return err
		}
	}
	if _, err := t.finish(ctx); err != nil {
		return err
	}
	for range patience / poll {
		var placed bool
		err := t.db.QueryRow(ctx, `SELECT count(*) > $1 FROM semel.task_pending WHERE track IS NOT NULL`, t.behind).Scan(&placed)
		if err != nil || placed {
			return err
		}
		if err := t.sleep(ctx, poll); err != nil {
			return err
		}
	}
	return fmt.Errorf("the %d tasks behind the dead one were not placed", t.behind)
}
