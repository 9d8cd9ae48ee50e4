package main

import (
	"context"
	"fmt"
	"time"
)

// scopes and distance are the two loads in which a group has little to gain.

func (b *bench) scopes(ctx context.Context, lineUp []*contender) error {
	const scopes = 1000
	all, err := b.race(ctx, lineUp, func(orders int) load {
		l := backlogOf(orders)
		l.scopes = scopes
		return l
	})
	if err != nil {
		return err
	}
	b.report.section("Many scopes", fmt.Sprintf("The orders are spread at random over %s scopes, and a group never mixes scopes.", whole(scopes)))
	b.reportRates(all, "semel-each", noSlowerInGroups)
	return nil
}

func (b *bench) distance(ctx context.Context, lineUp []*contender) error {
	usual := b.delay
	defer func() { b.delay = usual }()
	b.delay = max(usual, 2*time.Millisecond)
	all, err := b.race(ctx, untuned(lineUp), backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Distant Postgres", fmt.Sprintf("A proxy adds %s to each round trip between the worker and Postgres.", b.delay))
	b.reportRates(all, "semel-each", noSlowerInGroups)
	return nil
}

func noSlowerInGroups(c *contender) float64 {
	if c.name == "semel-each" {
		return 0
	}
	return 1
}

// untuned copies contenders for a load on which their usual rates do not hold.
func untuned(lineUp []*contender) (copies []*contender) {
	for _, c := range lineUp {
		fresh := *c
		fresh.rate = 0
		copies = append(copies, &fresh)
	}
	return copies
}
