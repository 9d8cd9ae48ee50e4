package worker

import (
	"context"
	"encoding/json"

	"github.com/semel/semel/bench/internal/job"
)

// placeOnce writes the order and its event only if it could write the key. It commits by itself.
const placeOnce = `WITH claimed AS (INSERT INTO inbox (key) VALUES ($1) ON CONFLICT DO NOTHING RETURNING key),
	placed AS (INSERT INTO orders (order_id, sku, quantity, cents) SELECT $2::text, $3::text, $4::bigint, $5::bigint FROM claimed)
	INSERT INTO outbox (subject, payload) SELECT $6::text, $7::bytea FROM claimed`

// tuned is the baseline with one statement, and so one round trip, for each task.
// That is open only to a handler that reads nothing.
func (p *process) tuned(ctx context.Context) error {
	return p.withOutbox(ctx, func(ctx context.Context, d delivery) error {
		if err := d.order.Check(); err != nil {
			return err
		}
		event, err := json.Marshal(job.Placed{ID: d.order.ID})
		if err != nil {
			return err
		}
		_, err = p.pool.Exec(ctx, placeOnce, d.key, d.order.ID, d.order.SKU, d.order.Quantity, d.order.Cents, job.EventSubject, event)
		return err
	})
}
