// Command orders is a worker whose tasks only write to Postgres. Each order
// becomes one row and one event, however often it is sent and whenever the
// worker dies.
//
//	go run ./cmd/semel dev
//	go run ./examples/orders
//	go run ./cmd/semel submit tasks.orders.place --key o1 --wait '{"order_id":"o1","sku":"a","quantity":1,"cents":100}'
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/sqltx"
)

// The table has no unique constraint, so that a duplicate would show.
const tables = `CREATE TABLE IF NOT EXISTS orders (
	order_id text NOT NULL, sku text NOT NULL, quantity bigint NOT NULL, cents bigint NOT NULL)`

const insertOrder = `INSERT INTO orders (order_id, sku, quantity, cents) VALUES ($1, $2, $3, $4)`

// Order is the task.
type Order struct {
	ID       string `json:"order_id"`
	SKU      string `json:"sku"`
	Quantity int64  `json:"quantity"`
	Cents    int64  `json:"cents"`
}

// Receipt is the task's result, which a duplicate gets too.
type Receipt struct {
	ID    string `json:"order_id"`
	Cents int64  `json:"cents"`
}

// Placed is the event.
type Placed struct {
	ID string `json:"order_id"`
}

// place handles one order. Its row, its event and its key commit together.
func place(ctx context.Context, tx pgx.Tx, task *consumer.Task[Order]) (Receipt, error) {
	order := task.Data
	if err := order.check(); err != nil {
		return Receipt{}, err
	}
	if _, err := tx.Exec(ctx, insertOrder, order.ID, order.SKU, order.Quantity, order.Cents); err != nil {
		return Receipt{}, err
	}
	task.Emit("placed", "events.orders.placed", Placed{ID: order.ID})
	return Receipt{ID: order.ID, Cents: order.Cents}, nil
}

// placeBySQL is place for code that uses database/sql, as an ORM does.
func placeBySQL(ctx context.Context, tx pgx.Tx, task *consumer.Task[Order]) (Receipt, error) {
	order := task.Data
	if err := order.check(); err != nil {
		return Receipt{}, err
	}
	if _, err := sqltx.Tx(tx).ExecContext(ctx, insertOrder, order.ID, order.SKU, order.Quantity, order.Cents); err != nil {
		return Receipt{}, err
	}
	task.Emit("placed", "events.orders.placed", Placed{ID: order.ID})
	return Receipt{ID: order.ID, Cents: order.Cents}, nil
}

// placePipelined is place with its write on a list, so that many orders' transactions share a round trip.
func placePipelined(_ context.Context, writes *consumer.Writes, task *consumer.Task[Order]) (Receipt, error) {
	order := task.Data
	if err := order.check(); err != nil {
		return Receipt{}, err
	}
	writes.Exec(insertOrder, order.ID, order.SKU, order.Quantity, order.Cents)
	task.Emit("placed", "events.orders.placed", Placed{ID: order.ID})
	return Receipt{ID: order.ID, Cents: order.Cents}, nil
}

// placeAll handles many orders with one statement. After an error they are run
// again in halves, so a bad order costs the others nothing but time.
func placeAll(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[Order]) ([]Receipt, error) {
	n := len(tasks)
	ids, skus, quantities, cents := make([]string, n), make([]string, n), make([]int64, n), make([]int64, n)
	receipts := make([]Receipt, n)
	for i, task := range tasks {
		order := task.Data
		if err := order.check(); err != nil {
			return nil, err
		}
		ids[i], skus[i], quantities[i], cents[i] = order.ID, order.SKU, order.Quantity, order.Cents
		task.Emit("placed", "events.orders.placed", Placed{ID: order.ID})
		receipts[i] = Receipt{ID: order.ID, Cents: order.Cents}
	}
	_, err := tx.Exec(ctx, `INSERT INTO orders (order_id, sku, quantity, cents)
		SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[])`, ids, skus, quantities, cents)
	return receipts, err
}

func (o Order) check() error {
	if o.Quantity < 1 {
		return semel.Permanent(fmt.Errorf("the quantity is %d, and the least is 1", o.Quantity))
	}
	return nil
}

func main() {
	const subject = "tasks.orders.place"
	modes := map[string]func(*consumer.Worker){
		"each":     func(w *consumer.Worker) { consumer.Handle(w, subject, place) },
		"group":    func(w *consumer.Worker) { consumer.Handle(w, subject, place, consumer.GroupCommit(256)) },
		"batch":    func(w *consumer.Worker) { consumer.HandleBatch(w, subject, placeAll) },
		"pipeline": func(w *consumer.Worker) { consumer.HandlePipelined(w, subject, placePipelined) },
		"sql":      func(w *consumer.Worker) { consumer.Handle(w, subject, placeBySQL) },
	}
	register := modes["each"]
	flag.Func("mode", "a transaction for `each` order (the default), for a group of them, or for a batch with one statement; pipeline, for each with many in a round trip; or sql, for each through database/sql", func(mode string) error {
		if register = modes[mode]; register == nil {
			return errors.New("use each, group, batch, pipeline or sql")
		}
		return nil
	})
	lease := flag.Duration("lease", 30*time.Second, "how soon a dead copy's work is taken over")

	app.Main(func(ctx context.Context) error {
		servers, err := app.Connect(ctx, tables)
		if err != nil {
			return err
		}
		defer servers.Close()
		w, err := consumer.New(consumer.Config{
			Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "orders", Lease: *lease,
		})
		if err != nil {
			return err
		}
		register(w)
		return w.Run(ctx)
	})
}
