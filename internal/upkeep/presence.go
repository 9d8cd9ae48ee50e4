package upkeep

import (
	"context"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/google/uuid"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

const (
	renewEvery = 30 * time.Second
	// alive lets two renewals fail before a copy is taken for dead.
	alive = 3*renewEvery + writeTimeout
	// writeTimeout is short because stopping waits for it.
	writeTimeout = 2 * time.Second
)

// AnnounceWorker keeps a worker on the list of running copies, and its consumer's "last
// seen" up to date, until ctx ends.
func AnnounceWorker(ctx context.Context, db *pg.DB, consumer string, logger *slog.Logger) {
	announce(ctx, db, self(CopyWorker, consumer), renewEvery, logger)
}

// AnnounceRelay is [Worker] for a relay that runs on its own.
func AnnounceRelay(ctx context.Context, db *pg.DB, logger *slog.Logger) {
	announce(ctx, db, self(CopyRelay, ""), renewEvery, logger)
}

func announce(ctx context.Context, db *pg.DB, c Copy, every time.Duration, logger *slog.Logger) {
	// A write is not cancelled with ctx, or a renewal could commit after the removal.
	detached := context.WithoutCancel(ctx)
	listed, warned := false, false
	pace.Repeat(ctx, 0, func() time.Duration {
		writing, cancel := context.WithTimeout(detached, writeTimeout)
		err := renewCopy(writing, db, c, alive)
		cancel()
		listed = listed || err == nil
		// An outage is reported by the loops that do the work.
		if pg.Misconfigured(err) && !warned {
			warned = true
			logger.Warn("semel: this copy cannot record itself, so doctor does not list it", "error", err)
		}
		if err != nil {
			return every / 6
		}
		return every
	})
	if listed {
		writing, cancel := context.WithTimeout(detached, writeTimeout)
		defer cancel()
		_ = removeCopy(writing, db, c.ID) // Otherwise the row lapses.
	}
}

func self(kind, consumer string) Copy {
	host, _ := os.Hostname() // It is only shown.
	return Copy{
		ID: uuid.NewString(), Kind: kind, Consumer: consumer,
		Version: moduleVersion(), SchemaVersion: schema.Current, Host: text.Clip(host, 255), PID: os.Getpid(),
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
