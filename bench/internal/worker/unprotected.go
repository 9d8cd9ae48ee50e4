package worker

import (
	"context"

	"github.com/semel/semel/bench/internal/job"
)

// unprotected inserts, publishes and acks, and so repeats both for a duplicate.
func (p *process) unprotected(ctx context.Context) error {
	return p.each(ctx, func(ctx context.Context, d delivery) error {
		o := d.order
		if _, err := p.pool.Exec(ctx, job.InsertOrder, o.ID, o.SKU, o.Quantity, o.Cents); err != nil {
			return err
		}
		return p.announce(ctx, o.ID)
	})
}

// natsAlone leaves Postgres out. It is the ceiling for all the others.
func (p *process) natsAlone(ctx context.Context) error {
	return p.each(ctx, func(ctx context.Context, d delivery) error {
		return p.announce(ctx, d.order.ID)
	})
}
