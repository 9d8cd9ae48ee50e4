package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A series is one contender's results over the rounds.
type series struct {
	*contender
	results []result
}

// of picks one figure from each round.
func (s series) of(figure func(result) float64) sample {
	var values sample
	for _, r := range s.results {
		values = append(values, figure(r))
	}
	return values
}

func (s series) rates() sample { return s.of(result.rate) }

func (s series) peakRSS() float64 {
	return slices.Max(s.of(func(r result) float64 { return float64(r.peakRSS) }))
}

// race tunes the contenders and then times each in turn, round after round, so
// that a change in the machine's speed falls on all of them.
func (b *bench) race(ctx context.Context, lineUp []*contender, shape func(orders int) load) ([]series, error) {
	all := make([]series, len(lineUp))
	for i, c := range lineUp {
		all[i].contender = c
		if err := b.tune(ctx, c); err != nil {
			return nil, err
		}
	}
	for round := range b.rounds {
		for turn := range all {
			s := &all[(round+turn)%len(all)]
			res, err := b.timed(ctx, "round "+strconv.Itoa(round+1), s.contender, shape(b.size(s.contender, b.duration)))
			if err != nil {
				return nil, err
			}
			s.results = append(s.results, res)
		}
	}
	return all, nil
}

// timed runs a contender over one backlog.
func (b *bench) timed(ctx context.Context, purpose string, c *contender, l load) (result, error) {
	res, err := b.tryFresh(ctx, c, func(t *trial) (result, error) { return t.drain(ctx, l) })
	if err == nil {
		b.log(purpose, c, res)
	}
	return res, err
}

func (b *bench) log(purpose string, c *contender, res result) {
	// A plan that went wrong on a young table would be a slow run's likeliest cause.
	var scans string
	for _, t := range res.tables {
		if each := t.SeqRows / int64(res.orders); each >= 10 {
			scans += fmt.Sprintf("; scanned %d rows of %s for each", each, t.Name)
		}
	}
	b.progress.Printf("%-8s %-12s concurrency %-7s %7d orders in %5.2fs, %6.0f/s%s",
		purpose, c.name, concurrencyOf(c), res.orders, res.elapsed.Seconds(), res.rate(), scans)
}

// size is the number of orders that keeps a tuned contender busy for d.
func (b *bench) size(c *contender, d time.Duration) int {
	if b.orders > 0 {
		return b.orders
	}
	return max(fewest, int(c.rate*d.Seconds()))
}

// tune finds a contender's rate and best concurrency, once.
func (b *bench) tune(ctx context.Context, c *contender) error {
	sweep := b.sweep && len(c.sweep) > 0
	if c.rate > 0 || b.orders > 0 && !sweep {
		return nil
	}
	// One worker clears ever larger backlogs, until one lasts long enough to give a rate.
	pilot, err := b.tryFresh(ctx, c, func(t *trial) (result, error) {
		for orders := fewest; ; orders *= 3 {
			res, err := t.drain(ctx, backlogOf(orders))
			if err != nil || res.elapsed >= b.duration/5 {
				return res, err
			}
		}
	})
	if err != nil {
		return err
	}
	b.log("pilot", c, pilot)
	c.rate = pilot.rate()
	if !sweep {
		return nil
	}
	l := backlogOf(b.size(c, b.duration/3))
	candidate := *c
	c.rate = 0
	for _, n := range c.sweep {
		candidate.Concurrency = n
		res, err := b.timed(ctx, "sweep", &candidate, l)
		if err != nil {
			return err
		}
		if res.rate() > c.rate {
			c.Concurrency, c.rate = n, res.rate()
		}
	}
	return nil
}

func concurrencyOf(c *contender) string {
	if c.Concurrency == 0 {
		return "default"
	}
	return strconv.Itoa(c.Concurrency)
}

// reportConcurrency prints the sweep's choices as the flag that repeats them.
func (b *bench) reportConcurrency() {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(b.contenders)) {
		if c := b.contenders[name]; b.sweep && c.rate > 0 && len(c.sweep) > 0 {
			pairs = append(pairs, name+"="+concurrencyOf(c))
		}
	}
	if len(pairs) > 0 {
		b.report.text("To repeat this run without the sweep: `-concurrency %s`", strings.Join(pairs, ","))
	}
}
