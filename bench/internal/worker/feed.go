package worker

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/bench/internal/job"
)

const (
	durable = "orders"
	// Both are wide enough that the feed is never what a contender waits for.
	prefetch      = 512
	maxAckPending = 4096
)

// delivery is a decoded task.
type delivery struct {
	msg   jetstream.Msg
	key   string
	order job.Order
}

// feed runs n copies of drain on one channel of deliveries, until ctx ends or one fails.
func (p *process) feed(ctx context.Context, n int, drain func(context.Context, <-chan delivery) error) error {
	consumer, err := p.js.CreateOrUpdateConsumer(ctx, job.TaskStream, jetstream.ConsumerConfig{
		Durable: durable, FilterSubject: job.TaskSubject, MaxAckPending: maxAckPending,
	})
	if err != nil {
		return err
	}
	msgs, err := consumer.Messages(jetstream.PullMaxMessages(prefetch))
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, msgs.Stop)
	deliveries := make(chan delivery, prefetch)
	for range n {
		group.Go(func() error { return drain(ctx, deliveries) })
	}
	group.Go(func() error {
		defer close(deliveries)
		for {
			// Next asks for no more while its last request is still being sent, and can
			// then wait for messages that nobody has asked for. A new call asks.
			msg, err := msgs.Next(jetstream.NextMaxWait(20 * time.Millisecond))
			if errors.Is(err, nats.ErrTimeout) {
				continue
			} else if err != nil {
				return errors.Join(err, ctx.Err())
			}
			d := delivery{msg: msg, key: msg.Headers().Get(job.KeyHeader)}
			if err := json.Unmarshal(msg.Data(), &d.order); err != nil {
				return err
			}
			select {
			case deliveries <- d:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	})
	return group.Wait()
}

// each handles deliveries concurrently, and acks each once it is handled.
func (p *process) each(ctx context.Context, handle func(context.Context, delivery) error) error {
	return p.feed(ctx, p.Concurrency, func(ctx context.Context, deliveries <-chan delivery) error {
		for d := range deliveries {
			err := handle(ctx, d)
			switch {
			case err == nil:
				err = d.msg.Ack()
			case errors.Is(err, job.ErrQuantity):
				err = d.msg.Term()
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
