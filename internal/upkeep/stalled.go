package upkeep

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// secondLook is the time between finding a session and ending it. A slow statement
// also waits for its client for a moment, as it ends.
const secondLook = time.Second

// WatchStalled frees, until ctx ends, the locks of clients that vanished in the middle of
// a round trip. Postgres times out a transaction that is idle, but one with half a batch is
// not idle, and would keep its keys or its queue until TCP's keepalive gives up, which by
// default takes over two hours. A session gets as long as a client with this lease waits
// for a round trip.
func WatchStalled(ctx context.Context, db *pg.DB, lease time.Duration, logger *slog.Logger) {
	watch(ctx, db, max(lease, 10*time.Second), logger)
}

func watch(ctx context.Context, db *pg.DB, patience time.Duration, logger *slog.Logger) {
	warned := false
	pace.Every(ctx, patience/2, func() {
		// An outage is reported by the loops that do the work.
		if err := sweep(ctx, db, patience, logger); pg.Misconfigured(err) && !warned {
			warned = true
			logger.Warn("semel: a session of Postgres whose client has vanished cannot be ended, and would keep its locks", "error", err)
		}
	})
}

func sweep(ctx context.Context, db *pg.DB, patience time.Duration, logger *slog.Logger) error {
	ctx, cancel := context.WithTimeout(ctx, patience+secondLook)
	defer cancel()
	sessions, err := findStalled(ctx, db, patience)
	if err != nil || len(sessions) == 0 || !pace.Sleep(ctx, secondLook) {
		return err
	}
	failures := map[int32]error{}
	for _, session := range sessions {
		ended, err := endStalled(ctx, db, session)
		failures[session.PID] = err // One that may not be ended must not shield the rest, and the other role may end it.
		if ended {
			logger.Warn("semel: ended a session of Postgres that held locks while its client was silent", "session", session.PID, "since", session.Since)
		}
	}
	return errors.Join(slices.Collect(maps.Values(failures))...)
}
