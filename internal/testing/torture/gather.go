package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
)

// row is a row of any business table. The columns that its table lacks are 0.
type row struct {
	Table                      string
	N                          int
	Nonce, Charge, Cents, Mail int64
}

// message is an event or a handoff in a stream.
type message struct {
	event
	subject, key string
	stored       time.Time
}

// evidence is all that the checker knows. None of it comes from Semel's tables.
type evidence struct {
	rows     []row
	messages []message
	log      []entry
	// sent and posted are the numbers of the ordered tasks, as their stream and their table have them.
	sent, posted []int
	// thaws is when frozen workers went on.
	thaws []time.Time
}

func (r *rig) gather(ctx context.Context) (evidence, error) {
	r.provider.mu.Lock()
	seen := evidence{log: r.provider.log, thaws: r.thaws}
	r.provider.mu.Unlock()
	reading, ctx := errgroup.WithContext(ctx)
	reading.Go(func() (err error) {
		rows, _ := r.pool.Query(ctx, `SELECT 'orders', n, nonce, 0::bigint, 0::bigint, 0::bigint FROM orders
			UNION ALL SELECT 'postings', n, nonce, 0, 0, 0 FROM postings
			UNION ALL SELECT 'trips', n, nonce, charge, cents, 0 FROM trips
			UNION ALL SELECT 'notices', n, 0, charge, 0, mail FROM notices`)
		seen.rows, err = pgx.CollectRows(rows, pgx.RowToStructByPos[row])
		return err
	})
	reading.Go(func() (err error) {
		for stream, subject := range map[string]string{tasksStream: notifySubject, eventsStream: "events.done", briefStream: "brief.done"} {
			if seen.messages, err = r.read(ctx, stream, subject, seen.messages); err != nil {
				return fmt.Errorf("read stream %s: %w", stream, err)
			}
		}
		return nil
	})
	reading.Go(func() (err error) {
		seen.sent, seen.posted, err = r.gatherOrder(ctx)
		return err
	})
	err := reading.Wait()
	return seen, err
}

// read appends a subject's messages, as many as the stream's leader counts.
func (r *rig) read(ctx context.Context, name, subject string, messages []message) ([]message, error) {
	stream, err := r.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(subject))
	if err != nil {
		return nil, err
	}
	reader, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{FilterSubjects: []string{subject}})
	if err != nil {
		return nil, err
	}
	iterator, err := reader.Messages(jetstream.PullMaxMessages(5000))
	if err != nil {
		return nil, err
	}
	defer iterator.Stop()
	var count uint64
	for _, n := range info.State.Subjects {
		count += n
	}
	for range count {
		raw, err := iterator.Next(jetstream.NextMaxWait(patience))
		if err != nil {
			return nil, err
		}
		meta, err := raw.Metadata()
		if err != nil {
			return nil, err
		}
		m := message{subject: subject, key: raw.Headers().Get(semel.HeaderKey), stored: meta.Timestamp}
		if err := json.Unmarshal(raw.Data(), &m.event); err != nil {
			return nil, err
		}
		messages = append(messages, m)
	}
	return messages, nil
}
