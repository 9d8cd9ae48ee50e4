package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

func insertID(ctx context.Context, tx pgx.Tx, o *order) error {
	return failure(tx.Exec(ctx, `INSERT INTO public.orders (id) VALUES ($1)`, o.ID))
}

// inTx makes an operation of one that needs a transaction.
func (r *rig) inTx(work func(context.Context, pgx.Tx, *order) error) operation {
	return func(ctx context.Context, o *order) error {
		return pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error { return work(ctx, tx, o) })
	}
}

func (r *rig) inboxRows(context.Context) ([]row, error) {
	inbox, err := dedupe.New(dedupe.Config{Pool: r.pool, Name: "inbox"})
	do := func(ctx context.Context, o *order) error {
		return o.check(dedupe.Do(ctx, inbox, dedupe.FingerprintOf("order", o.json), func(ctx context.Context, tx pgx.Tx) (document, error) {
			return o.document, insertID(ctx, tx, o)
		}))
	}
	var untyped map[string]any
	const write = "A transaction that inserts an id"
	bare := r.inTx(insertID)
	return []row{
		{name: "`dedupe.Do`, with the payload as request and result", bareName: write, bare: bare, timed: do},
		{name: "`dedupe.Do`, a duplicate", bareName: write, bare: bare, prepare: do, timed: do},
		{
			name: "`dedupe.Do`, with a `map[string]any` as result", bareName: write, bare: bare,
			prepare: func(_ context.Context, o *order) error { return json.Unmarshal(o.json, &untyped) },
			timed: func(ctx context.Context, o *order) error {
				return failure(dedupe.Do(ctx, inbox, dedupe.FingerprintOf("order", o.json), func(ctx context.Context, tx pgx.Tx) (map[string]any, error) {
					return untyped, insertID(ctx, tx, o)
				}))
			},
		},
		{name: "`Inbox.Claim`", bareName: write, bare: bare, timed: r.inTx(func(ctx context.Context, tx pgx.Tx, o *order) error {
			return errors.Join(failure(inbox.Claim(ctx, tx, dedupe.FingerprintOf("order", o.json))), insertID(ctx, tx, o))
		})},
		{name: "`effect.Transact`", bareName: write, bare: bare, timed: func(ctx context.Context, o *order) error {
			return o.check(effect.Transact(r.ledger.Context(ctx), "write", func(ctx context.Context, tx pgx.Tx) (document, error) {
				return o.document, insertID(ctx, tx, o)
			}))
		}},
	}, err
}

func (r *rig) submitAndWait(ctx context.Context, o *order) error {
	return o.check(consumer.SubmitAndWait[document](ctx, r.js, "tasks.echo", o.ID, o.document))
}

func (r *rig) messageRows(ctx context.Context) ([]row, error) {
	conn := r.js.Conn()
	box, boxErr := outbox.New(outbox.Config{Name: "shop"})
	reader, readerErr := r.js.CreateConsumer(ctx, "EVENTS", jetstream.ConsumerConfig{Name: "reader", Durable: "reader", FilterSubject: "events.read", AckPolicy: jetstream.AckNonePolicy})
	_, echoErr := conn.Subscribe("echo", func(m *nats.Msg) {
		var d document
		_ = json.Unmarshal(m.Data, &d) // The caller checks the answer.
		answer, _ := json.Marshal(d)
		_ = m.Respond(answer)
	})
	publish := func(ctx context.Context, o *order) error {
		data, _ := json.Marshal(o.document) // It always encodes.
		return failure(r.js.Publish(ctx, "events.unread", data))
	}
	untilStored := func(enqueue func(context.Context, pgx.Tx, *order) error) operation {
		return func(ctx context.Context, o *order) error {
			if err := r.inTx(enqueue)(ctx, o); err != nil {
				return err
			}
			return failure(reader.Next(jetstream.FetchContext(ctx)))
		}
	}
	const publishing = "A publish to the stream"
	return []row{
		{name: "`Submit`", bareName: publishing, bare: publish, timed: func(ctx context.Context, o *order) error {
			return consumer.Submit(ctx, r.js, "events.unread", o.ID, o.document)
		}},
		{name: "`SubmitAndWait`", bareName: "A NATS request and reply", timed: r.submitAndWait, bare: func(ctx context.Context, o *order) error {
			data, _ := json.Marshal(o.document)
			reply, err := conn.RequestWithContext(ctx, "echo", data)
			if err != nil {
				return err
			}
			return o.checkJSON(reply.Data)
		}},
		{
			name: "`Enqueue` until stored, by an idle relay in its process", bareName: publishing, bare: publish, idle: true,
			timed: untilStored(func(ctx context.Context, tx pgx.Tx, o *order) error {
				return box.Enqueue(ctx, tx, "events.read", o.ID, o.document)
			}),
		},
		{
			name: "`semel.enqueue` until stored, by an idle relay anywhere", bareName: publishing, bare: publish, idle: true,
			timed: untilStored(func(ctx context.Context, tx pgx.Tx, o *order) error {
				return failure(tx.Exec(ctx, `SELECT semel.enqueue('events.read', $1, $2)`, o.ID, string(o.json)))
			}),
		},
	}, errors.Join(boxErr, readerErr, echoErr)
}

func (r *rig) taskRows(context.Context) ([]row, error) {
	client, err := tasks.New(tasks.Config{Pool: r.pool})
	const inserting = "An insert of the payload"
	insert := func(ctx context.Context, o *order) error {
		data, _ := json.Marshal(o.document) // It always encodes.
		return failure(r.pool.Exec(ctx, `INSERT INTO public.orders VALUES ($1, $2)`, o.ID, data))
	}
	return []row{
		{name: "`Signal`", bareName: inserting, bare: insert, timed: func(ctx context.Context, o *order) error {
			return failure(client.Signal(ctx, nil, o.ID, "approval", o.document))
		}},
		{name: "`Send`", bareName: inserting, bare: insert, timed: func(ctx context.Context, o *order) error {
			return failure(client.Send(ctx, nil, o.ID, "chat", "1", o.document))
		}},
		{name: "`Cancel`", bareName: "A transaction that inserts an id", bare: r.inTx(insertID), timed: func(ctx context.Context, o *order) error {
			return failure(client.Cancel(ctx, nil, o.ID, "not wanted"))
		}},
		{
			name: "`State`, with its result", bareName: "A select of the payload",
			prepare: func(ctx context.Context, o *order) error { return errors.Join(insert(ctx, o), r.submitAndWait(ctx, o)) },
			timed:   func(ctx context.Context, o *order) error { return failure(client.State(ctx, o.ID)) },
			bare: func(ctx context.Context, o *order) error {
				return r.pool.QueryRow(ctx, `SELECT body FROM public.orders WHERE id = $1`, o.ID).Scan(new([]byte))
			},
		},
	}, err
}
