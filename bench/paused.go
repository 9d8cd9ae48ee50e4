package main

import (
	"cmp"
	"context"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/schema/pause"
)

func (b *bench) paused(ctx context.Context, lineUp []*contender) error {
	b.report.section("A paused scope", "Fresh orders beside those of a paused scope, which the worker has copied from its stream.")
	for _, c := range lineUp {
		if err := b.tune(ctx, c); err != nil {
			return err
		}
		var copying time.Duration
		rows, err := b.beside(ctx, c, "Orders/s", crowd{
			size: cmp.Or(b.parked, 100_000), queued: true,
			park: func(t *trial, ctx context.Context, n int) (err error) {
				copying, err = t.sendToPausedScope(ctx, n)
				return err
			},
			work: func(t *trial, ctx context.Context) (float64, error) {
				res, err := t.drain(ctx, backlogOf(b.size(c, b.duration)))
				return res.rate(), err
			},
		})
		if err != nil {
			return err
		}
		b.report.table(rows)
		b.report.text("Copying them took %.1f s.", copying.Seconds())
	}
	return nil
}

// sendToPausedScope returns how long the worker takes to get n orders out of the way.
func (t *trial) sendToPausedScope(ctx context.Context, n int) (time.Duration, error) {
	const scope, window = "paused", 2000
	pool, err := pgxpool.New(ctx, t.db.workerURL)
	if err != nil {
		return 0, err
	}
	defer pool.Close()
	operator, err := admin.New(admin.Config{Pool: pool})
	if err != nil {
		return 0, err
	}
	if _, err := operator.Pause(ctx, admin.PauseRequest{Consumer: t.durable, Scope: scope, Actor: "bench"}); err != nil {
		return 0, err
	}
	if err := cmp.Or(t.preload(ctx, load{}), t.sleep(ctx, pause.HeededWithin)); err != nil {
		return 0, err
	}
	for i := range n {
		msg, err := taskMessage(t.sent.tasks()+i, uuid.New(), false)
		if err != nil {
			return 0, err
		}
		msg.Header.Set(semel.HeaderScope, scope)
		if _, err := t.js.PublishMsgAsync(msg); err != nil {
			return 0, err
		}
		if (i+1)%window == 0 || i+1 == n {
			select {
			case <-t.js.PublishAsyncComplete():
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		}
	}
	t.sent.others += n
	start := time.Now()
	_, err = t.release(ctx, load{others: n})
	return time.Since(start), err
}
