package main

import (
	"cmp"
	"context"
	"encoding/json"
	"math/rand/v2"
	"strconv"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel"
	"github.com/semel/semel/bench/internal/job"
)

// A load is a number of tasks to send.
type load struct {
	orders     int // distinct, and bound to succeed
	duplicates int // second copies of those
	failing    int // further orders, bound to fail
	scopes     int // that the orders are spread over, if any
	others     int // tasks that are not orders, and have no row or event
	parked     int // rows that those leave in Semel's pending table

	// account is the ordering key of all the tasks, if they are not spread over the contender's.
	account string
}

// backlogOf is the standard load: distinct orders and 10% duplicates.
func backlogOf(orders int) load {
	return load{orders: orders, duplicates: orders / 10}
}

func (l load) plus(m load) load {
	return load{
		orders: l.orders + m.orders, duplicates: l.duplicates + m.duplicates, failing: l.failing + m.failing,
		others: l.others + m.others, parked: l.parked + m.parked,
	}
}

func (l load) tasks() int { return l.orders + l.duplicates + l.failing + l.others }

// taskMessage makes the message for the order with this number.
func taskMessage(number int, key uuid.UUID, fails bool) (*nats.Msg, error) {
	// The product comes from the key: it is random, and the same in a duplicate.
	order := job.Order{ID: orderID(number), SKU: sku(int(key.ID() % job.SKUs)), Quantity: 1, Cents: 100}
	if fails {
		order.Quantity = 0
	}
	data, err := json.Marshal(order)
	return &nats.Msg{Subject: job.TaskSubject, Header: nats.Header{job.KeyHeader: {key.String()}}, Data: data}, err
}

func orderID(number int) string { return "o" + strconv.Itoa(number) }

func sku(number int) string { return "sku-" + strconv.Itoa(number) }

// send stores a load in the task stream, in random order.
func (t *trial) send(ctx context.Context, l load) error {
	const window = 2000 // half of what the client lets be in flight

	keys := make([]uuid.UUID, l.orders+l.failing+l.others)
	sequence := make([]int, 0, l.tasks())
	for i := range keys {
		keys[i] = uuid.New()
		sequence = append(sequence, i)
	}
	for i := range l.duplicates {
		sequence = append(sequence, i%l.orders)
	}
	rand.Shuffle(len(sequence), func(i, j int) { sequence[i], sequence[j] = sequence[j], sequence[i] })

	for n, i := range sequence {
		msg, err := taskMessage(t.sent.tasks()+i, keys[i], i >= l.orders)
		if err != nil {
			return err
		}
		if t.Accounts > 0 {
			msg.Header.Set(job.AccountHeader, cmp.Or(l.account, strconv.Itoa(i%t.Accounts)))
		}
		if l.scopes > 0 {
			msg.Header.Set(semel.HeaderScope, strconv.Itoa(i%l.scopes))
		}
		if _, err := t.js.PublishMsgAsync(msg); err != nil {
			return err
		}
		if (n+1)%window == 0 || n+1 == len(sequence) {
			select {
			case <-t.js.PublishAsyncComplete():
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
	t.sent = t.sent.plus(l)
	return nil
}
