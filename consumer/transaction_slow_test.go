//go:build slow || deployment

package consumer_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
)

func TestOnDeadThatRunsOutOfTimeHoldsTheTask(t *testing.T) {
	r := newRig(t)
	r.order("o")
	w := r.worker(func(cfg *consumer.Config) {
		cfg.Lease = 2 * time.Second
		cfg.OnDead = func(ctx context.Context, tx pgx.Tx, _ consumer.DeadTask) error {
			_, err := tx.Exec(ctx, `SELECT pg_sleep(60)`)
			return err
		}
	})
	consumer.Handle(w, placeOrder, func(context.Context, pgx.Tx, *orderTask) (string, error) { return "", semel.Permanent(errBroken) })
	r.run(w)
	r.wantParked("o", "held", "dead_hook", "OnDead ran out of time")
}
