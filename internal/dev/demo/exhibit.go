package demo

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
)

// exhibit parks a task of each kind that needs a person, and serves the console.
// A worker for each act stays, so that what is done there takes effect.
func (d *demo) exhibit(ctx context.Context) error {
	var workers crew
	defer workers.dismiss()
	for _, act := range []string{orders, charges} {
		if err := workers.hire(d, act, withSemel); err != nil {
			return err
		}
	}
	if err := d.parkSome(ctx); err != nil {
		return interrupted(ctx, errors.Join(err, workers.check()))
	}
	return d.Console(ctx, d.pool, d.js, schema)
}

func (d *demo) parkSome(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	d.screen.say("\nSending some tasks that need a person:")
	errs := []error{
		consumer.Submit(ctx, d.js, placeSubject, "order-of-nothing", order{ID: "order-of-nothing"}),
		consumer.Submit(ctx, d.js, placeSubject, "order-cut-short", []byte(`{"order_id":"order-cut-short","quan`)),
		consumer.Submit(ctx, d.js, placeSubject, orderID(0), order{ID: orderID(0), Quantity: 12}),
		consumer.Submit(ctx, d.js, chargeSubject, semel.NewKey(), charge{Invoice: 1, Cents: 1900}),
		// The provider drops the answer to the first call for this number.
		consumer.Submit(ctx, d.js, refundSubject, "refund-unanswered", charge{Invoice: (MaxTasks + 1) * dropAfterEvery, Cents: -1900}),
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	for {
		rows, _ := d.pool.Query(ctx, `SELECT format('%-10s%-16s%s', state, reason, key) FROM semel.task_pending WHERE due_at IS NULL ORDER BY 1`)
		parked, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if err != nil {
			return err
		}
		if len(parked) >= len(errs) {
			for _, line := range parked {
				d.screen.say("  %s", line)
			}
			d.screen.say("")
			return nil
		}
		time.Sleep(50 * time.Millisecond)
	}
}
