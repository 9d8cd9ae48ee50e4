package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/semel/semel/bench/internal/job"
)

func (b *bench) throughput(ctx context.Context, lineUp []*contender) error {
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Throughput", "Each order is one insert and one outgoing message; a tenth of the orders arrive twice. "+
		"Semel is examples/orders with no flag but -mode. The baseline is the hand-written inbox and outbox.")
	b.reportRates(all, "baseline", ownTarget)
	if group, unprotected := rateOf(all, "semel-group"), rateOf(all, "unprotected"); group > 0 && unprotected > 0 {
		b.report.text("Group commit against the unprotected consumer: %s; target %s.",
			times(group/unprotected), verdict("above 1×", group > unprotected))
	}
	if b.chart == "" {
		return nil
	}
	return os.WriteFile(b.chart, []byte(chart(all)), 0o644)
}

func (b *bench) hotRows(ctx context.Context, lineUp []*contender) error {
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("Hot rows", fmt.Sprintf("Every task also updates one of %d rows.", job.SKUs))
	b.reportRates(all, "baseline-hot", ownTarget)
	return nil
}

func (b *bench) failing(ctx context.Context, lineUp []*contender) error {
	all, err := b.race(ctx, lineUp, func(orders int) load {
		l := backlogOf(orders)
		l.failing = max(1, orders/99)
		return l
	})
	if err != nil {
		return err
	}
	b.report.section("Failing tasks", "The handler returns an error for 1% of the orders; rates count the others. "+
		"Semel allows one attempt here, so a neighbour that spent one would be dead. In every run all the others were placed, "+
		"and only the failing tasks were parked. The baseline rolls a failing task back and drops it.")
	b.reportRates(all, "baseline", func(c *contender) float64 { return min(c.target, 1) })
	return nil
}

func ownTarget(c *contender) float64 { return c.target }

// rateOf is a contender's median rate, or zero if it did not run.
func rateOf(all []series, name string) float64 {
	i := slices.IndexFunc(all, func(s series) bool { return s.name == name })
	if i < 0 {
		return 0
	}
	return all[i].rates().median()
}

func (b *bench) reportRates(all []series, reference string, target func(*contender) float64) {
	base := rateOf(all, reference)
	rows := [][]string{{"Contender", "Concurrency", "Orders a run", "Orders/s", "Range", "Ratio", "Target", "Peak RSS", "Done twice"}}
	for _, s := range all {
		rates, last := s.rates(), s.results[len(s.results)-1]
		var ratio, goal string
		if base > 0 {
			ratio = times(rates.median() / base)
			if want := target(s.contender); want > 0 {
				goal = verdict(fmt.Sprintf("%g×", want), rates.median() >= want*base)
			}
		}
		rows = append(rows, []string{
			s.label, concurrencyOf(s.contender), whole(last.orders), whole(rates.median()), rates.span(),
			ratio, goal, megabytes(s.peakRSS()), whole(last.events - last.distinctEvents),
		})
	}
	b.report.table(rows)
}

func (b *bench) sizing(ctx context.Context, lineUp []*contender) error {
	// Enough orders that a table's empty pages hardly count.
	orders := cmp.Or(b.orders, 20_000)
	var all []series
	for _, c := range lineUp {
		res, err := b.timed(ctx, "sizing", c, backlogOf(orders))
		if err != nil {
			return err
		}
		all = append(all, series{c, []result{res}})
	}
	b.report.section("Sizing", "Bytes for each of "+whole(orders)+" distinct orders, with no vacuum. Keys are 36 characters. "+
		"WAL includes the business insert, the relay and the duplicates.")
	rows := [][]string{{"Contender", "Key: table", "Key: indexes", "Other rows kept, with indexes", "WAL"}}
	for _, s := range all {
		res := s.results[0]
		each := func(bytes int64) string { return whole(float64(bytes) / float64(res.distinctRows)) }
		var keys tableStats
		var others []string
		for _, t := range res.tables {
			switch {
			case t.Name == keysTable || t.Name == "public.inbox":
				keys = t
			case t.Rows >= int64(res.distinctRows)/2:
				others = append(others, t.Name+" "+each(t.TableBytes+t.IndexBytes))
			}
		}
		rows = append(rows, []string{s.label, each(keys.TableBytes), each(keys.IndexBytes), strings.Join(others, ", "), whole(res.walPerOrder())})
	}
	b.report.table(rows)
	return nil
}

func (r result) walPerOrder() float64 { return float64(r.wal) / float64(r.orders) }
