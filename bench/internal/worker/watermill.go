package worker

import (
	"context"
	"encoding/json"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/bench/internal/job"
)

const forwarderTopic = "outbox"

// watermill publishes to Watermill's SQL outbox in the handler's transaction,
// and its forwarder moves the events to NATS. Watermill leaves idempotency to
// the handler, and its Deduplicator is outside the transaction, so the inbox is
// the baseline's.
func (p *process) watermill(ctx context.Context) error {
	if _, err := p.pool.Exec(ctx, createInbox); err != nil {
		return err
	}
	log := watermill.NewSlogLogger(p.log)
	schema := wmsql.DefaultPostgreSQLSchema{SubscribeBatchSize: relayBatch}
	outbox, err := wmsql.NewSubscriber(wmsql.BeginnerFromPgx(p.pool), wmsql.SubscriberConfig{
		SchemaAdapter:  schema,
		OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{},
		// The default of a second would be a large part of a run.
		PollInterval: 10 * time.Millisecond,
	}, log)
	if err != nil {
		return err
	}
	if err := outbox.SubscribeInitialize(forwarderTopic); err != nil {
		return err
	}
	url := p.js.Conn().ConnectedUrl()
	events, err := wmnats.NewPublisher(wmnats.PublisherConfig{URL: url, JetStream: wmnats.JetStreamConfig{TrackMsgId: true}}, log)
	if err != nil {
		return err
	}
	tasks, err := wmnats.NewSubscriber(wmnats.SubscriberConfig{
		URL: url, QueueGroupPrefix: durable, SubscribersCount: p.Concurrency,
		JetStream: wmnats.JetStreamConfig{
			DurablePrefix: durable, AckAsync: true,
			SubscribeOptions: []nats.SubOpt{nats.DeliverAll(), nats.AckExplicit(), nats.ManualAck()},
		},
	}, log)
	if err != nil {
		return err
	}
	router, err := message.NewRouter(message.RouterConfig{}, log)
	if err != nil {
		return err
	}
	if _, err := forwarder.NewForwarder(outbox, events, log, forwarder.Config{ForwarderTopic: forwarderTopic, Router: router}); err != nil {
		return err
	}
	router.AddConsumerHandler(durable, job.TaskSubject, tasks, func(msg *message.Message) error {
		var order job.Order
		if err := json.Unmarshal(msg.Payload, &order); err != nil {
			return err
		}
		return p.once(ctx, msg.Metadata.Get(job.KeyHeader), order, func(tx pgx.Tx, event []byte) error {
			inTx, err := wmsql.NewPublisher(wmsql.TxFromPgx(tx), wmsql.PublisherConfig{SchemaAdapter: schema}, log)
			if err != nil {
				return err
			}
			return forwarder.NewPublisher(inTx, forwarder.PublisherConfig{ForwarderTopic: forwarderTopic}).
				Publish(job.EventSubject, message.NewMessage(watermill.NewUUID(), event))
		})
	})
	return router.Run(ctx)
}
