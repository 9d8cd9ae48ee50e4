package engine

import (
	"context"
	"time"

	"github.com/semel/semel/internal/store"
)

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

// chains reports whether a task's transaction may start or end in another's
// round trip. The first then waits for the second's claim, for claimWait at the
// worst, which neither a lease nor a caller should have to.
func (t *Task) chains(h *Handler) bool {
	return h.Long == nil && !t.Request && !t.leased && t.verdict == nil
}

// commit sends the closing writes and COMMIT. If a task is waiting for a
// connection, its claim follows in the same round trip and it inherits this one.
// The two transactions stay apart: the second begins when the first has committed.
func (s *session) commit(ctx context.Context, closing *store.Batch) error {
	var heir *waiter
	if s.chains && s.tx.Held() < s.e.chainFor {
		heir = s.e.conns.heir()
	}
	if heir == nil {
		return s.tx.Commit(ctx, closing)
	}
	var next *store.Tx // If it stays nil, the heir begins for itself.
	defer func() {
		s.ended = true
		s.tx.End(ctx)
		heir.admitted <- next
	}()
	next, err := s.tx.CommitAndBegin(ctx, closing, heir.opening)
	return err
}
