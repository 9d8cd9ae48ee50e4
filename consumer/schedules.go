package consumer

import (
	"context"
	"time"

	"github.com/semel/semel/internal/queue/schedule"
)

// Tick returns the time that the message was scheduled for, in UTC, or zero if it is not a
// schedule's tick. After an outage that lies in the past, so use it in place of time.Now.
func (m Message) Tick() time.Time { return schedule.TickOf(m.Header) }

// firstStored is the earliest time at which a stream may have had the message. A Postgres that
// has lost commits sends its ticks again, and they are then as old as their own times.
func (m Message) firstStored() time.Time {
	if tick := m.Tick(); !tick.IsZero() && tick.Before(m.StoredAt) {
		return tick
	}
	return m.StoredAt
}

func (w *Worker) sendTicks(ctx context.Context) {
	e := w.engine
	stop, err := schedule.Observe(e.DB, e.Telemetry)
	if err != nil {
		e.Logger.Warn("semel: the metrics of schedules could not be set up", "error", err)
	} else {
		defer stop()
	}
	ticker := schedule.Ticker{
		DB: e.DB, Consumer: w.cfg.Name, Reach: w.feed.Reach, Lease: e.Lease, Sent: w.relay.Wake, Logger: e.Logger,
		Paused: w.serverAway,
	}
	ticker.Run(ctx)
}

func (w *Worker) serverAway() bool { return w.postgres.Err() != nil || w.feed.Unreachable() != nil }
