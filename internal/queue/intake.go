package queue

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/probe"
)

const (
	// mostCopied is the most messages that wait to be copied.
	mostCopied       = 2000
	defaultReadAhead = 100_000
)

// intake copies messages to the queue in batches. It never waits for a lane, since
// a message that is not acked holds up all that come after it.
type intake struct {
	s *Scheduler
	// runnable estimates how many tasks in the queue could start. At readAhead, pulling stops.
	runnable       atomic.Int64
	readAhead      int
	arrived, roomy chan struct{}

	mu      sync.Mutex
	waiting []*Delivery
	load    load
	closed  bool
}

func (in *intake) open(s *Scheduler) {
	in.s, in.readAhead = s, cmp.Or(s.ReadAhead, defaultReadAhead)
	in.arrived, in.roomy = make(chan struct{}, 1), make(chan struct{}, 1)
}

func (in *intake) add(d *Delivery) bool {
	d.incoming = in.s.incoming(d)
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed {
		return false
	}
	in.waiting = append(in.waiting, d)
	in.load.add(loadOf(d))
	signal(in.arrived)
	return true
}

func (in *intake) full() bool { return in.runnable.Load() >= int64(in.readAhead) }

func (in *intake) isBackedUp() bool { return in.room() == 0 }

// room is how many more messages may wait to be copied.
func (in *intake) room() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	most := min(mostCopied, in.readAhead)
	if in.load.tasks > most/2 || in.load.bytes >= MaxBytes {
		return 0
	}
	return most - in.load.tasks
}

func (in *intake) demand() broker.Demand {
	if in.s.Postgres.Err() != nil || in.full() {
		return broker.Demand{}
	}
	return broker.Demand{Tasks: in.room()}
}

func (in *intake) awaitDemand(ctx context.Context, most time.Duration) broker.Demand {
	return awaitDemand(ctx, most, in.demand, in.roomy)
}

func (in *intake) run(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-in.arrived:
			in.copy(ctx, in.take(false))
			signal(in.roomy)
		case <-ctx.Done():
		}
	}
	for _, d := range in.take(true) {
		in.s.giveBack(d)
	}
}

func (in *intake) take(last bool) []*Delivery {
	in.mu.Lock()
	defer in.mu.Unlock()
	taken := in.waiting
	in.waiting, in.load, in.closed = nil, load{}, last
	signal(in.roomy)
	return taken
}

// copy stores the messages, and only then acks them.
func (in *intake) copy(ctx context.Context, batch []*Delivery) {
	var tasks []*incomingTask
	for _, d := range batch {
		if d.incoming != nil {
			tasks = append(tasks, d.incoming)
		}
	}
	err := in.store(ctx, tasks)
	for _, d := range batch {
		switch {
		case d.incoming == nil:
			d.Route = &in.s.unrouted
			in.s.Process(ctx, []*Delivery{d})
		case err != nil:
			in.s.Feed.GiveBack(d.Msg, min(time.Second, in.s.Engine.Lease))
		default:
			probe.At(ctx, probe.Event{Step: probe.BeforeAck, Identity: d.Identity, Name: d.Message.Subject})
			in.s.Feed.Ack(d.Msg)
		}
	}
	in.s.Feed.FlushAcks()
	in.s.Copied()
	if in.s.OrderingKey != nil || in.full() {
		in.s.placer.alarm.Ring(0)
	}
}

func (in *intake) store(ctx context.Context, tasks []*incomingTask) error {
	if len(tasks) == 0 {
		return nil
	}
	ctx, cancel := in.s.Engine.Detached(ctx)
	defer cancel()
	due, err := in.s.store.Copy(ctx, tasks)
	if err != nil {
		in.s.PostgresFailed(err)
		return err
	}
	in.s.order.leftUnplaced()
	in.s.dispatcher.madeDue(due)
	in.runnable.Add(int64(len(tasks)))
	return nil
}
