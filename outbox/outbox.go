// Package outbox publishes messages exactly once, if and only if the Postgres
// transaction that made them commits.
//
// An [Outbox] writes a message in any transaction, and a [Relay] moves it to
// its JetStream stream. A consumer.Worker has both built in, so this package is
// for code that is not a task handler, and for the [Option] values.
package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Config configures an [Outbox].
type Config struct {
	// Name is the sender. It is required, and goes into the keys and hops that
	// Emit and Handoff derive, so changing it changes those.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string
	// MaxPayload is the NATS server's max_payload. The default is the server's
	// own, 1 MiB. A larger message is refused before it can commit.
	MaxPayload int
}

// Outbox writes outgoing messages. It is safe for concurrent use.
//
// A payload is encoded as JSON, unless it is a []byte, and is refused if JSON would
// lose a part of it. An error that is about the message is [semel.Permanent], and
// leaves the transaction usable. A transaction with a message in it waits for the disk
// when it commits, even where synchronous_commit is off.
type Outbox struct {
	name       string
	maxPayload int
	db         *pg.DB
}

// New returns an Outbox.
func New(cfg Config) (*Outbox, error) {
	if err := text.CheckName("Config.Name", cfg.Name); err != nil {
		return nil, err
	}
	if cfg.MaxPayload < 0 {
		return nil, errors.New("semel: Config.MaxPayload is negative")
	}
	db, err := schema.Open(nil, cfg.Schema)
	if err != nil {
		return nil, err
	}
	return &Outbox{name: cfg.Name, maxPayload: cmp.Or(cfg.MaxPayload, message.DefaultMaxPayload), db: db}, nil
}

// Enqueue writes a message with a key of your choice, in the scope of ctx. If
// ctx carries a key, that becomes the message's parent.
func (o *Outbox) Enqueue(ctx context.Context, tx pgx.Tx, subject, key string, payload any, options ...Option) error {
	id := semel.FromContext(ctx).Child(o.name, "")
	id.Key = key
	return o.write(ctx, tx, id, subject, payload, options)
}

// Emit writes a message that starts a child of the operation in ctx, and
// returns the child's key. The key is derived from name, so each message of one
// operation needs its own: the receiver takes a second with the same name for a
// duplicate or a conflict.
func (o *Outbox) Emit(ctx context.Context, tx pgx.Tx, name, subject string, payload any, options ...Option) (key string, err error) {
	return o.derive(ctx, tx, semel.Identity.Child, name, subject, payload, options)
}

// Handoff writes a message that passes the operation in ctx to another agent.
// It keeps the key, and derives the hop from name.
func (o *Outbox) Handoff(ctx context.Context, tx pgx.Tx, name, subject string, payload any, options ...Option) error {
	_, err := o.derive(ctx, tx, semel.Identity.Handoff, name, subject, payload, options)
	return err
}

func (o *Outbox) derive(ctx context.Context, tx pgx.Tx, next func(semel.Identity, string, string) semel.Identity,
	name, subject string, payload any, options []Option,
) (string, error) {
	from := semel.FromContext(ctx)
	if err := from.Validate(); err != nil {
		return "", semel.Permanent(fmt.Errorf("semel: message %q needs a context from semel.WithKey: %w", name, err))
	}
	if err := text.CheckName("the message's name", name); err != nil {
		return "", semel.Permanent(err)
	}
	id := next(from, o.name, name)
	if err := o.write(ctx, tx, id, subject, payload, options); err != nil {
		return "", err
	}
	return id.Key, nil
}

func (o *Outbox) write(ctx context.Context, tx pgx.Tx, id semel.Identity, subject string, payload any, options []Option) error {
	data, err := canon.Codec{}.Marshal(payload)
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: encode a message: %w", err))
	}
	var opts Options
	for _, option := range options {
		option(&opts)
	}
	row, err := message.Compose(ctx, o.name, id, message.Draft{
		Subject: subject, Payload: data, Header: opts.Header, Delay: opts.Delay, OrderingKey: opts.OrderingKey,
	}, o.maxPayload)
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: enqueue a message: %w", err))
	}
	b := o.db.NewBatch()
	message.Enqueue(b, []*message.Outgoing{row})
	if err := b.SendAsGuest(ctx, tx); err != nil {
		return fmt.Errorf("semel: enqueue the message with key %q: %w", id.Key, err)
	}
	o.db.ExpectWork()
	return nil
}
