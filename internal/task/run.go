package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// The limits on what one task sends.
const (
	maxMessages     = 10_000
	maxMessageBytes = 64 << 20
)

// Run is one call of a handler, and what it has asked for so far. A rerun gets
// a new Run, so nothing of a failed one is committed. It is safe for
// concurrent use.
type Run struct {
	*Arrival
	Engine *Engine
	// Attempt is the number of the task's current attempt, from 1.
	Attempt int
	// Waits is set for the long handler of a message.
	Waits *journal.Waits

	span    trace.Span
	effects *journal.Run
	// expiry is nil unless the task may still expire.
	expiry *taskExpiry
	// shared counts the bytes of all the runs of a batch.
	shared *atomic.Int64

	// These are for a long run.
	task        *task
	opening     sync.Mutex // held while the transaction is opened
	transaction *transaction
	lent        *handlerTx

	mu       sync.Mutex
	closed   bool
	result   []byte
	outgoing []*message.Outgoing
	names    []string
	size     int // of the result and the messages
	spoiled  error
}

var (
	errReturned = errors.New("semel: the handler has already returned")
	errTxOpen   = semel.Permanent(errors.New(
		"semel: effects and memos are refused while the task's transaction is open; use a long handler, and call them before its Tx"))
)

func (e *Engine) newRun(t *task, effects *journal.Run) *Run {
	run := &Run{Arrival: t.Arrival, Engine: e, Attempt: t.attempt(), span: t.span, effects: effects}
	if t.progress.MayExpire {
		run.expiry = t.expiry
	}
	return run
}

type runKey struct{}

// Context returns ctx with the run, and its task's identity and span.
func (r *Run) Context(ctx context.Context) context.Context {
	ctx = semel.NewContext(telemetry.WithTask(ctx, r.span), r.Identity)
	return context.WithValue(journal.NewContext(ctx, r.effects), runKey{}, r)
}

// RunFrom returns the run in ctx, or nil.
func RunFrom(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

// SetResult sets what the key's duplicates are answered with.
func (r *Run) SetResult(result []byte) error {
	if len(result) > schema.MaxValue {
		return semel.Permanent(fmt.Errorf("the result is %d bytes, and the limit is %d", len(result), schema.MaxValue))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.grow(len(result)) {
		return r.spoiled
	}
	r.result = result
	return nil
}

// Send adds a message to the run's commit. If it cannot be sent, or encoding
// its payload failed, the run cannot commit.
func (r *Run) Send(name string, id semel.Identity, draft message.Draft, encoding error) error {
	row, err := r.Compose(id, draft)
	err = errors.Join(text.CheckName("the message's name", name), encoding, err)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		r.Engine.Logger.Error("semel: a message was emitted after its handler returned, and is not sent", "key", r.Identity.Key, "name", name)
		return errReturned
	case err != nil:
	case len(r.names) == maxMessages:
		err = fmt.Errorf("a task may send at most %d messages", maxMessages)
	case r.size+row.Message.Size() > maxMessageBytes:
		err = fmt.Errorf("a task's messages may be at most %d bytes (64 MiB) in all", maxMessageBytes)
	case slices.Contains(r.names, name):
		err = errors.New("the name is used twice; each message of a task needs its own")
	case !r.grow(row.Message.Size()):
		return r.spoiled
	}
	if err != nil {
		r.spoil(Fatal(schema.ReasonBadMessage, fmt.Errorf("message %q: %w", name, err)))
		return r.spoiled
	}
	r.names, r.outgoing = append(r.names, name), append(r.outgoing, row)
	return nil
}

// Compose checks a message, and gives it its headers.
func (r *Run) Compose(id semel.Identity, draft message.Draft) (*message.Outgoing, error) {
	limit := message.DefaultMaxPayload
	if relay := r.Engine.Relay; relay != nil {
		limit = relay.MaxPayload()
	}
	if r.MayBeLost { // A delayed message goes through the outbox, where the relay looks for the lost run's copy.
		draft.Delay = max(draft.Delay, time.Microsecond)
	}
	return message.Compose(telemetry.WithTask(context.Background(), r.span), r.Engine.Name, id, draft, limit)
}

// grow counts bytes towards the commit. It spoils a run whose batch has no room
// for them, so that they need not be kept.
func (r *Run) grow(bytes int) bool {
	r.size += bytes
	if r.shared != nil && r.shared.Add(int64(bytes)) > pg.MaxSharedCommit {
		r.spoil(errGroupTooLarge)
		return false
	}
	return true
}

// Spoil keeps the run from committing, even if the handler returns nil. It
// returns err.
func (r *Run) Spoil(err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spoil(err)
	return err
}

func (r *Run) spoil(err error) {
	if r.spoiled == nil {
		r.spoiled = err
	}
}

func (r *Run) isClosed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed
}

// close ends the handler's part, and returns what spoiled the run.
func (r *Run) close() error {
	r.opening.Lock()
	defer r.opening.Unlock()
	var misused error
	if r.lent != nil {
		misused = r.lent.takeBack()
	}
	if r.task != nil {
		r.effects.Close(errReturned)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return cmp.Or(r.spoiled, misused)
}
