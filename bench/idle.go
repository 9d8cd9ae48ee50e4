package main

import (
	"context"
	"errors"
	"fmt"
	"time"
)

func (b *bench) idle(ctx context.Context, lineUp []*contender) error {
	settle, window := b.duration, 3*b.duration
	rows := [][]string{{"Contender", "Statements/s", "Transactions/s"}}
	for _, c := range lineUp {
		seen, err := b.watchIdle(ctx, c, settle, window)
		if err != nil {
			return err
		}
		perSecond := func(n int64) string { return fmt.Sprintf("%.1f", float64(n)/window.Seconds()) }
		rows = append(rows, []string{c.label, perSecond(seen.statements), perSecond(seen.transactions)})
	}
	b.report.section("Idle worker", fmt.Sprintf("What a worker with no tasks asks of Postgres, counted on the wire for %s, from %s after its last task. "+
		"BEGIN, COMMIT and the pool's pings count as statements.", window, settle))
	b.report.table(rows)
	return nil
}

func (b *bench) watchIdle(ctx context.Context, c *contender, settle, window time.Duration) (seen traffic, err error) {
	db, err := b.newDatabase(ctx)
	if err != nil {
		return seen, err
	}
	defer db.drop()
	wire, err := newTap(ctx, db.workerURL)
	if err != nil {
		return seen, err
	}
	defer func() { err = errors.Join(err, wire.close()) }()
	db.workerURL = wire.url

	_, err = b.try(ctx, c, db, func(t *trial) (result, error) {
		if err := t.sleep(ctx, settle); err != nil {
			return result{}, err
		}
		if wire.take().statements == 0 {
			return result{}, errors.New("the tap saw nothing of the warm-up")
		}
		err := t.sleep(ctx, window)
		seen = wire.take()
		return result{}, err
	})
	return seen, err
}
