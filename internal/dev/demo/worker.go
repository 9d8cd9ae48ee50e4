package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/demo/provider"
)

// The settings that both sides share.
const (
	concurrency = 4
	lease       = 2 * time.Second
	retryDelay  = 100 * time.Millisecond
)

// job tells a worker process what to be.
type job struct {
	Act                  string
	Side                 side
	DatabaseURL, NATSURL string
	Provider             provider.Client
}

// shift is a job with its connections.
type shift struct {
	job
	pool *pgxpool.Pool
	js   jetstream.JetStream
}

// Work is a worker process. It reads its job from in.
func Work(ctx context.Context, in io.Reader) (err error) {
	var s shift
	if err := json.NewDecoder(in).Decode(&s.job); err != nil || s.DatabaseURL == "" || s.NATSURL == "" {
		return errors.New("only the demo starts this command")
	}
	if s.pool, s.js, err = s.connect(ctx); err != nil {
		return err
	}
	defer s.pool.Close()
	defer s.js.Conn().Close()
	switch {
	case s.Act == orders && s.Side == plain:
		return s.consumePlainly(ctx, placeSubject, s.placePlainly)
	case s.Act == orders:
		return s.placeWithSemel(ctx)
	case s.Side == plain:
		return s.consumePlainly(ctx, chargeSubject, s.chargePlainly)
	}
	return s.chargeWithSemel(ctx)
}

func (s *shift) newWorker(effects ...effect.Declared) (*consumer.Worker, error) {
	return consumer.New(consumer.Config{
		Pool: s.pool, JetStream: s.js, Stream: tasksStream, Name: s.Act, Schema: schema, Effects: effects,
		Concurrency: concurrency, Lease: lease, MaxAttempts: 25, MinBackoff: retryDelay, MaxBackoff: time.Second,
	})
}

// consumePlainly is the usual loop: ack after the work, and retry on any error.
func (s *shift) consumePlainly(ctx context.Context, subject string, handle func(context.Context, []byte) error) error {
	c, err := s.js.CreateOrUpdateConsumer(ctx, tasksStream, jetstream.ConsumerConfig{
		Durable: durable(s.Act, plain), FilterSubject: subject, AckPolicy: jetstream.AckExplicitPolicy, AckWait: lease,
	})
	if err != nil {
		return fmt.Errorf("create the durable: %w", err)
	}
	group, ctx := errgroup.WithContext(ctx)
	for range concurrency {
		group.Go(func() error {
			for ctx.Err() == nil {
				msg, err := c.Next(jetstream.FetchMaxWait(time.Second))
				switch {
				case errors.Is(err, nats.ErrTimeout):
					continue
				case err != nil:
				case handle(ctx, msg.Data()) != nil:
					err = msg.NakWithDelay(retryDelay)
				default:
					err = msg.Ack()
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
