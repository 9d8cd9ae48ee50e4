package consumer

import (
	"context"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/schema"
)

func (w *Worker) newWatch() *recovery.Watch {
	watch := &recovery.Watch{
		Site:     recovery.Site{DB: w.engine.DB, JetStream: w.cfg.JetStream, Consumer: w.self()},
		Logger:   w.engine.Logger,
		Identify: func(m schema.Message) (semel.Identity, error) { return w.identify(Message(m)) },
	}
	w.relay.CheckForLoss = watch.Check
	return watch
}

// watchForLoss beats, and reports the alarm as a gauge, until ctx ends.
func (w *Worker) watchForLoss(ctx context.Context) {
	stop, err := w.engine.Telemetry.ObserveLoss(w.watch.Alarmed)
	if err != nil {
		w.engine.Logger.Warn("semel: the metric for lost commits could not be set up", "error", err)
	} else {
		defer stop()
	}
	w.watch.Run(ctx)
}

// checkForLoss returns once the worker knows whether Postgres has lost commits that bear on the batch.
func (w *Worker) checkForLoss(ctx context.Context, batch []*queue.Delivery) error {
	mayBeLost, err := w.watch.Admit(ctx, len(batch), func(i int) recovery.Task {
		return recovery.Task{Identity: batch[i].Identity, StoredAt: Message(batch[i].Message).firstStored()}
	})
	if err != nil {
		return fmt.Errorf("check for lost commits: %w", err)
	}
	for _, d := range batch {
		d.MayBeLost = mayBeLost
	}
	return nil
}
