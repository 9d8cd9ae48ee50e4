package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/google/uuid"

	"github.com/semel/semel/bench/internal/job"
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

	// A figure for each round, since one stall of the machine would be the whole tail of a pool.
	p50, p99 := map[*contender]sample{}, map[*contender]sample{}
	tasks := 0
	for round := range b.rounds {
		arrivals := poisson(rate, b.duration)
		tasks += len(arrivals)
		for turn := range lineUp {
			c := lineUp[(round+turn)%len(lineUp)]
			var delays sample
			_, err := b.tryFresh(ctx, c, func(t *trial) (_ result, err error) {
				delays, err = t.trickle(ctx, arrivals)
				return result{}, err
			})
			if err != nil {
				return err
			}
			p50[c], p99[c] = append(p50[c], delays.median()), append(p99[c], delays.quantile(0.99))
			b.progress.Printf("round %d  %-12s p50 %.2f ms, p99 %.2f ms", round+1, c.name, delays.median(), delays.quantile(0.99))
		}
	}

	b.report.section("Latency", fmt.Sprintf("From the publishing of a task to the storing of its event, in ms, at %s tasks a second: a tenth of "+
		"the baseline's capacity. The %s arrivals are random, the same for all, and do not wait for the worker.", whole(rate), whole(tasks)))
	rows := [][]string{{"Contender", "p50", "Range", "Target", "p99", "Range", "Target"}}
	for _, c := range lineUp {
		row := []string{c.label}
		for _, rounds := range []map[*contender]sample{p50, p99} {
			got, base, goal := rounds[c], rounds[baseline], ""
			if c != baseline && base != nil {
				goal = verdict("the baseline's", got.median() <= base.median())
			}
			row = append(row, fmt.Sprintf("%.2f", got.median()), fmt.Sprintf("%.2f–%.2f", slices.Min(got), slices.Max(got)), goal)
		}
		rows = append(rows, row)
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
		msg, err := taskMessage(number, uuid.New(), false)
		if err != nil {
			return nil, err
		}
		if t.Accounts > 0 {
			msg.Header.Set(job.AccountHeader, strconv.Itoa(number%t.Accounts))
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
