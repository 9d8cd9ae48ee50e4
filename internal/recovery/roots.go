package recovery

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
)

// A producer that sends a lost task's key again makes a message that is younger than the loss.
// Only the stream still knows that the key is old. So a worker reads the stretch whose tasks may
// have been lost, and notes their roots. Until then no task can be taken for new.

func (w *Watch) unnoted(l Loss) bool { return l.Consumer == w.Name && !l.RootsNoted }

// keepNotingRoots does so for each loss of this consumer, until ctx ends.
func (w *Watch) keepNotingRoots(ctx context.Context) {
	health := pace.Health{Name: "listing the tasks that Postgres may have lost, for which outside calls wait,", Logger: w.Logger}
	w.rootsOwed.Repeat(ctx, time.Hour, func() time.Duration {
		for _, l := range w.last.Load().lossList() {
			if !w.unnoted(l) {
				continue
			}
			if err := w.noteRoots(ctx, l); ctx.Err() == nil && health.Set(err) != nil {
				pace.Sleep(ctx, stepWait)
			}
		}
		return time.Hour
	})
}

func (w *Watch) noteRoots(ctx context.Context, loss Loss) error {
	const batch = 1000
	_, durable, err := w.tasks(ctx)
	if err != nil {
		return err
	}
	walk := broker.NewWalk(w.JetStream, w.Stream, broker.Filter(&durable.Config), loss.AckedThrough+1)
	for ended := false; !ended; {
		var roots []OldRoot
		for len(roots) < batch && !ended {
			m, err := walk.Next(ctx)
			if err != nil {
				return fmt.Errorf("read stream %s: %w", w.Stream, err)
			}
			if ended = m == nil || m.StoredAt.After(loss.BrokerTime); ended {
				break
			}
			if id, err := w.Identify(*m); err == nil { // One with no key has not run.
				roots = append(roots, OldRoot{Scope: id.Scope, Key: rootOf(id), StoredAt: m.StoredAt})
			}
		}
		bounded, cancel := context.WithTimeout(ctx, stepWait)
		err = recordLostRoots(bounded, w.DB, roots, loss, ended)
		cancel()
		if err != nil {
			return err
		}
	}
	return w.stepOnce(ctx, false)
}
