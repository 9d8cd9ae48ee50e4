package task

import (
	"context"
	"sync/atomic"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
)

// session is an open transaction and the tasks that are in it.
type session struct {
	e     *Engine
	tx    *pg.Tx
	seats []*seat
	// inLine is set while the session has a place in the line for connections.
	inLine bool
	// chains is set if the commit may carry another task's claim.
	chains bool
	// leasing is set if the transaction is for taking leases, and runs none of the user's code.
	leasing bool
	// hooked is set once OnBegin has run, and disguised while a role that it took
	// may be in force.
	hooked, disguised bool
	// mustPart is set once one of its tasks has tried to cancel another.
	mustPart atomic.Bool
}

// seat is a task's part in one transaction. None of it counts unless that commits.
type seat struct {
	*task
	key Claim
	// hasKey is set if the task may act on its key.
	hasKey bool
	// replaces is the token of the row in pending that the task may write over.
	replaces pg.ID

	// At most one of these is set. A run finishes the key, and a decision parks the task.
	run      *Run
	decision *Decision

	result Result
}

func (e *Engine) newSession(tasks []*task) *session {
	s := &session{e: e, seats: make([]*seat, len(tasks))}
	for i, t := range tasks {
		copies := 1 + len(t.twins)
		if t.lease != nil {
			copies = 0
		}
		s.seats[i] = &seat{task: t, key: Claim{
			ID: t.id, Identity: t.Identity, Fingerprint: t.Fingerprint, Sent: t.Sent, StoredAt: t.Message.StoredAt, Copies: copies,
		}}
	}
	return s
}

// transact is the protocol: one transaction that claims the tasks' keys, lets act
// work on those that it got, and commits all that they have asked for.
//
// Without a failure, every seat has its result, and those that are Stored may be
// acked. With one, the transaction was rolled back or its fate is unknown, and
// either way the next claim finds out.
func (e *Engine) transact(ctx context.Context, tasks []*task, act func(*session, context.Context) *failure) ([]*seat, *failure) {
	s, f := e.claim(ctx, tasks...)
	if f != nil {
		return nil, f
	}
	defer s.end(ctx)
	if len(tasks) == 1 && s.seats[0].result.Outcome == Busy {
		return s.seats, nil // Nothing is worth a commit.
	}
	ctx = context.WithValue(ctx, sessionKey{}, s)
	if f := act(s, ctx); f != nil {
		return nil, f
	}
	return s.seats, s.commit(ctx)
}

// alone is transact for one task.
func (e *Engine) alone(ctx context.Context, t *task, act func(*session, context.Context) *failure) (Result, *failure) {
	seats, f := e.transact(ctx, []*task{t}, act)
	if f != nil {
		return Result{}, f
	}
	return seats[0].result, nil
}

// begin waits for a connection and sends the opening batch, unless the task
// before it in the line has done so.
func (s *session) begin(ctx context.Context, opening *pg.Batch, mayChain bool) (err error) {
	t := s.seats[0].task
	if t.Request && t.lease == nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.e.requestPatience(t))
		defer cancel()
	}
	var offer *pg.Batch
	s.chains = mayChain && len(s.seats) == 1 && t.chains()
	if s.chains {
		offer = opening
	}
	s.tx, err = s.e.DB.TaskLine().Enter(ctx, offer, s.e.linePatience())
	if err != nil {
		return err
	}
	s.inLine = true
	if s.tx != nil {
		return nil
	}
	ctx, cancel := s.e.Bounded(ctx)
	defer cancel()
	s.tx, err = s.e.DB.Begin(ctx, opening)
	return err
}

// end rolls back unless the transaction has committed. It may be called again.
func (s *session) end(ctx context.Context) {
	if s.tx != nil {
		s.tx.End(ctx)
	}
	if s.inLine {
		s.inLine = false
		s.e.DB.TaskLine().Leave()
	}
}

func (s *session) fail(at stage, err error) *failure {
	return &failure{stage: at, err: err, lost: s.tx != nil && s.tx.Status() == 0, culprit: -1}
}

func (s *session) probe(ctx context.Context, step probe.Step) {
	for _, seat := range s.seats {
		if seat.run != nil {
			seat.probe(ctx, step)
		}
	}
}

func (t *task) probe(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: t.Identity, Name: t.Message.Subject})
}
