package outbox_test

import (
	"context"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/outbox"
)

func Example() {
	pool, js, stop := relaytest.Example() // Throwaway servers, migrated, with a stream for events.>.
	defer stop()
	box, err := outbox.New(outbox.Config{Name: "shop"})
	if err != nil {
		log.Panic(err)
	}
	relay, err := outbox.NewRelay(outbox.RelayConfig{Pool: pool, JetStream: js})
	if err != nil {
		log.Panic(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := relay.Run(ctx); err != nil {
			log.Panic(err)
		}
	})
	defer running.Wait()
	defer cancel()

	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		// The order itself is written here too.
		return box.Enqueue(ctx, tx, "events.orders.placed", "placed-o1", map[string]string{"order_id": "o1"}, outbox.OrderingKey("o1"))
	})
	if err != nil {
		log.Panic(err)
	}
	relay.Wake()

	reader, err := js.CreateConsumer(ctx, "EVENTS", jetstream.ConsumerConfig{Durable: "reader"})
	if err != nil {
		log.Panic(err)
	}
	msg, err := reader.Next(jetstream.FetchMaxWait(time.Minute))
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(msg.Subject(), msg.Headers().Get("Idempotency-Key"), string(msg.Data()))
	// Output: events.orders.placed placed-o1 {"order_id":"o1"}
}
