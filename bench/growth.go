package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

const (
	growthTarget = 0.8
	// largeScan is the number of rows from which a sequential scan is one of a large table.
	largeScan = 10_000
	rssTarget = 150e6
)

func (b *bench) growth(ctx context.Context, lineUp []*contender) error {
	for _, c := range lineUp {
		if err := b.tune(ctx, c); err != nil {
			return err
		}
	}
	// Both databases serve all rounds. Dropping one forces a checkpoint, after
	// which every page of the large index is logged whole on its first change.
	empty, err := b.newDatabase(ctx)
	if err != nil {
		return err
	}
	defer empty.drop()
	db, err := b.newDatabase(ctx)
	if err != nil {
		return err
	}
	defer db.drop()
	b.progress.Printf("storing %s keys", whole(b.keys))
	full, err := b.grow(ctx, db, lineUp[0], b.keys)
	if err != nil {
		return err
	}

	rows := [][]string{{"Contender", "Stored keys", "Orders/s", "Range", "Keys purged/s", "WAL an order", "Ratio", "Target"}}
	for _, c := range lineUp {
		young, old, purging, err := b.growthRounds(ctx, c, empty, full)
		if err != nil {
			return err
		}
		ratio := old.rates().median() / young.rates().median()
		goal := verdict(fmt.Sprintf("%g×", growthTarget), ratio >= growthTarget)
		goal += "; " + verdict("purging faster", purging.median() > old.rates().median())
		if slices.Min(purging) == 0 {
			goal = "**not shown**: a run had no purging"
		}
		wal := func(s series) string { return whole(s.of(result.walPerOrder).median()) + " B" }
		rows = append(rows,
			[]string{c.label, "0", whole(young.rates().median()), young.rates().span(), "0", wal(young), times(1), ""},
			[]string{c.label, whole(b.keys), whole(old.rates().median()), old.rates().span(), whole(purging.median()), wal(old), times(ratio), goal})
	}
	tables, err := db.tables(ctx)
	if err != nil {
		return err
	}
	b.report.section("Stored keys", "The same work on an empty inbox and on a large one. Each run on the large one starts with "+
		whole(full.expired)+" further keys past their retention, for the worker to purge.")
	b.report.table(rows)
	b.reportScans(since(full.seeded, tables))
	return nil
}

func (b *bench) growthRounds(ctx context.Context, c *contender, empty *database, full *grown) (young, old series, purging sample, err error) {
	l := backlogOf(b.size(c, b.duration))
	for round := range b.rounds + 1 {
		if _, err := empty.Exec(ctx, `DROP SCHEMA IF EXISTS semel CASCADE`); err != nil {
			return young, old, nil, err
		}
		if err := full.addExpired(ctx); err != nil {
			return young, old, nil, err
		}
		res, purged, err := full.run(ctx, b.rig, c, l)
		if err != nil {
			return young, old, nil, err
		}
		res.tables = since(full.seeded, res.tables)
		b.log("full", c, res)
		if round == 0 {
			continue // this one only warms the caches after the loading
		}
		old.results, purging = append(old.results, res), append(purging, float64(purged)/res.elapsed.Seconds())
		if res, err = b.try(ctx, c, empty, func(t *trial) (result, error) { return t.drain(ctx, l) }); err != nil {
			return young, old, nil, err
		}
		b.log("empty", c, res)
		young.results = append(young.results, res)
	}
	return young, old, purging, nil
}

func (b *bench) backlog(ctx context.Context, lineUp []*contender) error {
	rows := [][]string{{"Contender", "Orders", "Time", "Ratio", "Target", "Peak RSS", "Target"}}
	var tables []tableStats
	for _, c := range lineUp {
		if err := b.tune(ctx, c); err != nil {
			return err
		}
		orders := b.size(c, b.duration)
		short, err := b.timed(ctx, "1×", c, backlogOf(orders))
		if err != nil {
			return err
		}
		long, err := b.timed(ctx, "10×", c, backlogOf(10*orders))
		if err != nil {
			return err
		}
		tables = append(tables, long.tables...)
		row := func(r result, goal string) []string {
			memory := ""
			if r.peakRSS > 0 {
				memory = verdict("under "+megabytes(rssTarget), r.peakRSS < rssTarget)
			}
			return []string{
				c.label, whole(r.orders), fmt.Sprintf("%.2f s", r.elapsed.Seconds()), times(r.elapsed.Seconds() / short.elapsed.Seconds()),
				goal, megabytes(float64(r.peakRSS)), memory,
			}
		}
		rows = append(rows, row(short, ""), row(long, verdict("11× at most", long.elapsed <= 11*short.elapsed)))
	}
	b.report.section("Ten times the backlog", "One run of each size.")
	b.report.table(rows)
	b.reportScans(tables)
	return nil
}

// since subtracts earlier counts of scans.
func since(before, after []tableStats) []tableStats {
	for i, t := range after {
		if j := slices.IndexFunc(before, func(old tableStats) bool { return old.Name == t.Name }); j >= 0 {
			after[i].SeqScans -= before[j].SeqScans
			after[i].SeqRows -= before[j].SeqRows
		}
	}
	return after
}

// reportScans judges by the rows that a scan read, since a table that is large
// at the end was small at the start.
func (b *bench) reportScans(tables []tableStats) {
	var found []string
	met := true
	for _, t := range tables {
		if t.SeqRows == 0 {
			continue
		}
		found = append(found, fmt.Sprintf("%s, %s scans that read %s rows", t.Name, whole(t.SeqScans), whole(t.SeqRows)))
		if t.SeqRows >= largeScan*t.SeqScans || t.Rows >= largeScan && t.SeqRows >= t.Rows {
			met = false
		}
	}
	if found == nil {
		found = []string{"none read a row"}
	}
	b.report.text("Sequential scans, from pg_stat_user_tables: %s. %s.", strings.Join(found, "; "), verdict("No scan of a large table", met))
}
