package retention

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/store"
)

// Backlog returns when the oldest message that a worker has yet to ack was
// stored, or zero if there is none.
type Backlog func(ctx context.Context) (time.Time, error)

// Worker purges the keys of a consumer that reads a stream, and all that hangs on
// them. It never passes the backlog.
func Worker(s *store.Store, c store.Consumer, backlog Backlog) Job {
	return Job{Name: "consumer " + c.Name, Keep: c.Retention, Growth: &s.Records, Delete: func(ctx context.Context, limit int) (int, error) {
		// An inbox of the same name takes purging over from a worker that is no longer seen.
		if err := s.Register(ctx, c); err != nil {
			return 0, err
		}
		asked := time.Now()
		oldest, err := backlog(ctx)
		if err != nil {
			return 0, fmt.Errorf("ask the broker for the backlog: %w", err)
		}
		if oldest.IsZero() {
			oldest = asked // A duplicate may be stored before the purge gets to run.
		}
		return s.Purge(ctx, c, oldest, limit)
	}}
}

// Inbox is Worker for a consumer with no stream.
func Inbox(s *store.Store, c store.Consumer) Job {
	return Job{Name: "consumer " + c.Name, Keep: c.Retention, Delete: func(ctx context.Context, limit int) (int, error) {
		if err := s.Register(ctx, c); err != nil {
			return 0, err
		}
		return s.Purge(ctx, c, time.Time{}, limit)
	}}
}

// Sent purges the messages that were sent longer ago than keep.
func Sent(s *store.Store, keep time.Duration) Job {
	return Job{Name: "sent messages", Keep: keep, Growth: &s.Messages, Delete: func(ctx context.Context, limit int) (int, error) {
		return s.PurgeSent(ctx, keep, limit)
	}}
}
