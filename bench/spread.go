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

// examplePool is the size of the pool of examples/orders.
const examplePool = 16

func (b *bench) distance(ctx context.Context, lineUp []*contender) error {
	usual := b.delay
	defer func() { b.delay = usual }()
	b.delay = max(usual, 2*time.Millisecond)
	lineUp = untuned(lineUp)
	for _, c := range lineUp {
		c.Pool = examplePool
	}
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Distant Postgres", fmt.Sprintf("A proxy adds %s to each round trip between the worker and Postgres. "+
		"Every contender has %d connections.", b.delay, examplePool))
	b.reportRates(all, "baseline", func(c *contender) float64 {
		return map[string]float64{"semel-each": 1.85, "semel-group": 3.8, "semel-pipeline": 8}[c.name]
	})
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
