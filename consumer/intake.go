package consumer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/queue"
)

// mostCopied is the most messages that wait to be copied.
const mostCopied = 2000

// intake copies messages to the queue in batches. It never waits for a lane, since
// a message that is not acked holds up all that come after it.
type intake struct {
	q *queueing
	// runnable estimates how many tasks in the queue could start. At readAhead, pulling stops.
	runnable       atomic.Int64
	readAhead      int
	arrived, roomy chan struct{}

	mu      sync.Mutex
	waiting []arrived
	load    load
	closed  bool
}

// arrived is a message that has been pulled. It has no task if it is refused.
type arrived struct {
	*delivery
	task *queue.Incoming
}

func (in *intake) open(q *queueing, readAhead int) {
	in.q, in.readAhead = q, readAhead
	in.arrived, in.roomy = make(chan struct{}, 1), make(chan struct{}, 1)
}

func (in *intake) add(r *route, d *delivery) bool {
	task := in.q.incoming(r, &d.Arrival)
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed {
		return false
	}
	in.waiting = append(in.waiting, arrived{d, task})
	in.load.add(loadOf(d))
	signal(in.arrived)
	return true
}

func (in *intake) full() bool { return in.runnable.Load() >= int64(in.readAhead) }

func (in *intake) demand() demand {
	in.mu.Lock()
	defer in.mu.Unlock()
	most := min(mostCopied, in.readAhead)
	failing := in.q.w.postgres.Err() != nil
	backedUp := in.load.tasks > most/2 || in.load.bytes >= maxBytes
	if failing || backedUp || in.full() {
		return demand{}
	}
	return demand{tasks: most - in.load.tasks}
}

func (in *intake) awaitDemand(ctx context.Context, most time.Duration) demand {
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
	for _, m := range in.take(true) {
		in.q.w.giveBack(m.delivery)
	}
}

func (in *intake) take(last bool) []arrived {
	in.mu.Lock()
	defer in.mu.Unlock()
	taken := in.waiting
	in.waiting, in.load, in.closed = nil, load{}, last
	signal(in.roomy)
	return taken
}

// copy stores the messages, and only then acks them.
func (in *intake) copy(ctx context.Context, batch []arrived) {
	w := in.q.w
	var tasks []*queue.Incoming
	for _, m := range batch {
		if m.task != nil {
			tasks = append(tasks, m.task)
		}
	}
	err := in.store(ctx, tasks)
	for _, m := range batch {
		switch {
		case m.task == nil:
			w.process(ctx, &w.unrouted, []*delivery{m.delivery})
		case err != nil:
			w.held.giveBack(m.msg, min(time.Second, w.engine.Lease))
		default:
			probe.At(ctx, probe.Event{Step: probe.BeforeAck, Identity: m.Identity, Name: m.Message.Subject})
			w.held.ack(m.msg)
		}
	}
	w.held.flush()
	w.watch.Worked()
	in.q.placer.alarm.Ring(0)
}

func (in *intake) store(ctx context.Context, tasks []*queue.Incoming) error {
	if len(tasks) == 0 {
		return nil
	}
	w := in.q.w
	ctx, cancel := w.engine.Detached(ctx)
	defer cancel()
	err := in.q.store.Copy(ctx, tasks)
	if err != nil {
		w.postgresFailed(err)
		return err
	}
	in.runnable.Add(int64(len(tasks)))
	return nil
}
