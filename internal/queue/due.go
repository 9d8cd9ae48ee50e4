package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/task"
)

const (
	// duePoll is the longest time between two searches for due tasks.
	duePoll = time.Second
	// wakeupPoll is how often a worker whose tasks can wait looks for wakeups from
	// other processes.
	wakeupPoll = 600 * time.Millisecond
	// A wakeup from this process is looked for often, and then ever less so, since
	// only its sender knows when its transaction commits.
	firstLook   = 5 * time.Millisecond
	expectedFor = 2 * time.Second

	// mostDueAtOnce bounds the lanes that one search reserves.
	mostDueAtOnce = 256
)

// dueSearch is what one search for due tasks leaves to the next.
type dueSearch struct {
	alarm   pace.Alarm
	cursors DueCursors
	// expected is when, in Unix nanoseconds, this process last wrote a wakeup that
	// it had not yet committed.
	expected atomic.Int64
}

func (d *dueSearch) wakeupsWritten(committed bool) {
	if !committed {
		d.expected.Store(time.Now().UnixNano())
	}
	d.alarm.Ring(firstLook)
}

// takeDue feeds the lanes with parked tasks that are due.
func (s *Scheduler) takeDue(ctx context.Context) {
	defer s.Engine.Listen(s.due.wakeupsWritten)()
	subjects, poll := subject.Regexp(Patterns(s.Routes)...), min(duePoll, s.Engine.Lease/2)
	if slices.ContainsFunc(s.Routes, func(r *Route) bool { return r.Handler.Long != nil }) {
		poll = min(poll, wakeupPoll)
	}
	want := 1
	s.due.alarm.Repeat(ctx, 0, func() time.Duration {
		if s.Postgres.Err() != nil {
			return poll
		}
		lanes := s.lanes.reserve(ctx, want)
		if lanes == 0 {
			return poll
		}
		want = 1
		rows, next, err := s.searchDue(ctx, subjects, lanes)
		err = errors.Join(err, s.startDue(ctx, rows, lanes))
		switch {
		case err != nil:
			s.PostgresFailed(err)
		case len(rows) == lanes:
			want = min(lanes*4, mostDueAtOnce)
			return 0
		case next > 0:
			return min(max(next, 5*time.Millisecond), poll)
		}
		return poll
	})
}

// searchDue leases up to limit due tasks on the subjects that a regular expression
// matches, and makes due those that have been woken. It also says how soon to look
// again, or 0. Rows that it returns with an error are leased all the same.
func (s *Scheduler) searchDue(ctx context.Context, subjects string, limit int) (rows []*task.Pending, next time.Duration, err error) {
	e := s.Engine
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	taken, err := LeaseDueRows(ctx, e.DB, Due{
		Consumer: e.Name, Subjects: subjects, Orphaned: e.NoHandlerGrace, Lease: e.Lease, Limit: limit,
		Running: e.Leased(), Horizon: duePoll, Cursors: &s.due.cursors,
	})
	if err != nil {
		return nil, 0, err
	}
	next = taken.Next
	if since := time.Since(time.Unix(0, s.due.expected.Load())); since < expectedFor {
		next = min(cmp.Or(next, duePoll), max(firstLook, since/4))
	}
	if taken.HasWakeups {
		next, err = time.Nanosecond, journal.Wake(ctx, e.DB, e.Name, &s.due.cursors.Wakeups)
	}
	if pg.LockTimeout(err) || pg.Collision(err) { // The wakeups are still there.
		err = nil
	}
	return taken.Rows, next, err
}

// startDue runs the tasks that need no turn, and frees the rest of the reserved lanes.
func (s *Scheduler) startDue(ctx context.Context, rows []*task.Pending, reserved int) error {
	due := make([]*Delivery, len(rows))
	for i, row := range rows {
		due[i] = &Delivery{Arrival: *task.FromRow(row)}
		s.prepare(due[i])
	}
	due, err := s.queue.withhold(ctx, due)
	for _, d := range due {
		s.lanes.startReserved(d)
	}
	s.lanes.unreserve(reserved - len(due))
	return err
}
