package worker

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/await"
	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/tasks"
)

// handleWaits adds the handlers of the tasks that wait, and of those that signal them.
func (p *process) handleWaits(w *consumer.Worker) error {
	client, err := tasks.New(tasks.Config{Pool: p.pool})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, job.WaitSubject, func(ctx context.Context, _ *consumer.LongTask[struct{}]) (time.Duration, error) {
		sent, err := await.Signal[time.Time](ctx, job.SignalName, 72*time.Hour)
		return time.Since(sent), err
	})
	consumer.HandleLong(w, job.SignalSubject, func(ctx context.Context, task *consumer.LongTask[string]) (tasks.Receipt, error) {
		return client.Signal(ctx, nil, task.Data, job.SignalName, time.Now())
	})
	consumer.Handle(w, job.SignalInTxSubject, func(ctx context.Context, tx pgx.Tx, task *consumer.Task[string]) (tasks.Receipt, error) {
		return client.Signal(ctx, tx, task.Data, job.SignalName, time.Now())
	})

	var runs atomic.Int64 // A worker gets only one parent.
	consumer.HandleLong(w, job.ParentSubject, func(ctx context.Context, task *consumer.LongTask[int]) (int64, error) {
		runs.Add(1)
		children := make([]*await.Child[[]byte], task.Data)
		for i := range children {
			children[i] = await.Start[[]byte](ctx, strconv.Itoa(i), job.StressSubject, job.Stress{})
		}
		_, err := await.All(ctx, children...)
		return runs.Load(), err
	})
	return nil
}
