package demo

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
)

// patience is how long an act may go without progress.
const patience = time.Minute

// side is one of the two kinds of worker. Arrays indexed by it hold a value for each.
type side int

const (
	plain side = iota
	withSemel
)

func (s side) String() string { return [...]string{"plain", "semel"}[s] }

// act is one experiment. Both sides read the same messages.
type act struct {
	name         string // of Semel's consumer
	title, story string
	sides        [2]string
	tasks, kills int
	send         func(context.Context) error
	// done is how many different tasks a side has done.
	done  func(context.Context, side) (int, error)
	count func(context.Context) ([]result, error)
}

func durable(act string, s side) string {
	if s == plain {
		return "plain-" + act
	}
	return act
}

func (d *demo) perform(ctx context.Context, a act) ([]result, error) {
	d.screen.say("\n%s\n%s\n", d.screen.paint(bold, a.title), a.story)
	if err := a.send(ctx); err != nil {
		return nil, err
	}
	var workers crew
	defer workers.dismiss()
	for range copies {
		for s := range a.sides {
			if err := workers.hire(d, a.name, side(s)); err != nil {
				return nil, err
			}
		}
	}
	if err := d.watch(ctx, a, &workers); err != nil {
		return nil, err
	}
	results, err := a.count(ctx)
	if err == nil {
		d.screen.table(a.sides, results)
	}
	return results, err
}

// watch kills workers and shows progress until neither side has work left. A
// side's kills fall at random points of its progress, so each gets as many
// whatever its speed.
func (d *demo) watch(ctx context.Context, a act, workers *crew) error {
	var bars [2]bar
	var nextKill [2]int
	stretch := max(1, a.tasks/(a.kills+1))
	for s := range bars {
		bars[s] = bar{name: a.sides[s], total: a.tasks}
		nextKill[s] = 1 + rand.IntN(stretch)
	}
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for moved := time.Now(); ; {
		before, finished := bars, true
		for s := range side(len(bars)) {
			var err error
			if bars[s].done, err = a.done(ctx, s); err != nil {
				return err
			}
			if bars[s].kills < a.kills && bars[s].done >= nextKill[s] {
				if err := workers.replace(d, a.name, s); err != nil {
					return err
				}
				bars[s].kills++
				nextKill[s] = bars[s].kills*stretch + 1 + rand.IntN(stretch)
			}
			idle, err := d.idle(ctx, a.name, s)
			if err != nil {
				return err
			}
			finished = finished && idle
		}
		if err := workers.check(); err != nil {
			return err
		}
		if d.screen.progress(bars, finished); finished {
			return nil
		}
		if bars != before {
			moved = time.Now()
		} else if time.Since(moved) > patience {
			return fmt.Errorf("no progress for %s; the workers said:\n%s", patience, workers.lastWords())
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-tick.C:
		}
	}
}

// idle reports whether a side will do nothing more by itself. The broker is
// asked first, since work only moves from there to Postgres.
func (d *demo) idle(ctx context.Context, act string, s side) (idle bool, err error) {
	idle, err = broker.Drained(ctx, d.js, tasksStream, durable(act, s))
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		return false, nil
	}
	if !idle || s == plain {
		return idle, err
	}
	err = d.pool.QueryRow(ctx, `SELECT NOT EXISTS (SELECT FROM semel.task_pending WHERE due_at IS NOT NULL)
		AND NOT EXISTS (SELECT FROM semel.relay_unsent)`).Scan(&idle)
	return idle, err
}
