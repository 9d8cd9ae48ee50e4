package consumer

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/upkeep"
)

// outage is the worker's view of a Postgres that fails.
type outage struct {
	began pace.Alarm
	// over is set by a commit. A server that answers the probe but takes no
	// writes must not reset the backoff.
	over atomic.Bool
}

// postgresFailed stops the intake, so that messages stay in the stream.
func (w *Worker) postgresFailed(err error) {
	_ = w.postgres.Set(cmp.Or(err, errors.New("a task could not be claimed")))
	w.scheduler.Pause()
	w.outage.began.Ring(0)
}

// watchPostgres resumes the intake once Postgres takes a write.
func (w *Worker) watchPostgres(ctx context.Context) {
	pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second)
	w.outage.began.Repeat(ctx, time.Hour, func() time.Duration {
		if w.outage.over.Swap(false) {
			pause.Reset()
		}
		for w.postgres.Err() != nil && pause.Wait(ctx) {
			if err := w.register(ctx); ctx.Err() == nil {
				_ = w.postgres.Set(err)
			}
		}
		w.scheduler.Resume()
		return time.Hour
	})
}

func (w *Worker) self() schema.Consumer {
	return schema.Consumer{Name: w.cfg.Name, Stream: w.cfg.Stream, Durable: w.cfg.Durable, Retention: w.engine.Retention}
}

func (w *Worker) register(ctx context.Context) error {
	ctx, cancel := w.engine.Bounded(ctx)
	defer cancel()
	if err := schema.Check(ctx, w.engine.DB); err != nil {
		return err
	}
	if err := task.Enrol(ctx, w.engine.DB, w.cfg.Name, w.cfg.OnEnd != nil, w.patterns()...); err != nil {
		return err
	}
	if err := task.SetContentRules(ctx, w.engine.DB, w.cfg.Name, w.contentRules); err != nil {
		return err
	}
	if err := relay.SetKeep(ctx, w.engine.DB, w.cfg.Name, w.cfg.KeepSent); err != nil {
		return err
	}
	return schema.Register(ctx, w.engine.DB, w.self())
}

// report adds to the console's counts, unless Postgres is away.
func (w *Worker) report(ctx context.Context) {
	if w.postgres.Err() == nil {
		_ = w.engine.Report(context.WithoutCancel(ctx)) // Nothing else depends on them.
	}
}

func (w *Worker) keepReporting(ctx context.Context) {
	pace.Every(ctx, task.ReportEvery, func() { w.report(ctx) })
}

func (w *Worker) announce(ctx context.Context) {
	upkeep.AnnounceWorker(ctx, w.engine.DB, w.cfg.Name, w.engine.Logger)
}

func (w *Worker) watchStalled(ctx context.Context) {
	upkeep.WatchStalled(ctx, w.engine.DB, w.engine.Lease, w.engine.Logger)
}

func (w *Worker) runRelay(ctx context.Context) {
	if !w.cfg.DisableRelay {
		_ = w.relay.Run(ctx) // It fails only if run twice.
	}
}

func (w *Worker) purge(ctx context.Context) {
	backlog := func(round context.Context) (time.Time, error) {
		// Unlike a statement, a question to the broker can be given up at no cost.
		round, cancel := context.WithCancel(round)
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		return w.feed.OldestUnacked(round)
	}
	job := task.WorkerPurge(w.engine.DB, w.self(), backlog)
	job.Paused = func() bool { return w.postgres.Err() != nil || w.feed.Unreachable() != nil }
	w.engine.Purger().Run(ctx, job)
}
