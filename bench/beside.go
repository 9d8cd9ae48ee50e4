package main

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/testing/wirefault"
)

// bystanderTarget is the share of its rate that work keeps beside many parked tasks.
const bystanderTarget = 0.9

// A crowd is parked tasks that should cost other work nothing.
type crowd struct {
	size int
	// queued is set if its tasks have not claimed their keys, and so do not count as parked.
	queued bool
	// park leaves that many rows in Semel's pending table.
	park func(t *trial, ctx context.Context, n int) error
	// work does the other work, and returns its rate.
	work func(t *trial, ctx context.Context) (float64, error)
}

// A side is a database with or without the crowd, and what was measured on it.
type side struct {
	db      *database
	parked  int
	queued  bool
	rates   sample
	peakRSS int64
	// idleShare and idleStatements are the share of a core and the statements a second.
	idleShare, idleStatements float64
}

// beside measures work on a database with a crowd and on one without, in turns. It
// returns the table of the report.
func (b *bench) beside(ctx context.Context, c *contender, unit string, cr crowd) ([][]string, error) {
	c = stressed(c)
	empty, full := &side{}, &side{parked: cr.size, queued: cr.queued}
	for _, s := range []*side{empty, full} {
		db, err := b.newDatabase(ctx)
		if err != nil {
			return nil, err
		}
		defer db.drop()
		s.db = db
	}
	err := b.tryOn(ctx, c, full, func(t *trial) error {
		if err := cr.park(t, ctx, cr.size); err != nil {
			return err
		}
		_, err := t.db.Exec(ctx, `CHECKPOINT`)
		return err
	})
	if err != nil {
		return nil, err
	}
	for turn := range 2 * b.rounds {
		s := []*side{empty, full, full, empty}[turn%4]
		err := b.tryOn(ctx, c, s, func(t *trial) error {
			rate, err := cr.work(t, ctx)
			s.rates = append(s.rates, rate)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	rows := [][]string{{"Contender", "Parked", unit, "Range", "Ratio", "Target", "Peak RSS", "Idle, of a core", "Idle, statements/s"}}
	for _, s := range []*side{empty, full} {
		if err := b.watchSide(ctx, c, s); err != nil {
			return nil, err
		}
		ratio, goal := s.rates.median()/empty.rates.median(), ""
		if s == full {
			goal = verdict(fmt.Sprintf("%g×", bystanderTarget), ratio >= bystanderTarget)
		}
		rows = append(rows, []string{
			c.label, whole(s.parked), whole(s.rates.median()), s.rates.span(), times(ratio), goal,
			megabytes(float64(s.peakRSS)), percent(s.idleShare), fmt.Sprintf("%.1f", s.idleStatements),
		})
	}
	return rows, nil
}

func (b *bench) tryOn(ctx context.Context, c *contender, s *side, measure func(*trial) error) error {
	res, err := b.try(ctx, c, s.db, func(t *trial) (result, error) {
		if !s.queued {
			t.sent.parked = s.parked
		}
		return result{}, measure(t)
	})
	s.peakRSS = max(s.peakRSS, res.peakRSS)
	return err
}

// watchSide measures an idle worker. It comes last, since it leaves the side behind a proxy.
func (b *bench) watchSide(ctx context.Context, c *contender, s *side) error {
	wire, err := wirefault.StartPostgres(s.db.workerURL)
	if err != nil {
		return err
	}
	defer wire.Close()
	s.db.workerURL = wire.URL()
	window := 2 * b.duration
	return b.tryOn(ctx, c, s, func(t *trial) (err error) {
		if err := t.sleep(ctx, b.duration); err != nil {
			return err
		}
		wire.TakeTraffic()
		s.idleShare, err = t.idleShare(ctx, window)
		s.idleStatements = float64(wire.TakeTraffic().Statements) / window.Seconds()
		return err
	})
}
