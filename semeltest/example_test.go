package semeltest_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/semeltest"
)

type Order struct{ ID string }

func newOrdersWorker(cfg consumer.Config) (*consumer.Worker, error) {
	w, err := consumer.New(cfg)
	if err != nil {
		return nil, err
	}
	consumer.Handle(w, "tasks.orders.place", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[Order]) (string, error) {
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, task.Data.ID)
		task.Emit("placed", "events.orders.placed", task.Data)
		return task.Data.ID, err
	})
	return w, nil
}

func Example() {
	t := &printingT{} // In a test, its *testing.T.
	defer t.finish()

	env := semeltest.New(t)
	env.Exec(`CREATE TABLE orders (id text)`)
	env.Worker("orders", newOrdersWorker)

	env.Submit("tasks.orders.place", "key-1", Order{ID: "o1"})
	env.Submit("tasks.orders.place", "key-1", Order{ID: "o1"})
	env.Run()

	fmt.Println(env.Count(`SELECT count(*) FROM orders`), semeltest.Emitted[Order](env, "events.orders.placed"))
	// Output: 1 [{o1}]
}

// The drill finds a handler that writes on the pool, outside its transaction.
func ExampleDrill() {
	t := &printingT{} // In a test, its *testing.T.
	defer t.finish()

	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		env.Exec(`CREATE TABLE orders (id text)`)
		env.Worker("orders", func(cfg consumer.Config) (*consumer.Worker, error) {
			w, err := consumer.New(cfg)
			if err != nil {
				return nil, err
			}
			consumer.Handle(w, "tasks.orders.place", func(ctx context.Context, _ pgx.Tx, task *consumer.Task[Order]) (string, error) {
				_, err := cfg.Pool.Exec(ctx, `INSERT INTO orders VALUES ($1)`, task.Data.ID) // Wrong.
				return task.Data.ID, err
			})
			return w, nil
		})
		env.Submit("tasks.orders.place", "key-1", Order{ID: "o1"})

		return func() error {
			if n := env.Count(`SELECT count(*) FROM orders`); n != 1 {
				return fmt.Errorf("%d orders, want 1", n)
			}
			return nil
		}
	})
	// Output: semeltest: with a crash before commit (tasks.orders.place): 2 orders, want 1
}

// printingT stands in for the *testing.T that an example does not have.
type printingT struct{ cleanups []func() }

func (*printingT) Helper()                           {}
func (*printingT) Logf(string, ...any)               {}
func (*printingT) Errorf(format string, args ...any) { fmt.Printf(format+"\n", args...) }
func (*printingT) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (t *printingT) Cleanup(cleanup func())          { t.cleanups = append(t.cleanups, cleanup) }

func (t *printingT) finish() {
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
}
