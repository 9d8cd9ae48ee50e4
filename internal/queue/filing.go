package queue

import (
	"context"
	"fmt"
	"math"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
)

// queues reports whether the worker has order, turns or priority, and so copies its messages to the queue.
func (s *Scheduler) queues() bool {
	return s.OrderingKey != nil || s.Priority != nil || s.Fair || len(s.store.caps) > 0
}

// incoming works out the place of a task with an identity. It returns nil for one that
// can have none, which is then refused.
func (s *Scheduler) incoming(d *Delivery) *incomingTask {
	if d.Identity.Key == "" {
		return nil
	}
	t := &incomingTask{Consumer: s.Engine.Name, Identity: d.Identity, Route: d.Route.Pattern, Message: &d.Message, Ordered: s.OrderingKey != nil}
	t.Awaited = telemetry.Header(d.Message.Header, message.HeaderAwaited) != ""
	if s.Priority != nil {
		_ = s.Engine.Contain(func() error { // A panic is logged, and leaves the priority at 0.
			t.Priority = int32(min(max(s.Priority(d.Message), math.MinInt32), math.MaxInt32))
			return nil
		})
	}
	if !t.Ordered {
		return t
	}
	err := s.Engine.Contain(func() (err error) {
		t.OrderingKey, err = s.OrderingKey(d.Message)
		return err
	})
	if err != nil {
		d.RefuseOrder(fmt.Errorf("Config.OrderingKey: %w", err))
		return nil
	}
	return t
}

// misfiled returns the right place for a task that was taken from the wrong one, or else nil. A copy with
// other settings may have written its row, or it has left its track when it was dead.
func (s *Scheduler) misfiled(h *head, d *Delivery) *incomingTask {
	lacksTrack := s.OrderingKey != nil && h.Track.IsZero() && (h.OrderingKey == nil || *h.OrderingKey != "")
	escapesCap := d.Route.PerScope > 0 && h.turn.Route != d.Route.Pattern
	if !s.queues() || d.Refused() || h.turn.Filed && !lacksTrack && !escapesCap {
		return nil
	}
	t := s.incoming(d)
	if t != nil {
		t.Row = h.ID
	}
	return t
}

// fileParked gives their turns and places to the tasks that copies without this one's settings have left.
func (s *Scheduler) fileParked(ctx context.Context) error {
	for after := (pg.ID{}); ; {
		bounded, cancel := s.Engine.Bounded(ctx)
		rows, err := s.store.Unfiled(bounded, after, s.OrderingKey != nil)
		if tasks := s.placesOf(rows); err == nil && len(tasks) > 0 {
			err = s.store.File(bounded, tasks)
		}
		cancel()
		if err != nil {
			return fmt.Errorf("give parked tasks their places: %w", err)
		}
		if len(rows) == 0 {
			s.due.rewind()
			return nil
		}
		after = rows[len(rows)-1].ID
	}
}

func (s *Scheduler) placesOf(rows []*task.Pending) (tasks []*incomingTask) {
	for _, row := range rows {
		if row.Unreadable != nil || row.State == schema.Conflict {
			continue
		}
		d := Delivery{Arrival: *task.FromRow(row)}
		s.route(&d)
		if t := s.incoming(&d); t != nil {
			t.Row, tasks = row.ID, append(tasks, t)
		}
	}
	return tasks
}
