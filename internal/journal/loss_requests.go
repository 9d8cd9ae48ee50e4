package journal

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/pg"
)

// A program with no worker has no broker, so it knows of a loss only once a worker of its schema has
// recorded it. Nor does any stream tell it a retry from a new request: only the provider can.

// lossReadEvery is how often such a program reads the record while it makes calls.
const lossReadEvery = time.Second

type lossReading struct {
	LossRecord
	at time.Time
	// sessions is how many connections the pool had opened. A new one may be to another server.
	sessions int64
}

func (l *Ledger) lossRecord(ctx context.Context) (LossRecord, error) {
	reading := &lossReading{at: time.Now(), sessions: l.DB.Pool().Stat().NewConnsCount()}
	if last := l.losses.Load(); last != nil && last.sessions == reading.sessions && time.Since(last.at) < lossReadEvery {
		return last.LossRecord, nil
	}
	ctx, cancel := l.Borrow(ctx)
	defer cancel()
	if err := l.DB.Do(ctx, func(b *pg.Batch) { ReadLossRecord(b, &reading.LossRecord) }); err != nil {
		return LossRecord{}, err
	}
	l.losses.Store(reading)
	return reading.LossRecord, nil
}

// gapOnRecord returns a gap only if the provider has the call, so that no new request is held.
func (c *call) gapOnRecord(ctx context.Context) (*Gap, error) {
	if c.sent {
		return nil, nil
	}
	losses, err := c.run.lossRecord(ctx)
	gap := losses.Recent
	switch {
	case err != nil:
		return nil, err
	case losses.Alarmed:
		return nil, ErrCallsStopped
	case gap.Until.IsZero(), c.Lookup == nil, c.inDoubt(), time.Since(gap.From)+c.Timeout < c.KeyWindow-c.Settle:
		return nil, nil
	}
	settled := time.Since(gap.Until)-c.Timeout >= c.Settle
	var status Status
	err = c.within(ctx, func(ctx context.Context) (err error) {
		_, status, err = c.Lookup(ctx, c.last)
		return err
	})
	switch {
	case err != nil: // Its class says nothing of the call.
		return nil, c.stoppedByLoss(fmt.Errorf("%s, and the lookup failed: %s", lostRecord, err.Error()))
	case status == Done, status == Partial:
		return &gap, nil
	case !settled:
		return nil, c.stoppedByLoss(fmt.Errorf("%s, which may still take effect", lostRecord))
	}
	return nil, nil
}
