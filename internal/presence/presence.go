// Package presence lets a running worker or relay be seen by doctor and status.
package presence

import (
	"context"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/google/uuid"

	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

const (
	renewEvery = 30 * time.Second
	// alive lets two renewals fail before a copy is taken for dead.
	alive = 3*renewEvery + writeTimeout
	// writeTimeout is short because stopping waits for it.
	writeTimeout = 2 * time.Second
)

// Worker keeps a worker on the list of running copies, and its consumer's "last
// seen" up to date, until ctx ends.
func Worker(ctx context.Context, s *store.Store, consumer string, logger *slog.Logger) {
	announce(ctx, s, self(store.CopyWorker, consumer), renewEvery, logger)
}

// Relay is [Worker] for a relay that runs on its own.
func Relay(ctx context.Context, s *store.Store, logger *slog.Logger) {
	announce(ctx, s, self(store.CopyRelay, ""), renewEvery, logger)
}

func announce(ctx context.Context, s *store.Store, c store.Copy, every time.Duration, logger *slog.Logger) {
	// A write is not cancelled with ctx, or a renewal could commit after the removal.
	detached := context.WithoutCancel(ctx)
	listed, warned := false, false
	for wait := time.Duration(0); pace.Sleep(ctx, wait); {
		writing, cancel := context.WithTimeout(detached, writeTimeout)
		err := s.RenewCopy(writing, c, alive)
		cancel()
		listed, wait = listed || err == nil, every
		if err != nil {
			wait = every / 6
		}
		// An outage is reported by the loops that do the work.
		if store.Misconfigured(err) && !warned {
			warned = true
			logger.Warn("semel: this copy cannot record itself, so doctor does not list it", "error", err)
		}
	}
	if listed {
		writing, cancel := context.WithTimeout(detached, writeTimeout)
		defer cancel()
		_ = s.RemoveCopy(writing, c.ID) // Otherwise the row lapses.
	}
}

func self(kind, consumer string) store.Copy {
	host, _ := os.Hostname() // It is only shown.
	return store.Copy{
		ID: uuid.NewString(), Kind: kind, Consumer: consumer,
		Version: moduleVersion(), SchemaVersion: store.MinVersion, Host: text.Clip(host, 255), PID: os.Getpid(),
	}
}

// moduleVersion is the version of Semel that was compiled into this program.
func moduleVersion() string {
	const module, unknown = "github.com/semel/semel", "(devel)"
	build, ok := debug.ReadBuildInfo()
	if !ok {
		return unknown
	}
	for _, m := range append([]*debug.Module{&build.Main}, build.Deps...) {
		if m.Path != module {
			continue
		}
		if m.Replace != nil {
			m = m.Replace
		}
		if m.Version != "" {
			return m.Version
		}
	}
	return unknown
}
