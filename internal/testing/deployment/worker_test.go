package deployment_test

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/progress"
)

const lease = time.Second

// newWorker has a handler of each kind. A task's payload says how it goes.
func (s *site) newWorker(retention time.Duration) *consumer.Worker {
	w, err := consumer.New(consumer.Config{
		Pool: s.pool, JetStream: s.worker, Stream: "TASKS", Name: "orders", Logger: s.logger(), Retention: retention,
		Subjects: []string{"tasks.>"}, Effects: []effect.Declared{charge},
		Lease: lease, IdleTimeout: time.Minute, MinBackoff: 10 * time.Millisecond, NoHandlerGrace: 100 * time.Millisecond,
	})
	must(s.t, err)
	consumer.Handle(w, "tasks.each", place)
	consumer.Handle(w, "tasks.group", place, consumer.GroupCommit(10))
	consumer.HandleBatch(w, "tasks.batch", func(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[string]) (ids []string, _ error) {
		for _, task := range tasks {
			id, err := place(ctx, tx, task)
			if err != nil {
				return nil, err
			}
			ids = append(ids, id)
		}
		return ids, nil
	})
	consumer.HandleLong(w, "tasks.long", book)
	return w
}

func place(ctx context.Context, tx pgx.Tx, task *consumer.Task[string]) (string, error) {
	switch {
	case task.Data == "doomed":
		return "", semel.Permanent(errors.New("doomed"))
	case task.Data == "stumbles" && task.Attempt == 1:
		return "", errors.New("stumbled")
	}
	task.Emit("placed", "events.placed", task.Data, outbox.OrderingKey(task.Data))
	_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, task.Data)
	return task.Data, err
}

var charge = effect.Effect[string, string]{
	Name: "charge", Timeout: 10 * time.Second, Settle: 10 * time.Millisecond,
	Call: func(_ context.Context, _, in string) (string, error) {
		if in == "unanswered" {
			return "", errors.New("no answer")
		}
		return in, nil
	},
	Lookup:    func(_ context.Context, _, in string) (string, effect.Status, error) { return in, effect.Done, nil },
	Undo:      func(context.Context, string, string, string) error { return nil },
	LookAlike: &effect.LookAlike[string]{Exact: func(in string) []string { return []string{in} }, Window: time.Hour},
}

func book(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
	plan, err := effect.Memo(ctx, "plan", func(ctx context.Context) (string, error) {
		return task.Data, progress.Write(ctx, "plan", task.Data)
	})
	if err != nil {
		return "", err
	}
	if _, err := charge.Do(ctx, "deposit", plan); err != nil {
		return "", err
	}
	switch task.Data {
	case "abandoned":
		return "", semel.Abandon(errors.New("abandoned"))
	case "slow":
		time.Sleep(lease / 2) // Long enough for a renewal.
	}
	tx, err := task.Tx(ctx)
	if err != nil {
		return "", err
	}
	task.Emit("booked", "events.booked", task.Data)
	_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, task.Data)
	return task.Data, err
}
