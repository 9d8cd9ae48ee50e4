package worker

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/semel/semel/bench/internal/job"
)

const riverEvents = "events"

type placeArgs struct {
	Key   string    `json:"key" river:"unique"`
	Order job.Order `json:"order"`
}

func (placeArgs) Kind() string { return "place" }

func (placeArgs) InsertOpts() river.InsertOpts {
	return river.InsertOpts{UniqueOpts: river.UniqueOpts{ByArgs: true}}
}

type announceArgs job.Placed

func (announceArgs) Kind() string { return "announce" }

func (announceArgs) InsertOpts() river.InsertOpts { return river.InsertOpts{Queue: riverEvents} }

// river turns tasks into unique jobs, a batch at a time. A job commits the
// business write, its own completion and a second job that publishes the event.
func (p *process) river(ctx context.Context) error {
	driver := riverpgxv5.New(p.pool)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: p.log})
	if err != nil {
		return err
	}
	if _, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil); err != nil {
		return err
	}
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(p.riverPlace))
	river.AddWorker(workers, river.WorkFunc(func(ctx context.Context, j *river.Job[announceArgs]) error {
		return p.announce(ctx, j.Args.ID, jetstream.WithMsgID(j.Args.ID))
	}))
	client, err := river.NewClient(driver, &river.Config{
		Logger: p.log, Workers: workers,
		Queues: map[string]river.QueueConfig{
			river.QueueDefault: {MaxWorkers: p.Concurrency},
			riverEvents:        {MaxWorkers: relayBatch},
		},
		// The defaults, 100 ms and a second, would cap the rate and lengthen the tail.
		FetchCooldown: 10 * time.Millisecond, FetchPollInterval: 20 * time.Millisecond,
	})
	if err != nil {
		return err
	}
	detached := context.WithoutCancel(ctx)
	if err := client.Start(detached); err != nil {
		return err
	}
	err = p.feed(ctx, 1, func(ctx context.Context, deliveries <-chan delivery) error {
		for first := range deliveries {
			batch := []delivery{first}
			for range len(deliveries) {
				batch = append(batch, <-deliveries)
			}
			if err := riverEnqueue(ctx, client, batch); err != nil {
				return err
			}
		}
		return nil
	})
	return errors.Join(err, client.Stop(detached))
}

func riverEnqueue(ctx context.Context, client *river.Client[pgx.Tx], batch []delivery) error {
	// One statement cannot upsert the same unique key twice.
	seen := make(map[string]bool, len(batch))
	jobs := make([]river.InsertManyParams, 0, len(batch))
	for _, d := range batch {
		if !seen[d.key] {
			seen[d.key] = true
			jobs = append(jobs, river.InsertManyParams{Args: placeArgs{Key: d.key, Order: d.order}})
		}
	}
	if _, err := client.InsertMany(ctx, jobs); err != nil {
		return err
	}
	for _, d := range batch {
		if err := d.msg.Ack(); err != nil {
			return err
		}
	}
	return nil
}

func (p *process) riverPlace(ctx context.Context, j *river.Job[placeArgs]) error {
	return pgx.BeginFunc(ctx, p.pool, func(tx pgx.Tx) error {
		if err := p.place(ctx, tx, j.Args.Order); err != nil {
			return err
		}
		if _, err := river.ClientFromContext[pgx.Tx](ctx).InsertTx(ctx, tx, announceArgs{ID: j.Args.Order.ID}, nil); err != nil {
			return err
		}
		_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, j)
		return err
	})
}
