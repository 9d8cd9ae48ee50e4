package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

// Run is one call of a handler, and what it has asked for so far. A rerun gets
// a new Run, so nothing of a failed one is committed. It is safe for
// concurrent use.
type Run struct {
	Engine *Engine
	Task   *Task

	handler *Handler
	opening sync.Mutex // held while the transaction is opened
	session *session
	lent    *lentTx

	mu       sync.Mutex
	closed   bool
	result   []byte
	outgoing []*store.Outgoing
	names    []string
	spoiled  error
	// effects is nil unless the handler is long.
	effects *ledger.Run
}

type runKey struct{}

// Context returns ctx with the run, and its task's identity and span.
func (r *Run) Context(ctx context.Context) context.Context {
	if r.Task != nil {
		ctx = semel.NewContext(trace.ContextWithSpan(ctx, r.Task.span), r.Task.Identity)
	}
	return context.WithValue(ledger.NewContext(ctx, cmp.Or(r.effects, r.Engine.shortEffects)), runKey{}, r)
}

// RunFrom returns the run in ctx, or nil.
func RunFrom(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

var errReturned = errors.New("semel: the handler has already returned")

// Tx opens a long handler's transaction, or returns the one that is open.
func (r *Run) Tx(ctx context.Context) (pgx.Tx, error) {
	r.opening.Lock()
	defer r.opening.Unlock()
	switch {
	case r.handler == nil:
		return nil, errors.New("semel: only a long handler opens its own transaction")
	case r.isClosed():
		return nil, errReturned
	case r.lent != nil:
		return r.lent, nil
	}
	if err := r.blockage(); err != nil {
		return nil, err
	}
	s, f := r.Engine.reclaim(ctx, r.handler, r.Task)
	if f != nil {
		return nil, r.Spoil(Interrupted(f.err))
	}
	if err := s.begin(ctx); err != nil {
		s.end(ctx)
		return nil, r.Spoil(err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.session, r.lent = s, lend(s.tx.Pgx())
	r.effects.Close(errTxOpen)
	return r.lent, nil
}

// SetResult sets what the key's duplicates are answered with.
func (r *Run) SetResult(result []byte) error {
	if len(result) > store.MaxValue {
		return semel.Permanent(fmt.Errorf("the result is %d bytes, and the limit is %d", len(result), store.MaxValue))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.result = result
	return nil
}

// Send adds a message to the run's commit. If it cannot be sent, or encoding
// its payload failed, the run cannot commit.
func (r *Run) Send(name string, id semel.Identity, draft message.Draft, encoding error) error {
	limit := message.DefaultMaxPayload
	if relay := r.Engine.Relay; relay != nil {
		limit = relay.MaxPayload()
	}
	row, err := message.Compose(trace.ContextWithSpan(context.Background(), r.Task.span), r.Engine.Name, id, draft, limit)
	err = errors.Join(text.CheckName("the message's name", name), encoding, err)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		r.Engine.Logger.Error("semel: a message was emitted after its handler returned, and is not sent", "key", r.Task.Identity.Key, "name", name)
		return errReturned
	case err == nil && len(r.names) == MaxMessages:
		err = fmt.Errorf("a task may send at most %d messages", MaxMessages)
	case err == nil && slices.Contains(r.names, name):
		err = errors.New("the name is used twice; each message of a task needs its own")
	}
	if err != nil {
		if r.spoiled == nil {
			r.spoiled = Dead(store.ReasonBadMessage, fmt.Errorf("message %q: %w", name, err))
		}
		return r.spoiled
	}
	r.names, r.outgoing = append(r.names, name), append(r.outgoing, row)
	return nil
}

// Spoil keeps the run from committing, even if the handler returns nil. It
// returns err.
func (r *Run) Spoil(err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.spoiled == nil {
		r.spoiled = err
	}
	return err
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
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed = true; r.lent != nil {
		r.lent.takeBack()
	}
	if r.effects != nil {
		r.effects.Close(errReturned)
	}
	return r.spoiled
}

var (
	errTxOpen = semel.Permanent(errors.New(
		"semel: effects and memos are refused while the task's transaction is open; use a long handler, and call them before its Tx"))
)

// blockage is what keeps a long run from finishing, whatever its handler returns.
func (r *Run) blockage() error {
	if err := r.effects.Blockage(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if park, ok := errors.AsType[*Park](r.spoiled); ok && park.stall {
		return park
	}
	return nil
}
