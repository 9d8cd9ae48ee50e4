package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// snapshot holds a transaction open, so that no row that is gone can be removed, and
// counts the pages that Postgres reads for each task as those rows pile up.
func (b *bench) snapshot(ctx context.Context, lineUp []*contender) error {
	const perSecond, windows, target = 100, 6, 2
	window := 5 * b.duration
	rows := [][]string{{"Contender", "Pages a task, at first", "At the end", "Ratio", "Target"}}
	for _, c := range lineUp {
		var pages sample
		_, err := b.tryFresh(ctx, c, func(t *trial) (result, error) {
			end, err := t.db.holdSnapshot(ctx)
			if err != nil {
				return result{}, err
			}
			defer end()
			for range windows {
				each, err := t.pagesPerTask(ctx, poisson(perSecond, window))
				if err != nil {
					return result{}, err
				}
				pages = append(pages, each)
			}
			return result{}, nil
		})
		if err != nil {
			return err
		}
		b.progress.Printf("%s: pages a task: %.0f", c.name, pages)
		first, last := pages[0], pages[windows-1]
		rows = append(rows, []string{c.label, whole(first), whole(last), times(last / first), verdict(times(target)+" at most", last <= target*first)})
	}
	b.report.section("An old snapshot", fmt.Sprintf("One transaction stays open for %s, beside %d tasks a second. "+
		"The figures are the pages of Semel's tables and indexes that were read in the first %s and in the last, polls included.",
		windows*window, perSecond, window))
	b.report.table(rows)
	return nil
}

func (db *database) holdSnapshot(ctx context.Context) (end func(), err error) {
	conn, err := pgx.ConnectConfig(ctx, db.Config())
	if err != nil {
		return nil, err
	}
	end = func() { _ = conn.Close(ctx) } // dropping the database ends the session in any case
	if _, err := conn.Exec(ctx, `BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM orders`); err != nil {
		end()
		return nil, err
	}
	return end, nil
}

func (t *trial) pagesPerTask(ctx context.Context, arrivals []time.Duration) (float64, error) {
	before, err := t.db.pagesRead(ctx)
	if err != nil {
		return 0, err
	}
	if _, err := t.trickle(ctx, arrivals); err != nil {
		return 0, err
	}
	after, err := t.db.pagesRead(ctx)
	return (after - before) / float64(max(len(arrivals), 1)), err
}

func (db *database) pagesRead(ctx context.Context) (pages float64, err error) {
	err = db.QueryRow(ctx, `SELECT sum(heap_blks_hit + heap_blks_read + coalesce(idx_blks_hit + idx_blks_read, 0))
		FROM pg_statio_user_tables WHERE schemaname = 'semel'`).Scan(&pages)
	return pages, err
}
