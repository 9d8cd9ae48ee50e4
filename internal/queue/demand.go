package queue

import (
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/broker"
)

const (
	// MaxBytes bounds one batch, one pull, and the tasks that wait for a lane.
	MaxBytes = 16 << 20
	// maxBatchedBytes stops the pulls of a worker whose running batches have that much.
	maxBatchedBytes = 4 * MaxBytes

	// A worker pulls ahead what it finished in the last window, and only if that
	// was quick. Slow tasks are thus left in the stream for other copies.
	window    = broker.BriefPull
	quick     = 250 * time.Millisecond
	mostAhead = 256

	// surplusAfter is how long a task that was pulled ahead waits for a lane
	// before it is left to other copies.
	surplusAfter = 500 * time.Millisecond
	// mostSurplusDeliveries keeps a message from being given back so often that
	// it seems to crash its workers.
	mostSurplusDeliveries = 2
)

// throughput counts the tasks that finished in this window and in the last.
type throughput struct {
	windowStart   time.Time
	current, last int
}

func (t *throughput) add(tasks int) {
	t.roll()
	t.current += tasks
}

func (t *throughput) perWindow() int {
	t.roll()
	return max(t.current, t.last)
}

func (t *throughput) roll() {
	switch age := time.Since(t.windowStart); {
	case age >= 2*window:
		*t = throughput{windowStart: time.Now()}
	case age >= window:
		*t = throughput{windowStart: time.Now(), last: t.current}
	}
}

// demand asks for a task for each free lane, and some ahead.
func (l *lanes) demand() broker.Demand {
	if l.full() {
		return broker.Demand{}
	}
	free := l.limit - l.busy
	recent := l.finished.perWindow()
	ahead := min(recent, mostAhead)
	if l.due.asking || l.due.backedUp && l.due.busy > 0 {
		ahead = max(ahead, (l.limit+1)/2)
	}
	brief := recent > 0
	if b := l.latest; b.route.Size > 1 {
		onlyBatches := l.onlyBatches()
		if onlyBatches || recent > 0 || b.batches > 0 {
			// Enough for the batches that can start, and one more.
			inHand := (min(b.fullBatches(), free+b.batches) + 1) * b.route.Size
			ahead = max(ahead, b.route.Size, inHand-len(b.inBatch))
			brief = !onlyBatches
		}
	}
	room := free + ahead - l.waiting.tasks
	if room <= ahead/2 { // Fewer pulls, and larger.
		return broker.Demand{}
	}
	return broker.Demand{Tasks: room, Brief: brief}
}

func (l *lanes) full() bool {
	batching := l.latest.route.Size > 1
	return l.paused || l.waiting.bytes >= MaxBytes || batching && l.batchedBytes >= maxBatchedBytes
}

// onlyBatches reports whether every handler takes batches. The last backlog is
// that of the tasks with no handler.
func (l *lanes) onlyBatches() bool {
	handlers := l.backlogs[:len(l.backlogs)-1]
	return !slices.ContainsFunc(handlers, func(b *backlog) bool { return b.route.Size == 1 })
}

func (l *lanes) awaitDemand(ctx context.Context, most time.Duration) broker.Demand {
	return awaitDemand(ctx, most, func() broker.Demand {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.demand()
	}, l.roomy)
}

// awaitDemand asks again each time that roomy is signalled. It returns no demand if most passes first.
func awaitDemand(ctx context.Context, most time.Duration, ask func() broker.Demand, roomy <-chan struct{}) broker.Demand {
	timeout := time.After(most)
	for {
		if d := ask(); d.Tasks > 0 {
			return d
		}
		select {
		case <-roomy:
		case <-timeout:
			return broker.Demand{}
		case <-ctx.Done():
			return broker.Demand{}
		}
	}
}

// roomForQueue is how many tasks to take from the queue. Even batches grow only
// with what has just finished, since a scope whose turn has come must wait for all
// that was taken before.
func (l *lanes) roomForQueue(largestBatch int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.full() || l.closed {
		return 0
	}
	ahead := min(l.finished.perWindow(), max(mostAhead, (leastBatches+1)*largestBatch))
	room := max(l.limit+ahead-l.started.tasks-l.due.busy, l.limit-l.busy) - l.waiting.tasks
	if l.waiting.tasks > 0 && room <= ahead/2 {
		return 0
	}
	return max(room, 0)
}

// pause stops or resumes pulling.
func (l *lanes) pause(paused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.paused = paused
	signal(l.roomy)
}

// surplus removes the tasks that were pulled ahead and have turned out to be slow.
// A pull cannot choose its subjects, so one that was sized for quick tasks may
// bring hundreds of long ones. Each handler keeps one task for each lane.
func (l *lanes) surplus(now time.Time) (removed []*Delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	keep := l.limit + l.finished.perWindow()
	for _, b := range l.backlogs {
		if len(b.singles) <= keep || now.Sub(b.singles[0].since) < surplusAfter {
			continue
		}
		rest := slices.DeleteFunc(b.singles[keep:], func(d *Delivery) bool {
			if d.Msg != nil && d.Deliveries > mostSurplusDeliveries {
				return false
			}
			removed = append(removed, d)
			l.waiting.remove(d.load)
			return true
		})
		b.singles = b.singles[:keep+len(rest)]
	}
	return removed
}
