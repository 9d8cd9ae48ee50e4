package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// Config is what a [Scheduler] needs of its worker.
type Config struct {
	Engine *task.Engine
	Feed   *broker.Feed
	Routes []*Route

	// RouteOf gives a task its identity, if it has none yet, and finds its handler. It
	// returns nil for a task that it has marked as refused.
	RouteOf func(*task.Arrival) *Route
	// Process runs tasks that have one route, and calls Report for each.
	Process func(ctx context.Context, batch []*Delivery)
	// Copied is called after messages have been copied to the queue and acked.
	Copied func()

	// Postgres fails during an outage, which PostgresFailed begins.
	Postgres       *pace.Health
	PostgresFailed func(error)

	// Package consumer documents these.
	OrderingKey    func(schema.Message) (string, error)
	Fair, PassDead bool
	ReadAhead      int
}

// Scheduler decides which of a worker's tasks run, and when. It is the [broker.Receiver]
// of the worker's feed. Its life is Open, Start, Close and Drain.
type Scheduler struct {
	Config
	// unrouted is for tasks that are parked without a handler.
	unrouted     Route
	lanes        lanes
	queue        *queueing
	due          dueSearch
	stopHandlers context.CancelFunc
}

// Open returns a scheduler, once the consumer's queue is fit for the settings.
func Open(ctx context.Context, cfg Config) (s *Scheduler, err error) {
	s = &Scheduler{Config: cfg, unrouted: Route{Handler: &task.Handler{Route: "(none)"}, Size: 1}}
	s.queue, err = openQueueing(ctx, s)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Start opens the lanes, whose handlers get the values of ctx but outlive it. The loops
// that bring tasks run in intake, and those that running tasks need in support.
func (s *Scheduler) Start(ctx context.Context, intake, support *pace.Group) {
	handlers, stop := context.WithCancel(context.WithoutCancel(ctx))
	s.stopHandlers = stop
	routes := append(slices.Clone(s.Routes), &s.unrouted)
	s.lanes.open(s.Engine.Concurrency, routes, func(batch []*Delivery) { s.Process(handlers, batch) })
	intake.Go(s.takeDue)
	s.queue.start(intake, support)
}

// AwaitDemand implements [broker.Receiver]. It first gives back what was pulled in vain.
func (s *Scheduler) AwaitDemand(ctx context.Context) broker.Demand {
	for _, d := range s.lanes.surplus(time.Now()) {
		s.giveBack(d)
	}
	if s.queue.draining {
		return s.lanes.awaitDemand(ctx, surplusAfter/2)
	}
	return s.queue.intake.awaitDemand(ctx, surplusAfter/2)
}

// Receive implements [broker.Receiver]. A message goes straight to the lanes, unless
// the consumer has a use for the queue.
func (s *Scheduler) Receive(msg *nats.Msg, stored schema.Message, deliveries int) bool {
	d := &Delivery{Msg: msg, Arrival: task.Arrival{Message: stored, Deliveries: deliveries}}
	if s.queue.draining {
		s.prepare(d)
		return s.lanes.add(d)
	}
	s.route(d)
	return s.queue.intake.add(d)
}

// Report takes a task's result, which may let the next of its track run, or make it due later.
func (s *Scheduler) Report(d *Delivery, r task.Result) {
	if d.stretch != nil {
		d.stretch.report(d, r.Outcome)
	}
	if r.Outcome == task.Parked && r.State == schema.Retrying {
		s.due.alarm.Ring(r.DueIn)
	}
}

// Pause stops asking for tasks, so that messages stay in the stream.
func (s *Scheduler) Pause() { s.lanes.pause(true) }

// Resume undoes Pause.
func (s *Scheduler) Resume() {
	s.lanes.pause(false)
	s.due.alarm.Ring(0)
}

// Health says why the queue does not move, or is nil.
func (s *Scheduler) Health() error {
	return errors.Join(s.queue.placing.Err(), s.queue.dispatching.Err())
}

// Close gives back the tasks that have not started, and takes no more fresh ones.
func (s *Scheduler) Close() {
	for _, d := range s.lanes.close() {
		s.giveBack(d)
	}
}

// cancelGrace is how long Drain waits for handlers that it has cancelled.
const cancelGrace = 10 * time.Second

// Drain waits for the running handlers, and cancels those that take longer than
// patience. The intake must have stopped.
func (s *Scheduler) Drain(patience time.Duration) error {
	finished := s.lanes.wait(patience)
	s.stopHandlers()
	if !finished && !s.lanes.wait(cancelGrace) {
		return errors.New("semel: some handlers did not return after their context ended")
	}
	return nil
}

func (s *Scheduler) route(d *Delivery) {
	d.Route = cmp.Or(s.RouteOf(&d.Arrival), &s.unrouted)
}

// prepare is route for a task that is about to run, and so needs its fingerprint.
func (s *Scheduler) prepare(d *Delivery) {
	s.route(d)
	if d.Route != &s.unrouted {
		d.Fingerprint, d.Malformed = d.Route.Fingerprint(d.Message.Subject, d.Message.Payload)
	}
}

// routeNamed returns the route with this pattern, or the one for no handler.
func (s *Scheduler) routeNamed(pattern string) *Route {
	i := slices.IndexFunc(s.Routes, func(r *Route) bool { return r.Pattern == pattern })
	if i < 0 {
		return &s.unrouted
	}
	return s.Routes[i]
}

// giveBack leaves a task that has not started to any copy.
func (s *Scheduler) giveBack(d *Delivery) {
	if d.stretch != nil {
		d.stretch.giveBack()
	}
	s.Feed.GiveBack(d.Msg, 0)
}
