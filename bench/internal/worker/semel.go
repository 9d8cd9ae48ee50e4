package worker

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

// The sizes are those of examples/orders.
const groupSize, batchSize = 256, 500

// semel does what examples/orders has no flag for.
func (p *process) semel(ctx context.Context) error {
	if err := migrations.Up(ctx, p.pool, ""); err != nil {
		return err
	}
	config := consumer.Config{
		Pool: p.pool, JetStream: p.js, Stream: job.TaskStream, Name: durable, Concurrency: p.Concurrency,
		// A task that spends an attempt is dead, and so is missing from the count.
		MaxAttempts: 1,
	}
	if p.Accounts > 0 {
		config.OrderingKey = func(m consumer.Message) (string, error) { return m.Get(job.AccountHeader), nil }
	}
	if p.Stress || p.Stumbles {
		config.Subjects, config.Logger = []string{"tasks.>"}, p.log
		config.MaxAttempts, config.MinBackoff, config.MaxBackoff = 10, time.Millisecond, time.Millisecond
	}
	w, err := consumer.New(config)
	if err != nil {
		return err
	}
	switch p.Kind {
	case SemelBatch:
		consumer.HandleBatch(w, job.TaskSubject, semelPlaceAll, p.commitMode()...)
	case SemelPipeline:
		consumer.HandlePipelined(w, job.TaskSubject, semelPlacePipelined)
	case SemelLong:
		consumer.HandleLong(w, job.TaskSubject, p.semelLong())
	default:
		consumer.Handle(w, job.TaskSubject, p.semelPlace, p.commitMode()...)
	}
	if p.Stress {
		p.handleStress(w)
		if err := p.handleWaits(w); err != nil {
			return err
		}
	}
	return w.Run(ctx)
}

func (p *process) commitMode() []consumer.Option {
	switch p.Kind {
	case SemelGroup:
		return []consumer.Option{consumer.GroupCommit(cmp.Or(p.Group, groupSize))}
	case SemelBatch:
		return []consumer.Option{consumer.BatchSize(batchSize)}
	default:
		return nil
	}
}

func (p *process) semelPlace(ctx context.Context, tx pgx.Tx, task *consumer.Task[job.Order]) (job.Placed, error) {
	placed := job.Placed{ID: task.Data.ID}
	var options []outbox.Option
	if p.Stumbles {
		if task.Attempt == 1 {
			return placed, errors.New("the first attempt fails")
		}
		options = []outbox.Option{outbox.Delay(100 * time.Millisecond), outbox.OrderingKey(task.Data.SKU)}
	}
	task.Emit("placed", job.EventSubject, placed, options...)
	return placed, p.place(ctx, tx, task.Data)
}

func semelPlacePipelined(_ context.Context, writes *consumer.Writes, task *consumer.Task[job.Order]) (job.Placed, error) {
	o, placed := task.Data, job.Placed{ID: task.Data.ID}
	writes.Exec(job.InsertOrder, o.ID, o.SKU, o.Quantity, o.Cents)
	task.Emit("placed", job.EventSubject, placed)
	return placed, o.Check()
}

func semelPlaceAll(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[job.Order]) ([]job.Placed, error) {
	n := len(tasks)
	placed := make([]job.Placed, n)
	ids, skus, quantities, cents := make([]string, n), make([]string, n), make([]int64, n), make([]int64, n)
	for i, task := range tasks {
		o := task.Data
		if err := o.Check(); err != nil {
			return nil, err
		}
		ids[i], skus[i], quantities[i], cents[i] = o.ID, o.SKU, o.Quantity, o.Cents
		placed[i] = job.Placed{ID: o.ID}
		task.Emit("placed", job.EventSubject, placed[i])
	}
	_, err := tx.Exec(ctx, `INSERT INTO orders (order_id, sku, quantity, cents)
		SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[])`, ids, skus, quantities, cents)
	return placed, err
}

func (p *process) semelLong() func(context.Context, *consumer.LongTask[job.Order]) (string, error) {
	announce := effect.Effect[string, string]{
		Name: "announce", Timeout: 2 * p.CallTime,
		Call: func(ctx context.Context, _, id string) (string, error) {
			time.Sleep(p.CallTime)
			return id, p.announce(ctx, id)
		},
	}
	if p.PerSecond > 0 {
		announce.Limit = effect.Limit{Name: "provider", PerSecond: p.PerSecond}
	}
	tool := effect.Effect[string, string]{
		Name: "tool", Call: func(_ context.Context, _, arguments string) (string, error) { return job.UseTool(arguments), nil },
	}
	return func(ctx context.Context, task *consumer.LongTask[job.Order]) (string, error) {
		for turn := 1; turn < p.Turns; turn++ {
			label := strconv.Itoa(turn)
			arguments, err := effect.Memo(ctx, label, func(context.Context) (string, error) { return job.AskModel(task.Data, turn), nil })
			if err != nil {
				return "", err
			}
			if _, err := tool.Do(ctx, label, arguments); err != nil {
				return "", err
			}
		}
		id, err := effect.Memo(ctx, "plan", func(context.Context) (string, error) { return task.Data.ID, nil })
		if err != nil {
			return "", err
		}
		return announce.Do(ctx, "placed", id)
	}
}
