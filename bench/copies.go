package main

import (
	"cmp"
	"context"
	"time"
)

// copies drains a backlog that is all one task, as a producer in a retry loop leaves it.
func (b *bench) copies(ctx context.Context, lineUp []*contender) error {
	const target = 5000
	flood := load{orders: 1, duplicates: cmp.Or(b.orders, 50_000) - 1}
	rows := [][]string{{"Contender", "Copies/s", "Target"}}
	for _, c := range lineUp {
		var took time.Duration
		_, err := b.tryFresh(ctx, c, func(t *trial) (result, error) {
			if err := t.preload(ctx, flood); err != nil {
				return result{}, err
			}
			start := time.Now() // The only event is stored long before the last ack.
			res, err := t.release(ctx, flood)
			took = time.Since(start)
			return res, err
		})
		if err != nil {
			return err
		}
		rate := float64(flood.tasks()) / took.Seconds()
		rows = append(rows, []string{c.label, whole(rate), verdict(whole(target), rate >= target)})
	}
	b.report.section("Copies of one key", "The time until all of "+whole(flood.tasks())+" copies of one task are acked.")
	b.report.table(rows)
	return nil
}
