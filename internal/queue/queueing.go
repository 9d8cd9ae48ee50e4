package queue

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
)

const defaultReadAhead = 100_000

// queueing stands between the feed and the lanes of a worker with ordering keys, fair
// turns or caps. Each of its parts is a loop:
//
//	intake.go     copies messages to Postgres, and acks them
//	placer.go     puts them in their tracks, once all earlier ones have been copied
//	dispatcher.go takes the tracks that may run, for the lanes, and gives them back
//
// A parked task stays in its track. When it is due it asks for its turn, here.
type queueing struct {
	*Scheduler
	store *store
	caps  scopeCaps
	// draining is set if this copy has no use for a queue. It runs what others have left
	// there, and adds nothing. absent is set if the consumer had no queue when it started.
	draining, absent bool

	intake     intake
	placer     placer
	dispatcher dispatcher
	// placing and dispatching are the conditions of the last two.
	placing, dispatching pace.Health
}

func openQueueing(ctx context.Context, s *Scheduler) (*queueing, error) {
	q := &queueing{Scheduler: s, store: newStore(s.Engine.DB, s.Engine.Name), caps: scopeCaps{}}
	q.store.Lease, q.store.PassDead = s.Engine.Lease, s.PassDead
	for _, r := range s.Routes {
		if r.PerScope > 0 {
			q.caps[r.Pattern] = r.PerScope
		}
	}
	q.placing.Name, q.placing.Logger = "ordering the queue", s.Engine.Logger
	q.dispatching.Name, q.dispatching.Logger = "taking from the queue", s.Engine.Logger
	q.intake.open(q, cmp.Or(s.ReadAhead, defaultReadAhead))
	q.placer.q = q
	q.dispatcher.open(q)

	bounded, cancel := s.Engine.Bounded(ctx)
	defer cancel()
	q.draining = s.OrderingKey == nil && !s.Fair && len(q.caps) == 0
	if s.OrderingKey == nil {
		// What it parks will have no place, if order is switched on later.
		exists, err := q.store.SetAdopted(bounded, false)
		if q.absent = q.draining && !exists; err != nil || q.absent {
			return q, err
		}
	}
	adopted, err := q.store.Open(bounded)
	if err == nil && !adopted && s.OrderingKey != nil {
		err = q.adopt(ctx)
	}
	return q, err
}

// adopt gives places to the tasks that were parked before order was switched on.
func (q *queueing) adopt(ctx context.Context) error {
	var after pg.ID
	for done := false; !done; {
		bounded, cancel := q.Engine.Bounded(ctx)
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
func (q *queueing) ordered(rows []*task.Pending) (tasks []*incomingTask) {
	for _, row := range rows {
		d := Delivery{Arrival: *task.FromRow(row)}
		q.route(&d)
		task := q.incoming(&d)
		if task != nil && task.OrderingKey != "" && row.Unreadable == nil {
			tasks = append(tasks, task)
		}
	}
	return tasks
}

// incoming works out the place of a task with an identity. It returns nil for one that
// can have none, which is then refused.
func (q *queueing) incoming(d *Delivery) *incomingTask {
	if d.Identity.Key == "" {
		return nil
	}
	task := &incomingTask{Consumer: q.Engine.Name, Identity: d.Identity, Route: d.Route.Pattern, Message: &d.Message}
	task.Awaited = telemetry.Header(d.Message.Header, message.HeaderAwaited) != ""
	if row := d.Row(); row != nil {
		task.Parked = row.ID
	}
	if q.OrderingKey == nil {
		return task
	}
	err := q.Engine.Contain(func() (err error) {
		task.OrderingKey, err = q.OrderingKey(d.Message)
		return err
	})
	if err != nil {
		d.RefuseOrder(fmt.Errorf("Config.OrderingKey: %w", err))
		return nil
	}
	return task
}

// start runs the loops, once the consumer has a queue. Tracks are renewed and given
// back until support stops.
func (q *queueing) start(intake, support *pace.Group) {
	intake.Go(func(taking context.Context) {
		if q.absent && !q.appears(taking) {
			return
		}
		intake.Go(q.intake.run)
		intake.Go(q.placer.run)
		support.Go(func(ctx context.Context) { q.dispatcher.run(taking, ctx) })
		support.Go(q.observe)
	})
}

// appears waits until another copy has made a queue, which it may leave with tasks in it.
func (q *queueing) appears(ctx context.Context) (exists bool) {
	ctx, found := context.WithCancel(ctx)
	defer found()
	pace.Every(ctx, q.Engine.Lease, func() {
		bounded, cancel := q.Engine.Bounded(ctx)
		defer cancel()
		exists, _ = q.store.Exists(bounded) // The worker reports an outage of Postgres.
		if exists {
			found()
		}
	})
	return exists
}

// observe reports the queue's gauges until ctx ends.
func (q *queueing) observe(ctx context.Context) {
	stop, err := observe(q.Engine.DB, q.Engine.Telemetry)
	if err != nil {
		q.Engine.Logger.Warn("semel: the queue has no metrics", "error", err)
		return
	}
	<-ctx.Done()
	stop()
}

// withhold has due tasks wait for their turn, and returns those that need none.
func (q *queueing) withhold(ctx context.Context, due []*Delivery) (free []*Delivery, err error) {
	if q.draining {
		return due, nil
	}
	var asking []*incomingTask
	var rows []*task.Pending
	free = slices.DeleteFunc(due, func(d *Delivery) bool {
		if d.Refused() {
			return false
		}
		task := q.incoming(d)
		if task == nil || task.OrderingKey == "" && d.Route.PerScope == 0 {
			return false
		}
		asking, rows = append(asking, task), append(rows, d.Row())
		return true
	})
	if len(asking) == 0 {
		return free, nil
	}
	ctx, cancel := q.Engine.Detached(ctx)
	defer cancel()
	joined, err := q.store.Ask(ctx, asking, rows)
	if joined {
		q.placer.alarm.Ring(0)
	}
	signal(q.dispatcher.news)
	return free, err
}
