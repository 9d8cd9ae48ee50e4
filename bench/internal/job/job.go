// Package job defines the work that every contender does. Subjects, payloads
// and the table are those of examples/orders.
package job

import "errors"

// Where tasks come from and events go.
const (
	TaskStream    = "TASKS"
	TaskSubject   = "tasks.orders.place"
	EventStream   = "EVENTS"
	EventSubject  = "events.orders.placed"
	KeyHeader     = "Idempotency-Key"
	AccountHeader = "Account"
)

// SKUs is the number of products, and so of the rows that a hot job contends for.
const SKUs = 20

// The business tables and writes. Orders has no unique constraint, so that a
// duplicate shows.
const (
	CreateOrders = `CREATE TABLE orders (order_id text NOT NULL, sku text NOT NULL, quantity bigint NOT NULL, cents bigint NOT NULL)`
	CreateStock  = `CREATE TABLE stock (sku text PRIMARY KEY, sold bigint NOT NULL DEFAULT 0)`
	InsertOrder  = `INSERT INTO orders (order_id, sku, quantity, cents) VALUES ($1, $2, $3, $4)`
	UpdateStock  = `UPDATE stock SET sold = sold + $2 WHERE sku = $1`
)

// ErrQuantity is how a failing task fails.
var ErrQuantity = errors.New("quantity is below 1")

// Order is a task's payload.
type Order struct {
	ID       string `json:"order_id"`
	SKU      string `json:"sku"`
	Quantity int64  `json:"quantity"`
	Cents    int64  `json:"cents"`
}

// Check refuses an order that cannot be placed.
func (o Order) Check() error {
	if o.Quantity < 1 {
		return ErrQuantity
	}
	return nil
}

// Placed is an event's payload.
type Placed struct {
	ID string `json:"order_id"`
}
