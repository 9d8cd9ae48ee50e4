package main

import "context"

func (b *bench) fence(ctx context.Context, lineUp []*contender) error {
	all, err := b.race(ctx, lineUp, backlogOf)
	if err != nil {
		return err
	}
	b.report.section("The fence", "The job of the throughput measurement, with and without a fence on the stream of events.")
	rows := [][]string{{"Contender", "Orders/s", "Range", "Against no fence"}}
	for _, s := range all {
		var ratio string
		if plain := rateOf(all, "semel-"+s.mode); s.fenced && plain > 0 {
			ratio = times(s.rates().median() / plain)
		}
		rows = append(rows, []string{s.label, whole(s.rates().median()), s.rates().span(), ratio})
	}
	b.report.table(rows)
	return nil
}
