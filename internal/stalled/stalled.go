// Package stalled frees the locks of a client that vanished in the middle of a
// round trip. Postgres times out a transaction that is idle, but one with half a
// batch is not idle, and would keep its keys or its queue until TCP's keepalive
// gives up, which by default takes over two hours.
package stalled

import (
	"context"
	"log/slog"
	"time"

	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

// secondLook is the time between finding a session and ending it. A slow statement
// also waits for its client for a moment, as it ends.
const secondLook = time.Second

// Watch ends stalled sessions until ctx ends. It gives them as long as a client with
// this lease waits for a round trip.
func Watch(ctx context.Context, s *store.Store, lease time.Duration, logger *slog.Logger) {
	watch(ctx, s, max(lease, 10*time.Second), logger)
}

func watch(ctx context.Context, s *store.Store, patience time.Duration, logger *slog.Logger) {
	warned := false
	for pace.Sleep(ctx, patience/2) {
		// An outage is reported by the loops that do the work.
		if err := sweep(ctx, s, patience, logger); store.Misconfigured(err) && !warned {
			warned = true
			logger.Warn("semel: a session of Postgres whose client has vanished cannot be ended, and would keep its locks", "error", err)
		}
	}
}

func sweep(ctx context.Context, s *store.Store, patience time.Duration, logger *slog.Logger) error {
	ctx, cancel := context.WithTimeout(ctx, patience+secondLook)
	defer cancel()
	sessions, err := s.StalledSessions(ctx, patience)
	if err != nil || len(sessions) == 0 || !pace.Sleep(ctx, secondLook) {
		return err
	}
	for _, session := range sessions {
		ended, err := s.EndStalled(ctx, session)
		if err != nil {
			return err
		}
		if ended {
			logger.Warn("semel: ended a session of Postgres that held locks while its client was silent", "session", session.PID, "since", session.Since)
		}
	}
	return nil
}
