package queue

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

// noticeWithin is how soon a copy without ordering keys sees that one with them has started.
const noticeWithin = duePoll + duePoll/2

// orderGuard keeps copies without ordering keys from overtaking. A copy with them keeps saying so in
// Postgres, and while it does the others stand by. Each of those says when it may have left a task
// with no place, and no message is placed until such tasks have one.
type orderGuard struct {
	s        *Scheduler
	standing atomic.Bool
	// aloneSince is when a copy that stands by first saw no ordered one.
	aloneSince time.Time
	// wasOrdered is closed once the consumer is known to have had ordering keys.
	wasOrdered     chan struct{}
	markWasOrdered func()
}

func (g *orderGuard) open(ctx context.Context, s *Scheduler) error {
	g.s, g.wasOrdered = s, make(chan struct{})
	g.markWasOrdered = sync.OnceFunc(func() { close(g.wasOrdered) })
	bounded, cancel := s.Engine.Bounded(ctx)
	defer cancel()
	if s.OrderingKey != nil {
		unordered, err := s.store.SayOrdered(bounded, g.aliveFor())
		if err != nil {
			return err
		}
		return g.takeOver(ctx, unordered)
	}
	ordered, err := s.store.SayUnordered(bounded)
	if err != nil {
		return err
	}
	g.standBy(ordered)
	if s.queues() {
		return s.fileParked(ctx)
	}
	return nil
}

func (g *orderGuard) aliveFor() time.Duration { return max(g.s.Engine.Lease, BriefLease) }

// takeOver gives the other copies time to stand by, if there may be some, and then places what they have parked.
func (g *orderGuard) takeOver(ctx context.Context, unordered int64) error {
	if unordered > 0 && !pace.Sleep(ctx, noticeWithin) {
		return ctx.Err()
	}
	if err := g.s.fileParked(ctx); err != nil {
		return err
	}
	bounded, cancel := g.s.Engine.Bounded(ctx)
	defer cancel()
	return g.s.store.TookOver(bounded, unordered)
}

// keepSaying says that a copy with ordering keys is alive, until ctx ends. Then it leaves
// just time enough for the others to say so.
func (g *orderGuard) keepSaying(ctx context.Context) {
	say := func(aliveFor time.Duration) {
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), BriefLease/2)
		defer cancel()
		_, _ = g.s.store.SayOrdered(bounded, aliveFor) // The worker reports an outage of Postgres.
	}
	pace.Every(ctx, BriefLease/3, func() { say(g.aliveFor()) })
	if g.s.Postgres.Err() == nil {
		say(BriefLease)
	}
}

func (g *orderGuard) standsBy() bool { return g.standing.Load() }

// lostSight is called when Postgres has failed, which may have silenced the ordered copies too.
func (g *orderGuard) lostSight() { g.aloneSince = time.Time{} }

// heed takes what a search has seen.
func (g *orderGuard) heed(ctx context.Context, news dueNews) error {
	if news.WasOrdered {
		g.markWasOrdered()
	}
	switch {
	case g.s.OrderingKey != nil:
	case news.Ordered:
		g.aloneSince = time.Time{}
		g.standBy(true)
	case !g.standsBy():
	case g.aloneSince.IsZero():
		g.aloneSince = time.Now()
	case time.Since(g.aloneSince) > noticeWithin:
		ordered, err := g.s.store.SayUnordered(ctx)
		if err != nil {
			return err
		}
		g.standBy(ordered)
	}
	return nil
}

func (g *orderGuard) standBy(standing bool) {
	switch was := g.standing.Swap(standing); {
	case standing && !was:
		g.s.Engine.Logger.Warn("semel: this copy has no Config.OrderingKey, and takes no tasks while a copy that has one is alive")
	case was && !standing:
		g.s.Engine.Logger.Info("semel: no copy with Config.OrderingKey is left, so this one takes tasks, in no order")
	}
}

// leftUnplaced is called before the ack of a message that this copy has stored with no place.
func (g *orderGuard) leftUnplaced() {
	if !g.standsBy() {
		return
	}
	bounded, cancel := g.s.Engine.Detached(context.Background())
	defer cancel()
	_ = g.s.store.LeftUnplaced(bounded) // Or else the task goes last when it is next due.
}
