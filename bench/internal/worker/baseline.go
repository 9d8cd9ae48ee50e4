package worker

import (
	"context"
	"encoding/json"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/bench/internal/job"
)

const (
	createInbox  = `CREATE TABLE inbox (key text PRIMARY KEY, created_at timestamptz NOT NULL DEFAULT now())`
	createOutbox = `CREATE TABLE outbox (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, subject text NOT NULL, payload bytea NOT NULL)`
	takeOutbox   = `DELETE FROM outbox
		WHERE id = ANY (ARRAY(SELECT id FROM outbox ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED))
		RETURNING id, subject, payload`

	relayBatch = 500
	// relayPoll is for rows that another copy of the worker left behind.
	relayPoll = time.Second
)

// baseline is the inbox and outbox that a careful team writes with plain pgx: a
// transaction per task, and a relay that is woken in process and pipelines a
// batch of publishes.
func (p *process) baseline(ctx context.Context) error {
	return p.withOutbox(ctx, func(ctx context.Context, d delivery) error {
		return p.once(ctx, d.key, d.order, func(tx pgx.Tx, event []byte) error {
			_, err := tx.Exec(ctx, `INSERT INTO outbox (subject, payload) VALUES ($1, $2)`, job.EventSubject, event)
			return err
		})
	})
}

// withOutbox makes the inbox and the outbox, and relays what commit writes to the latter.
func (p *process) withOutbox(ctx context.Context, commit func(context.Context, delivery) error) error {
	if _, err := p.pool.Exec(ctx, createInbox+";"+createOutbox); err != nil {
		return err
	}
	wake := make(chan struct{}, 1)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return p.relay(ctx, wake) })
	group.Go(func() error {
		return p.each(ctx, func(ctx context.Context, d delivery) error {
			err := commit(ctx, d)
			select {
			case wake <- struct{}{}:
			default:
			}
			return err
		})
	})
	return group.Wait()
}

// once commits the key, the event and the business write together, unless the
// inbox has the key. The business write is last, so that a hot row is locked
// for as short a time as it can be.
func (p *process) once(ctx context.Context, key string, order job.Order, enqueue func(pgx.Tx, []byte) error) error {
	event, err := json.Marshal(job.Placed{ID: order.ID})
	if err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, p.pool, func(tx pgx.Tx) error {
		claimed, err := tx.Exec(ctx, `INSERT INTO inbox (key) VALUES ($1) ON CONFLICT DO NOTHING`, key)
		if err != nil || claimed.RowsAffected() == 0 {
			return err
		}
		if err := enqueue(tx, event); err != nil {
			return err
		}
		return p.place(ctx, tx, order)
	})
}

func (p *process) relay(ctx context.Context, wake <-chan struct{}) error {
	for {
		sent, err := p.relayOnce(ctx)
		if err != nil {
			return err
		}
		if sent == relayBatch {
			continue
		}
		select {
		case <-wake:
		case <-time.After(relayPoll):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// relayOnce commits the removal of a batch only after the stream has stored all of it.
func (p *process) relayOnce(ctx context.Context) (int, error) {
	var acks []jetstream.PubAckFuture
	err := pgx.BeginFunc(ctx, p.pool, func(tx pgx.Tx) error {
		rows, err := tx.Query(ctx, takeOutbox, relayBatch)
		if err != nil {
			return err
		}
		acks, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (jetstream.PubAckFuture, error) {
			var (
				id      int64
				subject string
				payload []byte
			)
			if err := row.Scan(&id, &subject, &payload); err != nil {
				return nil, err
			}
			return p.js.PublishAsync(subject, payload, jetstream.WithMsgID(strconv.FormatInt(id, 10)))
		})
		if err != nil {
			return err
		}
		for _, ack := range acks {
			select {
			case <-ack.Ok():
			case err := <-ack.Err():
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	})
	return len(acks), err
}
