package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel/internal/testing/wirefault"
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
		rows = append(rows, []string{c.label, perSecond(seen.Statements), perSecond(seen.Transactions)})
	}
	b.report.section("Idle worker", fmt.Sprintf("What a worker with no tasks asks of Postgres, counted on the wire for %s, from %s after its last task. "+
		"BEGIN, COMMIT and the pool's pings count as statements.", window, settle))
	b.report.table(rows)
	return nil
}

func (b *bench) watchIdle(ctx context.Context, c *contender, settle, window time.Duration) (seen wirefault.Traffic, err error) {
	db, err := b.newDatabase(ctx)
	if err != nil {
		return seen, err
	}
	defer db.drop()
	wire, err := wirefault.StartPostgres(db.workerURL)
	if err != nil {
		return seen, err
	}
	defer wire.Close()
	db.workerURL = wire.URL()

	_, err = b.try(ctx, c, db, func(t *trial) (result, error) {
		if err := t.sleep(ctx, settle); err != nil {
			return result{}, err
		}
		if wire.TakeTraffic().Statements == 0 {
			return result{}, errors.New("the proxy saw nothing of the warm-up")
		}
		err := t.sleep(ctx, window)
		seen = wire.TakeTraffic()
		return result{}, err
	})
	return seen, err
}
