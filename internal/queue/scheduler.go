package queue

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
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
	Priority       func(schema.Message) int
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
	store        *store
	intake       intake
	placer       placer
	order        orderGuard
	due          dueSearch
	dispatcher   dispatcher
	stopHandlers context.CancelFunc
	// heeded is the pauses as of the last search for due tasks.
	heeded []pause.Pause
}

// Open returns a scheduler, once the consumer's queue is fit for the settings.
func Open(ctx context.Context, cfg Config) (*Scheduler, error) {
	s := &Scheduler{Config: cfg, unrouted: Route{Handler: &task.Handler{Route: "(none)"}, Size: 1}}
	e := s.Engine
	s.store = &store{
		db: e.DB, consumer: e.Name, lease: e.Lease, subjects: subject.Regexp(Patterns(s.Routes)...), orphaned: e.NoHandlerGrace,
		caps: scopeCaps{}, passDead: s.PassDead, pauses: e.Ledger.Pauses,
	}
	for _, r := range s.Routes {
		if r.PerScope > 0 {
			s.store.caps[r.Pattern] = min(r.PerScope, math.MaxInt32)
		}
	}
	s.intake.open(s)
	s.dispatcher.open(s)
	s.placer.s, s.placer.health.Name, s.placer.health.Logger = s, "ordering the queue", e.Logger
	if _, err := s.store.pauses.Current(ctx); err != nil {
		return nil, err
	}
	if err := s.order.open(ctx, s); err != nil {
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
	if slices.ContainsFunc(s.Routes, func(r *Route) bool { return r.Handler.Long != nil }) {
		intake.Go(s.Engine.Ledger.MoveLines)
	}
	s.lanes.open(s.Engine.Concurrency, routes, func(batch []*Delivery) { s.Process(handlers, batch) })
	intake.Go(s.watchDue)
	intake.Go(s.intake.run)
	support.Go(s.observePauses)
	support.Go(s.dispatcher.renew)
	if s.OrderingKey != nil {
		support.Go(s.order.keepSaying)
	}
	intake.Go(func(taking context.Context) {
		support.Go(func(ctx context.Context) { s.dispatcher.run(taking, ctx) })
		if !s.queues() { // It places only what copies with ordering keys have left.
			select {
			case <-s.order.wasOrdered:
			case <-taking.Done():
				return
			}
		}
		intake.Go(s.placer.run)
		support.Go(s.observe)
	})
}

// AwaitDemand implements [broker.Receiver]. It first gives back what was pulled in vain.
func (s *Scheduler) AwaitDemand(ctx context.Context) broker.Demand {
	for _, d := range s.lanes.surplus(time.Now()) {
		s.giveBack(d)
	}
	switch {
	case s.order.standsBy():
		s.giveBackAll(false)
		fallthrough
	case s.pauses().OfConsumer() != nil:
		pace.Sleep(ctx, surplusAfter/2)
		return broker.Demand{}
	case s.queues():
		return s.intake.awaitDemand(ctx, surplusAfter/2)
	case s.intake.isBackedUp(): // With the messages of a paused scope or subject.
		pace.Sleep(ctx, firstLook)
		return broker.Demand{}
	}
	return s.lanes.awaitDemand(ctx, surplusAfter/2)
}

// Receive implements [broker.Receiver]. A message goes straight to the lanes, unless
// it is paused or the consumer has a use for the queue.
func (s *Scheduler) Receive(msg *nats.Msg, stored schema.Message, deliveries int) bool {
	d := &Delivery{Msg: msg, Arrival: task.Arrival{Message: stored, Deliveries: deliveries}}
	if s.order.standsBy() {
		return false
	}
	s.route(d)
	if s.queues() || s.isPaused(d) {
		return s.intake.add(d)
	}
	s.fingerprint(d)
	return s.lanes.add(d)
}

// Report takes a task's result, which may let the next of its track run, or make it due later.
func (s *Scheduler) Report(d *Delivery, r task.Result) {
	if d.stretch != nil {
		d.stretch.report(d, r.Outcome)
	}
	if r.Outcome == task.Parked && d.Msg != nil {
		s.order.leftUnplaced()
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
	s.due.rewind()
}

// Health says why the queue does not move, or is nil.
func (s *Scheduler) Health() error {
	return errors.Join(s.placer.health.Err(), s.dispatcher.health.Err())
}

// Close gives back the tasks that have not started, and takes no more fresh ones.
func (s *Scheduler) Close() { s.giveBackAll(true) }

func (s *Scheduler) giveBackAll(closing bool) {
	for _, d := range s.lanes.clear(closing) {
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
	s.fingerprint(d)
}

func (s *Scheduler) fingerprint(d *Delivery) {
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

// observe reads the queue's gauges from Postgres at each collection, until ctx ends.
func (s *Scheduler) observe(ctx context.Context) {
	stop, err := s.Engine.Telemetry.ObserveQueue(s.store.level)
	if err != nil {
		s.Engine.Logger.Warn("semel: the queue has no metrics", "error", err)
		return
	}
	<-ctx.Done()
	stop()
}
