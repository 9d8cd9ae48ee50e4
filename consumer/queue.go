package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/task"
)

const defaultReadAhead = 100_000

// queueing stands between the feed and the lanes of a worker with ordering keys, fair
// turns or caps. Each of its parts is a loop:
//
//	intake.go    copies messages to Postgres, and acks them
//	placer.go    puts them in their tracks, once all earlier ones have been copied
//	dispatch.go  takes the tracks that may run, for the lanes, and gives them back
//
// A parked task stays in its track. When it is due it asks for its turn, here.
type queueing struct {
	w     *Worker
	store *queue.Queue
	caps  queue.Caps
	// draining is set if this copy has no use for a queue. It runs what others have left
	// there, and adds nothing. absent is set if the consumer had no queue when it started.
	draining, absent bool

	intake     intake
	placer     placer
	dispatcher dispatcher
	// placing and dispatching are the conditions of the last two.
	placing, dispatching pace.Health
}

func (cfg *Config) checkQueue() error {
	switch {
	case cfg.ReadAhead < 0:
		return errors.New("semel: Config.ReadAhead is negative")
	case cfg.PassDead && cfg.OrderingKey == nil:
		return errors.New("semel: Config.PassDead needs Config.OrderingKey")
	}
	return nil
}

func (w *Worker) openQueue(ctx context.Context) (*queueing, error) {
	q := &queueing{w: w, store: queue.New(w.engine.DB, w.cfg.Name), caps: queue.Caps{}}
	q.store.Lease, q.store.PassDead = w.engine.Lease, w.cfg.PassDead
	for _, r := range w.routes {
		if r.perScope > 0 {
			q.caps[r.pattern] = r.perScope
		}
	}
	q.placing.Name, q.placing.Logger = "ordering the queue", w.engine.Logger
	q.dispatching.Name, q.dispatching.Logger = "taking from the queue", w.engine.Logger
	q.intake.open(q, cmp.Or(w.cfg.ReadAhead, defaultReadAhead))
	q.placer.q = q
	q.dispatcher.open(q)

	bounded, cancel := w.engine.Bounded(ctx)
	defer cancel()
	q.draining = w.cfg.OrderingKey == nil && !w.cfg.Fair && len(q.caps) == 0
	if w.cfg.OrderingKey == nil {
		// What it parks will have no place, if order is switched on later.
		exists, err := q.store.SetAdopted(bounded, false)
		if q.absent = q.draining && !exists; err != nil || q.absent {
			return q, err
		}
	}
	adopted, err := q.store.Open(bounded)
	if err == nil && !adopted && w.cfg.OrderingKey != nil {
		err = q.adopt(ctx)
	}
	return q, err
}

// adopt gives places to the tasks that were parked before order was switched on.
func (q *queueing) adopt(ctx context.Context) error {
	var after pg.ID
	for done := false; !done; {
		bounded, cancel := q.w.engine.Bounded(ctx)
		rows, err := q.store.Parked(bounded, after)
		done = len(rows) == 0
		switch {
		case err != nil:
		case done:
			_, err = q.store.SetAdopted(bounded, true)
		default:
			after = rows[len(rows)-1].ID
			err = q.store.Copy(bounded, q.ordered(rows))
		}
		cancel()
		if err != nil {
			return fmt.Errorf("give parked tasks their places: %w", err)
		}
	}
	return nil
}

// ordered returns those of the parked tasks that have an ordering key.
func (q *queueing) ordered(rows []*task.Pending) (tasks []*queue.Incoming) {
	for _, row := range rows {
		a := task.FromRow(row)
		task := q.incoming(q.w.routeOf(a), a)
		if task != nil && task.OrderingKey != "" && row.Unreadable == nil {
			tasks = append(tasks, task)
		}
	}
	return tasks
}

// incoming works out the place of an arrival with an identity. It returns nil for one that
// can have none, which is then refused.
func (q *queueing) incoming(r *route, a *task.Arrival) *queue.Incoming {
	if a.Identity.Key == "" {
		return nil
	}
	task := &queue.Incoming{Identity: a.Identity, Route: r.pattern, Message: &a.Message}
	task.Awaited = Message(a.Message).Get(message.HeaderAwaited) != ""
	if row := a.Row(); row != nil {
		task.Parked = row.ID
	}
	if q.w.cfg.OrderingKey == nil {
		return task
	}
	err := q.w.engine.Contain(func() (err error) {
		task.OrderingKey, err = q.w.cfg.OrderingKey(Message(a.Message))
		return err
	})
	if err != nil {
		a.RefuseOrder(fmt.Errorf("Config.OrderingKey: %w", err))
		return nil
	}
	return task
}

// start runs the loops, once the consumer has a queue.
func (q *queueing) start(intake, support context.Context, intakeLoops, supportLoops *sync.WaitGroup) {
	intakeLoops.Go(func() {
		if !q.absent || q.appears(intake) {
			q.startLoops(intake, support, intakeLoops, supportLoops)
		}
	})
}

// appears waits until another copy has made a queue, which it may leave with tasks in it.
func (q *queueing) appears(ctx context.Context) bool {
	for pace.Sleep(ctx, q.w.engine.Lease) {
		bounded, cancel := q.w.engine.Bounded(ctx)
		exists, _ := q.store.Exists(bounded) // The worker reports an outage of Postgres.
		cancel()
		if exists {
			return true
		}
	}
	return false
}

// startLoops has tracks renewed and given back until support ends.
func (q *queueing) startLoops(intake, support context.Context, intakeLoops, supportLoops *sync.WaitGroup) {
	intakeLoops.Go(func() { q.intake.run(intake) })
	intakeLoops.Go(func() { q.placer.run(intake) })
	supportLoops.Go(func() { q.dispatcher.run(intake, support) })

	e := q.w.engine
	stopGauges, err := queue.Observe(e.DB, e.Telemetry)
	if err != nil {
		e.Logger.Warn("semel: the queue has no metrics", "error", err)
		return
	}
	supportLoops.Go(func() { <-support.Done(); stopGauges() })
}

func (q *queueing) health() error {
	return errors.Join(q.placing.Err(), q.dispatching.Err())
}

// withhold has due tasks wait for their turn, and returns those that need none.
func (q *queueing) withhold(ctx context.Context, due []routed) (free []routed, err error) {
	if q.draining {
		return due, nil
	}
	var asking []*queue.Incoming
	var rows []*task.Pending
	free = slices.DeleteFunc(due, func(d routed) bool {
		if d.Refused() {
			return false
		}
		task := q.incoming(d.route, &d.Arrival)
		if task == nil || task.OrderingKey == "" && d.route.perScope == 0 {
			return false
		}
		asking, rows = append(asking, task), append(rows, d.Row())
		return true
	})
	if len(asking) == 0 {
		return free, nil
	}
	ctx, cancel := q.w.engine.Detached(ctx)
	defer cancel()
	joined, err := q.store.Ask(ctx, asking, rows)
	if joined {
		q.placer.alarm.Ring(0)
	}
	signal(q.dispatcher.news)
	return free, err
}

// queuing reports whether messages go to the queue, and not straight to the lanes.
func (w *Worker) queuing() bool { return !w.queue.draining }

// admit takes a message from the feed, unless the worker is stopping.
func (w *Worker) admit(d *delivery) bool {
	if w.queuing() {
		return w.queue.intake.add(w.routeOf(&d.Arrival), d)
	}
	return w.lanes.add(w.prepare(&d.Arrival), d)
}

func (w *Worker) awaitDemand(ctx context.Context, most time.Duration) demand {
	if w.queuing() {
		return w.queue.intake.awaitDemand(ctx, most)
	}
	return w.lanes.awaitDemand(ctx, most)
}

// giveBack leaves a task that has not started to any copy.
func (w *Worker) giveBack(d *delivery) {
	if d.stretch != nil {
		d.stretch.giveBack()
	}
	w.held.giveBack(d.msg, 0)
}
