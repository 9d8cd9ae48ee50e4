package task

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/semel/semel/internal/pg"
)

// roundTrip is how long Postgres may be silent before that counts as an outage.
func (e *Engine) roundTrip() time.Duration { return max(e.Lease, 10*time.Second) }

// linePatience is how long all the connections may be out before the tasks that
// wait for one give up.
func (e *Engine) linePatience() time.Duration { return max(4*e.Lease, 10*time.Second) }

// requestPatience is how long a request's caller is kept waiting for Postgres.
func (e *Engine) requestPatience(t *task) time.Duration {
	if t.handler.Timeout > 0 {
		return min(max(t.handler.Timeout, 2*time.Second), e.roundTrip())
	}
	return e.linePatience()
}

// Stalled is an error while tasks wait for connections that do not come back.
func (e *Engine) Stalled() error {
	if err := e.DB.TaskLine().Stalled(e.linePatience()); err != nil {
		return fmt.Errorf("semel: %w", err)
	}
	return nil
}

// Bounded limits one of Semel's own round trips, so that a server which has
// gone silent counts as an outage.
func (e *Engine) Bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, e.roundTrip())
}

// Detached is Bounded for a write that must not be cut short: cancelling it
// would destroy the connection and leave its outcome unknown.
func (e *Engine) Detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return e.Bounded(context.WithoutCancel(ctx))
}

// Borrow is Detached for a round trip on a handler's behalf. It queues with the
// handlers' transactions, so that a thousand effects cannot keep a renewal from
// its connection. The round trip's time starts after the queue. If that stands
// still for too long, the context has ended.
func (e *Engine) Borrow(ctx context.Context) (context.Context, context.CancelFunc) {
	line := e.DB.TaskLine()
	ctx = context.WithoutCancel(ctx)
	if _, err := line.Enter(ctx, nil, e.linePatience()); err != nil {
		return context.WithTimeoutCause(ctx, 0, err)
	}
	ctx, cancel := e.Bounded(ctx)
	return ctx, sync.OnceFunc(func() { cancel(); line.Leave() })
}

// chainFor is how long a connection may pass from task to task before the
// pool's other users get a turn. It is 0 if the pool has hooks, which expect to
// run between any two users of a connection.
func (c *Config) chainFor() time.Duration {
	pool := c.Pool.Config()
	if pool.PrepareConn != nil || pool.AfterRelease != nil || pool.BeforeAcquire != nil { //nolint:staticcheck // It still works.
		return 0
	}
	return min(200*time.Millisecond, c.Lease/10)
}

// mayKeep reports whether a connection that has been out for so long may pass to
// another task. While the pool has one idle, nobody else is waiting.
func (e *Engine) mayKeep(held time.Duration) bool {
	return held < e.chainFor || held < 10*e.chainFor && e.Pool.Stat().IdleConns() > 0
}

// chains reports whether a task's transaction may start or end in another's
// round trip. The first then waits for the second's claim, for claimWait at the
// worst, which neither a lease nor a caller should have to.
func (t *task) chains() bool { return !t.Request && t.token.IsZero() }

// sendCommit sends the closing writes and COMMIT. If a task is waiting for a
// connection, its claim follows in the same round trip and it inherits this one.
// The two transactions stay apart: the second begins when the first has committed.
func (tr *transaction) sendCommit(ctx context.Context, closing *pg.Batch) error {
	var next *pg.Waiter
	if tr.chains && tr.e.mayKeep(tr.tx.Held()) {
		next = tr.e.DB.TaskLine().TakeNext()
	}
	if next == nil {
		return tr.tx.Commit(ctx, closing)
	}
	begun, err := tr.tx.CommitAndBegin(ctx, closing, next.Opening)
	tr.inLine = false
	tr.tx.End(ctx)
	next.Admit(begun)
	return err
}
