package worker

import (
	"context"
	"errors"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/bench/internal/job"
)

// dbos makes the business write in a transaction step. The data source is the
// system database's own pool, which lets DBOS commit the write and its
// checkpoint together.
func (p *process) dbos(ctx context.Context) error {
	return p.workflow(ctx, func(ctx dbos.Context, source *dbos.DataSource, o job.Order) (string, error) {
		return dbos.RunAsTransaction(ctx, source, func(ctx context.Context, tx dbos.Tx) (string, error) {
			_, err := tx.Exec(ctx, job.InsertOrder, o.ID, o.SKU, o.Quantity, o.Cents)
			return o.ID, err
		})
	})
}

// dbosLong is the counterpart of a long task: a recorded plan, then an outside call.
// That is the last of an agent's turns.
func (p *process) dbosLong(ctx context.Context) error {
	return p.workflow(ctx, func(ctx dbos.Context, _ *dbos.DataSource, o job.Order) (string, error) {
		for turn := 1; turn < p.Turns; turn++ {
			arguments, err := dbos.RunAsStep(ctx, func(context.Context) (string, error) { return job.AskModel(o, turn), nil })
			if err != nil {
				return "", err
			}
			if _, err := dbos.RunAsStep(ctx, func(context.Context) (string, error) { return job.UseTool(arguments), nil }); err != nil {
				return "", err
			}
		}
		return dbos.RunAsStep(ctx, func(context.Context) (string, error) { return o.ID, nil })
	})
}

// workflow runs, for each task, a workflow whose id is the task's key: first,
// then a step that publishes the event. Starting it directly spares it the
// polling and the extra writes of a DBOS queue.
func (p *process) workflow(ctx context.Context, first func(dbos.Context, *dbos.DataSource, job.Order) (string, error)) error {
	app, err := dbos.NewContext(context.WithoutCancel(ctx), dbos.Config{
		AppName: durable, SystemDBPool: p.pool, Logger: p.log,
		ApplicationVersion: "1", // or DBOS hashes the binary at every start
	})
	if err != nil {
		return err
	}
	source, err := dbos.NewDataSource(app, p.pool)
	if err != nil {
		return err
	}
	place := func(ctx dbos.Context, order job.Order) (string, error) {
		id, err := first(ctx, source, order)
		if err != nil {
			return "", err
		}
		return dbos.RunAsStep(ctx, func(ctx context.Context) (string, error) {
			return id, p.announce(ctx, id, jetstream.WithMsgID(id))
		})
	}
	dbos.RegisterWorkflow(app, place)
	if err := dbos.Launch(app); err != nil {
		return err
	}
	err = p.each(ctx, func(_ context.Context, d delivery) error {
		handle, err := dbos.RunWorkflow(app, place, d.order, dbos.WithWorkflowID(d.key))
		if err != nil {
			return err
		}
		// A duplicate of a running workflow polls for the result, by default once a second.
		_, err = handle.GetResult(dbos.WithHandlePollingInterval(10 * time.Millisecond))
		return err
	})
	return errors.Join(err, dbos.Shutdown(app, 5*time.Second))
}
