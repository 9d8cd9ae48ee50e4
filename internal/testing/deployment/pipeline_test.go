//go:build deployment

package deployment_test

import (
	"context"
	"strconv"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestPipelinesWorkThroughPgBouncerInTransactionMode(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, testenv.NewMigrated(t))
			s.Exec(`CREATE TABLE orders (id int CHECK (id % 20 <> 7), tx xid8 DEFAULT pg_current_xact_id())`)
			s.Stream("TASKS", "tasks.>")
			s.Stream("EVENTS", "events.>")
			for n := range 100 {
				s.submit("tasks.place", strconv.Itoa(n), strconv.Itoa(n))
			}
			pool := testenv.Pool(t, bounce(t, s.DatabaseURL, "")+"&default_query_exec_mode="+mode)
			w, err := consumer.New(consumer.Config{Pool: pool, JetStream: s.worker, Stream: "TASKS", Name: "orders", MaxAttempts: 1, Concurrency: 3, Logger: s.logger()})
			must(t, err)
			consumer.HandlePipelined(w, "tasks.place", func(_ context.Context, writes *consumer.Writes, task *consumer.Task[string]) (string, error) {
				writes.Exec(`INSERT INTO orders VALUES ($1)`, task.Data)
				task.Emit("placed", "events.placed", task.Data)
				return task.Data, nil
			})
			s.background(w.Run)
			s.awaitSQL(`(SELECT count(*) = 95 AND count(DISTINCT id) = 95 AND count(DISTINCT tx) = 95 FROM orders)
				AND (SELECT count(*) FROM semel.task_pending WHERE state = 'dead' AND error LIKE '%23514%') = 5`)
			s.await("the events", func() bool { return len(s.Messages("EVENTS")) == 95 })
		})
	}
}
