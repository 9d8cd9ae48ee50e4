// Package tasks reaches a task from outside, by its key: it signals it, sends it
// messages, cancels it, and says how it stands.
//
// Signal, Send and Cancel can share a transaction of yours, such as a handler's. They
// then take effect if and when it commits. The scope is that of the context; see
// [semel.WithScope].
package tasks

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

const (
	maxPayload = 1 << 20
	// patience bounds a call whose context has no earlier deadline.
	patience = 2 * time.Minute
)

// ErrBadSignal means that the name, id or payload of a signal or a message was refused. Nothing was
// sent, and the transaction is still usable.
var ErrBadSignal = errors.New("bad signal")

// Config configures a [Client].
type Config struct {
	// Pool is required.
	Pool *pgxpool.Pool
	// Schema holds the tables of the tasks' workers. The default is "semel".
	Schema string
}

// Client is safe for concurrent use.
type Client struct {
	db  *pg.DB
	hub *progress.Hub
	// stateReads keeps a crowd of readers from taking the whole pool.
	stateReads *semaphore.Weighted
}

// New returns a Client. It does not connect.
func New(cfg Config) (*Client, error) {
	if cfg.Pool == nil {
		return nil, errors.New("semel: Config.Pool is required")
	}
	db, err := schema.Open(cfg.Pool, cfg.Schema)
	if err != nil {
		return nil, err
	}
	return &Client{db: db, hub: progress.NewHub(db), stateReads: semaphore.NewWeighted(3)}, nil
}

// Status is what became of a signal, a message or a cancel.
type Status string

const (
	// Stored means that it came before its wait, or before its task, which will get it.
	Stored Status = "stored"
	// Delivered means that the open wait gets the signal, or that the task will not commit.
	Delivered Status = "delivered"
	// Duplicate means that the same signal, message or cancel was sent before. The first stands.
	Duplicate Status = "duplicate"
	// Conflict means that the signal or message was sent before with another payload. The first
	// stands.
	Conflict Status = "conflict"
	// Late means that it has no effect: the wait has timed out, or the task has ended.
	Late Status = "late"
)

// Receipt is the answer to a signal, a message or a cancel. It holds once their transaction
// has committed.
type Receipt struct {
	Status Status `json:"receipt"`
	// HandedOn is set if a cancel has found the key between two hops. The earlier has
	// committed, and the next never runs in a worker of this schema.
	HandedOn bool `json:"handed_on,omitempty"`
	// Committed is set if a cancel has come too late for one consumer of the key, and in time for another.
	Committed bool `json:"committed,omitempty"`
	// WaitOpen is set if a signal has changed nothing, and yet a wait is open for its name. That
	// wait is another task's, and takes only a signal with a new id. See [Client.SignalWithID].
	WaitOpen bool `json:"wait_open,omitempty"`
}

// Signal gives the task with this key the signal of this name, for await.Signal to
// return. Only the first payload under a name counts. It is encoded as JSON, unless it
// is a []byte of JSON, and may be up to 1 MiB. With a nil tx, Signal commits by
// itself.
//
// At REPEATABLE READ or above, a transaction that began before the wait did gets
// Postgres's serialisation failure. Run it again, as after any other.
func (c *Client) Signal(ctx context.Context, tx pgx.Tx, key, name string, payload any) (Receipt, error) {
	return c.SignalWithID(ctx, tx, key, name, "", payload)
}

// SignalWithID is [Client.Signal] for a name that is asked for more than once under a key. A
// signal belongs to the wait that took it, so the task of another message or hop, or a later
// task under the key, takes only one with an id that is new. Let the id name the question that
// is answered, so that a retry or a second answer has the same. An empty id is none.
func (c *Client) SignalWithID(ctx context.Context, tx pgx.Tx, key, name, id string, payload any) (Receipt, error) {
	return c.give(ctx, tx, journal.ChannelSignal, key, name, id, payload)
}

func (c *Client) give(ctx context.Context, tx pgx.Tx, channel journal.Channel, key, name, id string, payload any) (Receipt, error) {
	value, canonical, err := encode(payload)
	if id != "" || channel == journal.ChannelMailbox {
		err = cmp.Or(text.CheckName("its id", id), err)
	}
	if err := cmp.Or(text.CheckName("its name", name), err); err != nil {
		return Receipt{}, badSignal(key, name, err)
	}
	return c.send(ctx, tx, key, "send to", func(ctx context.Context, g pg.Guest, scope string) (Receipt, error) {
		signal := &journal.Signal{Channel: channel, Scope: scope, Key: key, Name: name, ID: id}
		if err := journal.LockSignal(ctx, g, signal); err != nil {
			return Receipt{}, err
		}
		if !signal.Task.Arrived {
			if err := refuseForgottenScope(ctx, key, g.Send); err != nil {
				return Receipt{}, err
			}
		}
		status := statusOf(signal, canonical)
		given := status == Stored || status == Delivered
		if given && (signal.Unread >= maxUnread || signal.UnreadBytes+len(value) > maxUnreadBytes) {
			return Receipt{}, fmt.Errorf("%w: %q has %d unread messages of %d bytes", ErrMailboxFull, name, signal.Unread, signal.UnreadBytes)
		}
		if given {
			if err := canon.Fits(signal.Shape, value); err != nil {
				return Receipt{}, badSignal(key, name, err)
			}
		}
		receipt := Receipt{Status: status, WaitOpen: !given && signal.WaitOpen && !signal.Task.Over()}
		return receipt, journal.AnswerSignal(ctx, g, signal, value, journal.Receipt(status))
	})
}

// statusOf is the table of receipts.
func statusOf(s *journal.Signal, canonical []byte) Status {
	first, _ := canon.JSON(s.Value) // It was checked when it was sent.
	switch {
	case schema.IsErased(s.Value):
		return Late // Its task had ended, and nothing is left to compare the payload with.
	case s.State == journal.AnswerGiven && bytes.Equal(first, canonical):
		return Duplicate
	case s.State == journal.AnswerGiven:
		return Conflict
	case s.State == journal.AnswerClosed || s.TimedOut || s.Task.Over():
		return Late
	case s.Awaited:
		return Delivered
	}
	return Stored
}

func encode(payload any) (value, canonical []byte, err error) {
	value, err = canon.Codec{}.Marshal(payload)
	if err != nil {
		return nil, nil, err
	}
	if len(value) > maxPayload {
		return nil, nil, fmt.Errorf("its payload is %d bytes, and the limit is %d", len(value), maxPayload)
	}
	canonical, err = canon.JSON(value)
	if err != nil {
		return nil, nil, fmt.Errorf("its payload is not JSON: %w", err)
	}
	return canon.TrimBOM(value), canonical, nil
}

func badSignal(key, name string, err error) error {
	return semel.Permanent(fmt.Errorf("semel: %w %q for key %q: %w", ErrBadSignal, text.Clip(name, 40), text.Clip(key, 255), err))
}

// Cancel abandons the task with this key, and the children that it has started. After
// [Stored] or [Delivered] the task never commits: a call in flight is allowed to end,
// and then the task's effects are undone. That goes for every consumer and hop of the
// key, except those that have committed. With a nil tx, Cancel commits by itself.
//
// Cancel waits for a transaction in which the task is committing. A handler ends its
// own task with [semel.Abandon].
func (c *Client) Cancel(ctx context.Context, tx pgx.Tx, key, reason string) (Receipt, error) {
	own := func(key string) bool { return task.Commits(ctx, semel.FromContext(ctx).Scope, key) }
	if own(key) {
		return Receipt{}, semel.Permanent(fmt.Errorf("semel: the task with key %q cannot cancel itself; return semel.Abandon", key))
	}
	reason = text.Clip(cmp.Or(reason, "no reason was given"), schema.MaxError)
	return c.send(ctx, tx, key, "cancel", func(ctx context.Context, g pg.Guest, scope string) (Receipt, error) {
		if err := refuseForgottenScope(ctx, key, g.Send); err != nil {
			return Receipt{}, err
		}
		receipt, before, err := task.Cancel(ctx, g, scope, key, reason, own)
		return Receipt{Status: Status(receipt), HandedOn: before.HandedOn, Committed: before.Committed && receipt != journal.ReceiptLate}, err
	})
}

func (c *Client) send(ctx context.Context, tx pgx.Tx, key, verb string, work func(context.Context, pg.Guest, string) (Receipt, error)) (Receipt, error) {
	scope, err := scopeFor(ctx, key)
	if err == nil && tx == nil {
		err = journal.BeforeSending(ctx)
	}
	if err != nil {
		return Receipt{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	defer c.hub.Expect(scope, key)
	var receipt Receipt
	try := func() error {
		return c.db.In(ctx, tx, func(g pg.Guest) (err error) {
			receipt, err = work(ctx, g, scope)
			return err
		})
	}
	err = try()
	for tx == nil && pg.Collision(err) {
		err = try()
	}
	switch {
	case errors.Is(err, ErrBadSignal):
		return Receipt{}, err
	case err != nil:
		return Receipt{}, fmt.Errorf("semel: %s the task with key %q: %w", verb, key, err)
	}
	c.db.ExpectWork()
	return receipt, nil
}

func scopeFor(ctx context.Context, key string) (string, error) {
	id := semel.Identity{Key: key, Scope: semel.FromContext(ctx).Scope}
	if err := id.Validate(); err != nil {
		return "", semel.Permanent(fmt.Errorf("semel: %w", err))
	}
	return id.Scope, nil
}
