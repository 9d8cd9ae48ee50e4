package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/bench/internal/job"
)

// A tally is what a worker left behind, warm-up included.
type tally struct {
	rows, distinctRows     int
	events, distinctEvents int
	sold                   int // the sum over the hot rows
	parked                 int // tasks that Semel has set aside
}

// expected is the only tally that a contender may leave after a load.
func expected(c *contender, sent load) tally {
	want := tally{events: sent.orders, distinctEvents: sent.orders}
	if c.unprotected {
		want.events += sent.duplicates
	}
	if !c.noRows {
		want.rows, want.distinctRows = want.events, want.distinctEvents
	}
	if c.Hot {
		want.sold = sent.orders
	}
	if c.isSemel() {
		want.parked = sent.failing + sent.parked
	}
	return want
}

func (got tally) check(c *contender, sent load) error {
	if want := expected(c, sent); got != want {
		return fmt.Errorf("wrong count: got %+v, want %+v", got, want)
	}
	return nil
}

func (t *trial) count(ctx context.Context) (tally, error) {
	var got tally
	err := t.db.QueryRow(ctx, `SELECT count(*), count(DISTINCT order_id), (SELECT sum(sold) FROM stock) FROM orders`).
		Scan(&got.rows, &got.distinctRows, &got.sold)
	if err != nil {
		return got, err
	}
	if t.isSemel() {
		if err := t.db.QueryRow(ctx, `SELECT count(*) FROM semel.task_pending WHERE state <> 'queued'`).Scan(&got.parked); err != nil {
			return got, err
		}
	}
	seen := map[string]struct{}{}
	err = t.readEvents(ctx, func(orderID string, _ time.Time) {
		got.events++
		seen[orderID] = struct{}{}
	})
	got.distinctEvents = len(seen)
	return got, err
}

// readEvents visits every event, with the time at which its stream stored it.
func (t *trial) readEvents(ctx context.Context, visit func(orderID string, stored time.Time)) error {
	info, err := t.events.Info(ctx)
	if err != nil {
		return err
	}
	reader, err := t.events.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return err
	}
	msgs, err := reader.Messages(jetstream.PullMaxMessages(4096))
	if err != nil {
		return err
	}
	defer msgs.Stop()
	for range info.State.Msgs {
		msg, err := msgs.Next(jetstream.NextContext(ctx))
		if err != nil {
			return err
		}
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		var event job.Placed
		if err := json.Unmarshal(msg.Data(), &event); err != nil || msg.Subject() != job.EventSubject {
			return fmt.Errorf("unexpected event %q on %q", msg.Data(), msg.Subject())
		}
		visit(event.ID, meta.Timestamp)
	}
	return nil
}
