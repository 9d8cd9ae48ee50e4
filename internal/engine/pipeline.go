package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
)

// pass is the protocol: one transaction that claims the tasks' keys, runs the
// handler for those that are fresh, and commits its writes together with the
// results, the outgoing messages and whatever is parked.
//
// If pass returns nil, every task has its outcome, and those that are Stored
// may be acked. If not, none has. Then the transaction was rolled back, or its
// fate is unknown, and either way the next claim finds out.
func (e *Engine) pass(ctx context.Context, h *Handler, tasks []*Task) *failure {
	s, f := e.claim(ctx, h, tasks)
	if f != nil {
		return f
	}
	defer s.end(ctx)
	if len(tasks) == 1 && tasks[0].Outcome == Busy {
		return nil // Nothing is worth a commit.
	}
	if f := e.runShort(ctx, h, s); f != nil {
		return f
	}
	return e.finish(ctx, h, s)
}

// finish sends the closing writes and COMMIT in one round trip.
func (e *Engine) finish(ctx context.Context, h *Handler, s *session) *failure {
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	if f := s.restoreRole(ctx); f != nil {
		return f
	}
	if f := e.writeVerdicts(ctx, s); f != nil {
		return f
	}
	if f := s.restoreRole(ctx); f != nil { // OnBegin also runs before OnDead.
		return f
	}
	var keys []store.Finish
	var outgoing []*store.Outgoing
	for _, t := range s.tasks {
		if t.run != nil {
			keys = append(keys, store.Finish{ID: t.id, Ending: t.ending(), Attempts: t.Attempt(), Result: t.run.result})
			outgoing = append(outgoing, t.run.outgoing...)
		}
	}
	b := e.Store.Closing(len(keys) == 1 && !s.tasks[0].leased)
	if len(keys) > 0 {
		b.Finish(keys)
	}
	committed := false
	if len(outgoing) > 0 {
		if e.Relay != nil {
			handOver := e.Relay.Reserve(outgoing)
			defer func() { handOver(committed) }()
		}
		b.Enqueue(outgoing, e.Lease)
	}
	if t := s.tasks[0]; t.leased && t.run != nil {
		if h.Long != nil && !t.Abandoning() {
			b.RequireSettled(e.Name, t.Identity.Scope, t.Identity.Key, t.Identity.Hop)
		}
		b.EndLease(t.id, t.token)
	}

	s.probe(ctx, probe.BeforeCommit)
	if err := s.commit(ctx, b); err != nil {
		return s.fail(committing, fmt.Errorf("commit: %w", err))
	}
	s.probe(ctx, probe.AfterCommit)

	committed = true
	for _, t := range s.tasks {
		if t.run != nil {
			t.Outcome, t.Ending, t.Result, t.Err = Done, t.ending(), t.run.result, nil
		}
	}
	return nil
}

func (t *Task) ending() store.Ending {
	if t.Abandoning() {
		return store.Abandoned
	}
	return store.Done
}

type stage int

const (
	claiming stage = iota
	running
	committing
)

// failure is why a pass did not commit, or may not have.
type failure struct {
	stage stage
	err   error
	// lost is set if the transaction's connection is gone.
	lost bool
	// overdue is set if the handler's time had run out, whatever it returned.
	overdue bool
	// culprit is the task whose handler failed, if that is known.
	culprit *Task
}

// contended reports whether the transaction only met another.
func (f *failure) contended() bool { return store.Collision(f.err) || store.LockTimeout(f.err) }

// outage reports whether Postgres went away. A connection that the handler's
// own deadline or idling destroyed is the task's doing.
func (f *failure) outage() bool {
	const idleInTransaction = "25P03"
	if f.overdue || f.stage == running && errors.Is(f.err, context.DeadlineExceeded) || store.Code(f.err) == idleInTransaction {
		return false
	}
	return f.lost || store.Outage(f.err)
}
