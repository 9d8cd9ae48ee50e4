package queue

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/task"
)

// mostDueAtOnce bounds the lanes that one poll reserves.
const mostDueAtOnce = 256

// takeDue feeds the lanes with parked tasks that are due.
func (s *Scheduler) takeDue(ctx context.Context) {
	defer s.Engine.Listen(s.due.Ring)()
	subjects, poll := subject.Regexp(Patterns(s.Routes)...), min(task.DuePoll, s.Engine.Lease/2)
	if slices.ContainsFunc(s.Routes, func(r *Route) bool { return r.Handler.Long != nil }) {
		poll = min(poll, task.WakeupPoll)
	}
	want := 1
	s.due.Repeat(ctx, 0, func() time.Duration {
		if s.Postgres.Err() != nil {
			return poll
		}
		lanes := s.lanes.reserve(ctx, want)
		if lanes == 0 {
			return poll
		}
		want = 1
		tasks, next, err := s.Engine.TakeDue(ctx, subjects, lanes)
		err = errors.Join(err, s.startDue(ctx, tasks, lanes))
		switch {
		case err != nil:
			s.PostgresFailed(err)
		case len(tasks) == lanes:
			want = min(lanes*4, mostDueAtOnce)
			return 0
		case next > 0:
			return min(max(next, 5*time.Millisecond), poll)
		}
		return poll
	})
}

// startDue runs the tasks that need no turn, and frees the rest of the reserved lanes.
func (s *Scheduler) startDue(ctx context.Context, tasks []*task.Arrival, reserved int) error {
	due := make([]*Delivery, len(tasks))
	for i, t := range tasks {
		due[i] = &Delivery{Arrival: *t}
		s.prepare(due[i])
	}
	due, err := s.queue.withhold(ctx, due)
	for _, d := range due {
		s.lanes.startReserved(d)
	}
	s.lanes.unreserve(reserved - len(due))
	return err
}
