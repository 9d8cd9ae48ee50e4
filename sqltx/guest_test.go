package sqltx_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	_ "github.com/lib/pq"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/sqltx"
	"github.com/semel/semel/tasks"
)

// awkward has what an array's text must escape.
const awkward = `"a\b", {é} NULL`

// runListener runs a worker whose tasks wait for a signal and a message, and say what they have got.
func (r *rig) runListener() {
	r.Stream("TASKS", "tasks.>")
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "listener", Logger: testenv.Logger(r.t)})
	must(r.t, err)
	consumer.HandleLong(w, "tasks.listen", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		signal, err := await.Signal[string](ctx, "go", 0)
		if err != nil {
			return "", err
		}
		message, err := await.Next[string](ctx, "chat", 0)
		if task.Data != awkward || signal != awkward || message != awkward {
			return task.Data + signal + message, err
		}
		return "whole", err
	})
	r.run(w)
}

func (r *rig) run(w *consumer.Worker) { r.Go(context.Background(), w.Run) }

func TestSemelWritesInTheCallersOwnTransaction(t *testing.T) {
	for _, driver := range []string{"pgx", "postgres"} {
		t.Run(driver, func(t *testing.T) {
			r, ctx := newRig(t), t.Context()
			r.runListener()
			db, err := sql.Open(driver, r.DatabaseURL)
			must(t, err)
			defer db.Close()
			out, err := outbox.New(outbox.Config{Name: "shop"})
			must(t, err)
			client, err := tasks.New(tasks.Config{Pool: r.Pool})
			must(t, err)
			waitFor := func(key string, phase tasks.Phase) (state tasks.State) {
				testenv.Eventually(t, key+" is "+string(phase), func() bool {
					state, err = client.State(ctx, key)
					return err == nil && state.Phase == phase
				})
				return state
			}
			wantReceipt := func(want tasks.Status) func(tasks.Receipt, error) {
				return func(got tasks.Receipt, err error) {
					t.Helper()
					if got.Status != want || err != nil {
						t.Fatalf("the receipt is %q, want %q: %v", got.Status, want, err)
					}
				}
			}
			// Each step is first rolled back, and must then go as if it were new.
			twice := func(step func(*sql.Tx)) {
				for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
					tx, err := db.Begin()
					must(t, err)
					step(tx)
					must(t, end(tx))
				}
			}

			order := semel.WithKey(ctx, awkward)
			twice(func(tx *sql.Tx) {
				if fresh, err := r.inbox.Claim(order, sqltx.Pgx(tx), dedupe.FingerprintOf("s", []byte("1"))); !fresh {
					t.Fatalf("the key is not fresh: %v", err)
				}
				must(t, out.Enqueue(ctx, sqltx.Pgx(tx), "tasks.listen", awkward, awkward, outbox.Delay(time.Millisecond)))
				must(t, out.Enqueue(ctx, sqltx.Pgx(tx), "tasks.listen", "withdrawn", ""))
			})
			waitFor(awkward, tasks.Waiting)
			waitFor("withdrawn", tasks.Waiting)
			twice(func(tx *sql.Tx) {
				if _, err := r.inbox.Claim(order, sqltx.Pgx(tx), dedupe.FingerprintOf("s", []byte("2"))); !errors.Is(err, semel.ErrConflict) {
					t.Errorf("a reused key gave: %v", err)
				}
				wantReceipt(tasks.Stored)(client.Send(ctx, sqltx.Pgx(tx), awkward, "chat", "1", awkward))
				wantReceipt(tasks.Delivered)(client.Signal(ctx, sqltx.Pgx(tx), awkward, "go", awkward))
				wantReceipt(tasks.Delivered)(client.Cancel(ctx, sqltx.Pgx(tx), "withdrawn", awkward))
			})
			waitFor("withdrawn", tasks.GivenUp)
			testenv.Eventually(t, "the result", func() bool {
				return r.Count(`SELECT count(*) FROM semel.task_keys WHERE consumer = 'listener' AND result = '"whole"' AND duplicates = 0`) == 1
			})
		})
	}
}
