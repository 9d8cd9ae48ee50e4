package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/google/uuid"
)

func (b *bench) latency(ctx context.Context, lineUp []*contender) error {
	baseline := b.contenders["baseline"]
	if err := b.tune(ctx, baseline); err != nil {
		return err
	}
	capacity, err := b.timed(ctx, "capacity", baseline, backlogOf(b.size(baseline, b.duration)))
	if err != nil {
		return err
	}
	rate := capacity.rate() / 10

	delays := map[*contender]sample{}
	for round := range b.rounds {
		arrivals := poisson(rate, b.duration)
		for turn := range lineUp {
			c := lineUp[(round+turn)%len(lineUp)]
			_, err := b.tryFresh(ctx, c, func(t *trial) (result, error) {
				got, err := t.trickle(ctx, arrivals)
				delays[c] = append(delays[c], got...)
				return result{}, err
			})
			if err != nil {
				return err
			}
			b.progress.Printf("round %d  %-12s p50 so far %.2f ms", round+1, c.name, delays[c].median())
		}
	}

	b.report.section("Latency", fmt.Sprintf("From the publishing of a task to the storing of its event, at %s tasks a second: a tenth of "+
		"the baseline's capacity. Arrivals are random, the same for all, and do not wait for the worker. Rounds are pooled.", whole(rate)))
	rows := [][]string{{"Contender", "Tasks", "p50", "p99", "Max", "Target: p50", "Target: p99"}}
	for _, c := range lineUp {
		got, base := delays[c], delays[baseline]
		goal := func(q float64) string {
			if c == baseline || base == nil {
				return ""
			}
			return verdict("the baseline's", got.quantile(q) <= base.quantile(q))
		}
		ms := func(v float64) string { return fmt.Sprintf("%.2f ms", v) }
		rows = append(rows, []string{c.label, whole(len(got)), ms(got.median()), ms(got.quantile(0.99)), ms(slices.Max(got)), goal(0.5), goal(0.99)})
	}
	b.report.table(rows)
	return nil
}

// poisson returns the times of independent arrivals during d; at least one.
func poisson(perSecond float64, d time.Duration) []time.Duration {
	var arrivals []time.Duration
	for at := time.Duration(0); at < d; at += time.Duration(rand.ExpFloat64() / perSecond * float64(time.Second)) {
		arrivals = append(arrivals, at)
	}
	return arrivals
}

// trickle sends an order at each arrival, and returns their delays in milliseconds.
func (t *trial) trickle(ctx context.Context, arrivals []time.Duration) (sample, error) {
	published := make(map[string]time.Time, len(arrivals))
	start := time.Now()
	for _, at := range arrivals {
		number := t.sent.tasks()
		msg, err := task(number, uuid.New(), false)
		if err != nil {
			return nil, err
		}
		if err := t.sleep(ctx, at-time.Since(start)); err != nil {
			return nil, err
		}
		published[orderID(number)] = time.Now()
		if _, err := t.js.PublishMsgAsync(msg); err != nil {
			return nil, err
		}
		t.sent.orders++
	}
	if _, err := t.finish(ctx); err != nil {
		return nil, err
	}
	var delays sample
	err := t.readEvents(ctx, func(id string, stored time.Time) {
		if at, ok := published[id]; ok {
			delays = append(delays, stored.Sub(at).Seconds()*1000)
		}
	})
	return delays, err
}
