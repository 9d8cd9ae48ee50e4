package queue

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

const (
	// duePoll is the longest time between two searches for due tasks, unless the lookout sees nothing for them.
	duePoll = time.Second
	// eagerPoll is that of a worker whose tasks can be woken or queued by other processes.
	eagerPoll = 600 * time.Millisecond
	// firstLook is the least.
	firstLook = 5 * time.Millisecond
)

// dueSearch is what one search for due tasks leaves to the next.
type dueSearch struct {
	alarm   pace.Alarm
	cursors dueCursors
	// fromStart is set if the next search must not trust its cursor.
	fromStart atomic.Bool
}

// rewind has tasks found at once that fell due while they could not be taken.
func (d *dueSearch) rewind() {
	d.fromStart.Store(true)
	d.alarm.Ring(0)
}

// watchDue tells the dispatcher of the tasks that fall due, and makes due those that are woken.
func (s *Scheduler) watchDue(ctx context.Context) {
	defer s.Engine.Listen(func() { s.due.alarm.Ring(firstLook) })()
	poll := min(duePoll, s.Engine.Lease/2)
	if s.queues() || slices.ContainsFunc(s.Routes, func(r *Route) bool { return r.Handler.Long != nil }) {
		poll = min(poll, eagerPoll)
	}
	watching := pace.NewGroup(ctx)
	defer watching.Stop()
	watching.Go(func(ctx context.Context) {
		s.Engine.DB.Watch(ctx, pg.Watch{
			Name: s.Engine.Name, Newest: newestWakeup, Anything: anyNews,
			Poll: func() { s.due.alarm.Ring(0) }, Every: poll, Idle: s.store.pauses.SawNone,
		})
	})
	s.due.alarm.Repeat(ctx, 0, func() time.Duration {
		if s.Postgres.Err() != nil {
			return poll
		}
		next, err := s.searchDue(ctx)
		if err != nil {
			s.order.lostSight()
			s.PostgresFailed(err)
			return poll
		}
		if next == 0 && len(s.heeded) == 0 { // The end of a pause leaves the lookout nothing to see.
			return pg.IdleRest(poll, s.Engine.Lease)
		}
		return min(max(cmp.Or(next, poll), firstLook), poll)
	})
}

// searchDue makes one search. It says how soon to look again, or 0.
func (s *Scheduler) searchDue(ctx context.Context) (next time.Duration, err error) {
	e := s.Engine
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	if s.due.fromStart.Swap(false) {
		s.due.cursors.Tasks = pg.Cursor{}
	}
	news, err := s.store.Search(ctx, &s.due.cursors, s.dispatcher.leased())
	if err == nil {
		err = s.order.heed(ctx, news)
	}
	if err != nil {
		return 0, err
	}
	s.heedPauses()
	s.dispatcher.searched(news)
	next = news.Next
	if news.HasWakeups {
		next, err = time.Nanosecond, journal.Wake(ctx, e.DB, e.Name, &s.due.cursors.Wakeups)
	}
	if pg.LockTimeout(err) || pg.Collision(err) { // The wakeups are still there.
		err = nil
	}
	return next, err
}
