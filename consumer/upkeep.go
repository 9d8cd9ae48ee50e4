package consumer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// takeDue feeds the lanes with parked tasks that are due.
func (w *Worker) takeDue(ctx context.Context) {
	const mostAtOnce = 256
	subjects, poll := subject.Regexp(w.patterns()...), min(task.DuePoll, w.engine.Lease/2)
	if slices.ContainsFunc(w.routes, func(r *route) bool { return r.handler.Long != nil }) {
		poll = min(poll, task.WakeupPoll)
	}
	for want, wait := 1, time.Duration(0); w.due.Wait(ctx, wait); {
		wait = poll
		if w.postgres.Err() != nil {
			continue
		}
		lanes := w.lanes.reserve(ctx, want)
		if lanes == 0 {
			return
		}
		tasks, next, err := w.engine.TakeDue(ctx, subjects, lanes)
		due := make([]routed, len(tasks))
		for i, t := range tasks {
			d := &delivery{Arrival: *t}
			due[i] = routed{w.prepare(&d.Arrival), d}
		}
		due, withholdErr := w.queue.withhold(ctx, due)
		for _, d := range due {
			w.lanes.startReserved(d.route, d.delivery)
		}
		w.lanes.unreserve(lanes - len(due))
		want, err = 1, errors.Join(err, withholdErr)
		switch {
		case err != nil:
			w.postgresFailed(err)
		case len(tasks) == lanes:
			want, wait = min(lanes*4, mostAtOnce), 0
		case next > 0:
			wait = min(max(next, 5*time.Millisecond), poll)
		}
	}
}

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
	w.lanes.pause(true)
	w.outage.began.Ring(0)
}

// watchPostgres resumes the intake once Postgres takes a write.
func (w *Worker) watchPostgres(ctx context.Context) {
	pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second)
	for w.outage.began.Wait(ctx, time.Hour) {
		if w.outage.over.Swap(false) {
			pause.Reset()
		}
		for w.postgres.Err() != nil && pause.Wait(ctx) {
			if err := w.register(ctx); ctx.Err() == nil {
				_ = w.postgres.Set(err)
			}
		}
		w.lanes.pause(false)
		w.due.Ring(0)
	}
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
	if err := task.Enrol(ctx, w.engine.DB, w.cfg.Name, w.cfg.OnEnd != nil); err != nil {
		return err
	}
	return schema.Register(ctx, w.engine.DB, w.self())
}

func (w *Worker) report(ctx context.Context) {
	for pace.Sleep(ctx, task.ReportEvery) {
		if w.postgres.Err() == nil {
			_ = w.engine.Report(context.WithoutCancel(ctx)) // The counts are for the console only.
		}
	}
}

func (w *Worker) purge(ctx context.Context) {
	backlog := func(round context.Context) (time.Time, error) {
		// Unlike a statement, a question to the broker can be given up at no cost.
		round, cancel := context.WithCancel(round)
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		return broker.OldestUnacked(round, w.cfg.JetStream, w.cfg.Stream, w.cfg.Durable)
	}
	job := task.WorkerPurge(w.engine.DB, w.self(), backlog)
	job.Paused = func() bool { return w.postgres.Err() != nil || w.nats.Err() != nil }
	w.engine.Purger().Run(ctx, job)
}
