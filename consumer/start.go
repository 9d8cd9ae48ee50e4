package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/history"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/schema"
)

// connect waits for both servers. It returns false and no error if ctx ends first.
func (w *Worker) connect(ctx context.Context) (connected bool, err error) {
	began := time.Now()
	for pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second); ; {
		switch err := w.start(ctx, began); {
		case err == nil:
			return true, nil
		case pg.Misconfigured(err), broker.Refused(err), history.Refused(err):
			return false, fmt.Errorf("semel: start consumer %s: %w", w.cfg.Name, err)
		case !pause.Wait(ctx):
			return false, nil
		}
	}
}

// start is one try. A failure that waiting may mend shows in Health.
func (w *Worker) start(ctx context.Context, began time.Time) error {
	noted := func(err error) error {
		if ctx.Err() == nil && !pg.Misconfigured(err) && !history.Refused(err) {
			_ = w.postgres.Set(err)
		}
		return err
	}
	checking, cancel := w.engine.Bounded(ctx)
	defer cancel()
	if err := noted(schema.Check(checking, w.engine.DB)); err != nil {
		return err
	}
	durable, err := w.feed.Survey(ctx)
	if err != nil {
		return err
	}
	if err := noted(w.enter(ctx, began, durable)); err != nil {
		return err
	}
	return w.feed.Bind(ctx)
}

// enter records the consumer, unless it would run again what another has run.
func (w *Worker) enter(ctx context.Context, began time.Time, durable broker.Survey) (err error) {
	start := history.Start{
		DB: w.engine.DB, JetStream: w.cfg.JetStream, Feed: w.feed, Consumer: w.self(), Handled: w.patterns(),
		FormerName: w.cfg.FormerName, Alongside: w.cfg.Alongside, Bounded: w.engine.Bounded, Began: began,
	}
	if err := start.Check(ctx, durable); err != nil {
		return err
	}
	if err := w.register(ctx); err != nil {
		return err
	}
	if w.taken, err = start.Resume(ctx); err != nil {
		return err
	}
	w.scheduler, err = queue.Open(ctx, w.schedulerConfig())
	return err
}
