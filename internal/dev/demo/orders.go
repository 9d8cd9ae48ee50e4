package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
)

const (
	orders       = "orders"
	placeSubject = "tasks.orders.place"
	ordersTable  = `CREATE TABLE orders (side text NOT NULL, order_id text NOT NULL, quantity integer NOT NULL)`
	insertOrder  = `INSERT INTO orders VALUES ($1, $2, $3)`

	// resendEvery is how often the producer sends an order twice.
	resendEvery = 20
	// orderWork stands for what a real handler does before it writes.
	orderWork = 25 * time.Millisecond
)

type order struct {
	ID       string `json:"order_id"`
	Quantity int    `json:"quantity"`
}

func orderID(i int) string        { return fmt.Sprintf("order-%d", i+1) }
func placedSubject(s side) string { return "events.orders.placed." + s.String() }

func (d *demo) ordersAct() act {
	return act{
		name:  orders,
		title: "Act 1: duplicates and crashes",
		story: fmt.Sprintf("Each of %d orders should become one row and one event. The producer sends\n"+
			"%d of them twice, and worker processes get SIGKILL at random.", d.Orders, d.Orders/resendEvery),
		sides: [2]string{"ack after write", "Semel"},
		tasks: d.Orders, kills: 10,
		send: d.sendOrders, count: d.countOrders,
		done: func(ctx context.Context, s side) (n int, err error) {
			err = d.pool.QueryRow(ctx, `SELECT count(DISTINCT order_id COLLATE "C") FROM orders WHERE side = $1`, s.String()).Scan(&n)
			return n, err
		},
	}
}

func (d *demo) sendOrders(ctx context.Context) error {
	for i := range d.Orders {
		sends := 1
		if (i+1)%resendEvery == 0 {
			sends = 2
		}
		for range sends {
			if err := consumer.Submit(ctx, d.js, placeSubject, orderID(i), order{ID: orderID(i), Quantity: 1}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *shift) placePlainly(ctx context.Context, payload []byte) error {
	var o order
	if err := json.Unmarshal(payload, &o); err != nil {
		return err
	}
	time.Sleep(orderWork)
	if _, err := s.pool.Exec(ctx, insertOrder, plain.String(), o.ID, o.Quantity); err != nil {
		return err
	}
	_, err := s.js.Publish(ctx, placedSubject(plain), payload)
	return err
}

func (s *shift) placeWithSemel(ctx context.Context) error {
	w, err := s.newWorker()
	if err != nil {
		return err
	}
	consumer.Handle(w, placeSubject, func(ctx context.Context, tx pgx.Tx, task *consumer.Task[order]) (order, error) {
		o := task.Data
		if o.Quantity < 1 {
			return o, semel.Permanent(errors.New("the quantity must be at least 1"))
		}
		time.Sleep(orderWork)
		task.Emit("placed", placedSubject(withSemel), o)
		_, err := tx.Exec(ctx, insertOrder, withSemel.String(), o.ID, o.Quantity)
		return o, err
	})
	return w.Run(ctx)
}

// countOrders reads the business table and the stream, and nothing of Semel's.
func (d *demo) countOrders(ctx context.Context) ([]result, error) {
	events, err := d.readEvents(ctx)
	if err != nil {
		return nil, fmt.Errorf("count the events: %w", err)
	}
	results := []result{{what: "rows in Postgres"}, {what: "events in the stream"}}
	for _, s := range []side{plain, withSemel} {
		found := map[string]int{}
		var id string
		rows, _ := d.pool.Query(ctx, `SELECT order_id FROM orders WHERE side = $1`, s.String())
		if _, err := pgx.ForEachRow(rows, []any{&id}, func() error { found[id]++; return nil }); err != nil {
			return nil, fmt.Errorf("count the rows: %w", err)
		}
		results[0].tallies[s] = newTally(found, d.Orders, orderID)
		results[1].tallies[s] = newTally(events[placedSubject(s)], d.Orders, orderID)
	}
	return results, nil
}

// readEvents counts the events by subject and order.
func (d *demo) readEvents(ctx context.Context) (map[string]map[string]int, error) {
	stream, err := d.js.Stream(ctx, eventsStream)
	if err != nil {
		return nil, err
	}
	reader, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, err
	}
	messages, err := reader.Messages()
	if err != nil {
		return nil, err
	}
	defer messages.Stop()
	events := map[string]map[string]int{}
	for range stream.CachedInfo().State.Msgs {
		msg, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return nil, err
		}
		var o order
		if err := json.Unmarshal(msg.Data(), &o); err != nil {
			return nil, err
		}
		if events[msg.Subject()] == nil {
			events[msg.Subject()] = map[string]int{}
		}
		events[msg.Subject()][o.ID]++
	}
	return events, nil
}
