package semeltest_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/semeltest"
)

func TestDrillWaitsForTasksThatAreQueued(t *testing.T) {
	t.Parallel()
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		env.Exec(`CREATE TABLE postings (position bigserial, n int)`)
		env.Worker("accounts", func(cfg consumer.Config) (*consumer.Worker, error) {
			cfg.OrderingKey = func(consumer.Message) (string, error) { return "a1", nil }
			w, err := consumer.New(cfg)
			if err == nil {
				consumer.Handle(w, "tasks.post", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (struct{}, error) {
					_, err := tx.Exec(ctx, `INSERT INTO postings (n) VALUES ($1)`, task.Data)
					return struct{}{}, err
				})
			}
			return w, err
		})
		env.Submit("tasks.post", "first", 1)
		env.Submit("tasks.post", "second", 2)
		return func() error {
			var got string
			err := env.Pool.QueryRow(t.Context(), `SELECT coalesce(string_agg(n::text, ' ' ORDER BY position), '') FROM postings`).Scan(&got)
			if err == nil && got != "1 2" {
				return fmt.Errorf("the postings are %q", got)
			}
			return err
		}
	})
}
