package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
)

const (
	// claimWait is how long a claim waits for a twin's transaction before it
	// answers Busy and frees its connection.
	claimWait = 250 * time.Millisecond

	// Batches hold many rows and so deadlock easily. They wait for a row only
	// briefly, and once two have met they take turns for a while.
	batchLockWait  = 25 * time.Millisecond
	inTurnLockWait = 200 * time.Millisecond
	turnWait       = 2 * time.Second
	turnsLast      = 30 * time.Second
)

// session is an open transaction and the tasks that it has claimed.
type session struct {
	e     *Engine
	tx    *store.Tx
	tasks []*Task
	// fresh is the tasks for the handler.
	fresh []*Task
	began bool // OnBegin has run
	// disguised is set while a role that OnBegin took may be in force.
	disguised bool
	chains    bool
	ended     bool
}

// claim begins a transaction and asks the inbox about each task. Afterwards a
// task has an outcome, a verdict to write, or a place in fresh.
func (e *Engine) claim(ctx context.Context, h *Handler, tasks []*Task) (_ *session, f *failure) {
	s := &session{e: e, tasks: tasks}
	var keyed []*Task
	var claims []*store.Claim
	for _, t := range tasks {
		if t.Outcome, t.run, t.announced = Unavailable, nil, false; t.verdict != nil && t.verdict.aside {
			continue
		}
		c := &store.Claim{ID: t.id, Identity: t.Identity, Fingerprint: t.Fingerprint, StoredAt: t.Message.StoredAt, Copies: 1 + len(t.twins)}
		if t.leased {
			c.Copies = 0
		}
		keyed, claims = append(keyed, t), append(claims, c)
	}

	old := slices.ContainsFunc(claims, e.isOld)
	rows := map[store.ID]*store.Pending{}
	var watermark pgtype.Timestamptz
	b := e.opening(h, tasks, claims, old, rows, &watermark)
	var offer *store.Batch
	if s.chains = len(tasks) == 1 && !old && tasks[0].chains(h); s.chains {
		offer = b
	}
	var err error
	if s.tx, err = e.conns.enter(ctx, offer); err != nil {
		return nil, s.fail(claiming, err)
	}
	defer func() {
		if f != nil {
			s.end(ctx)
		}
	}()
	if s.tx == nil {
		bounded, cancel := e.Bounded(ctx)
		defer cancel()
		s.tx, err = e.Store.Begin(bounded, b)
	}
	if err == nil {
		err = s.readUnfinished(ctx, keyed, claims, rows)
	}
	if err != nil {
		return nil, s.fail(claiming, fmt.Errorf("claim: %w", err))
	}
	if !old && slices.ContainsFunc(claims, e.isOld) { // It has aged while it waited.
		s.end(ctx)
		return e.claim(ctx, h, tasks)
	}
	for i, t := range keyed {
		if t.answer(claims[i], rows[t.id], watermark.Time) && t.verdict == nil {
			s.fresh = append(s.fresh, t)
		}
	}
	return s, nil
}

// isOld reports whether a purge could be removing the key right now.
func (e *Engine) isOld(c *store.Claim) bool {
	return !c.StoredAt.IsZero() && time.Since(c.StoredAt) > e.Retention/2
}

// opening is the first round trip.
func (e *Engine) opening(h *Handler, tasks []*Task, claims []*store.Claim, old bool,
	rows map[store.ID]*store.Pending, watermark *pgtype.Timestamptz,
) *store.Batch {
	settings := store.TaskSettings{Isolation: e.Isolation, Idle: e.IdleTimeout, ClaimWait: claimWait, SaveRole: e.OnBegin != nil}
	t := tasks[0]
	if len(tasks) == 1 && len(claims) == 1 && !old && !t.leased {
		return e.Store.QuickClaim(settings, e.Name, claims[0], watermark)
	}
	b := e.Store.TaskBatch(settings)
	if len(claims) > 0 {
		b.Claim(e.Name, claims, false)
	}
	if t.leased {
		// While this lock is held nobody can take the task over, so the lease
		// needs no renewal, which at REPEATABLE READ would fail this transaction.
		b.ReadPending([]store.ID{t.id}, true, rows)
	}
	var lockWait time.Duration
	if len(tasks) > 1 {
		if lockWait = batchLockWait; h.takesTurns() {
			b.TakeTurn(e.Name+"/"+h.Route, turnWait)
			lockWait = inTurnLockWait
		}
	}
	b.Claimed(e.Name, lockWait, old, watermark)
	return b
}

// readUnfinished reads the pending rows of keys that are known and unfinished.
// It locks a row only to take it over, so that duplicates never get in the way
// of a renewal.
func (s *session) readUnfinished(ctx context.Context, tasks []*Task, claims []*store.Claim, rows map[store.ID]*store.Pending) error {
	var ids []store.ID
	for i, c := range claims {
		if !c.Fresh && !c.Differs && c.Ending == "" && !tasks[i].leased {
			ids = append(ids, c.ID)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	ctx, cancel := s.e.Bounded(ctx)
	defer cancel()
	read := func(lock bool) error {
		b := s.e.Store.NewBatch()
		b.ReadPending(ids, lock, rows)
		return s.tx.Send(ctx, b)
	}
	if err := read(false); err != nil || !tasks[0].mayTakeOver(rows[tasks[0].id]) {
		return err
	}
	return read(true)
}

// mayTakeOver reports whether t asks for a lease and row's has lapsed, or is
// t's own from a commit that went unanswered. A request leaves a stored message
// to the worker, since a request that fails is forgotten.
func (t *Task) mayTakeOver(row *store.Pending) bool {
	return row != nil && row.State == store.Running && !t.token.IsZero() &&
		(row.Token == t.token || row.DueIn <= 0 && (row.Request || !t.Request))
}

// answer acts on what the inbox said, and reports whether the key is the task's.
func (t *Task) answer(c *store.Claim, row *store.Pending, watermark time.Time) (ours bool) {
	t.over = store.ID{}
	switch {
	case t.leased && row != nil && row.Token == t.token:
		t.over = t.token
		return true
	case c.Differs && (t.Request || t.leased):
		t.Outcome, t.verdict = Conflict, nil
		return false
	case c.Differs:
		t.verdict = &Park{State: store.Conflict, Reason: store.ReasonConflict, Err: semel.ErrConflict, aside: true}
		return false
	case c.Ending != "":
		t.Outcome, t.Ending, t.Result, t.Err = Duplicate, c.Ending, c.Result, nil
	case t.leased:
		t.Outcome = Busy
	case c.Fresh:
		if at := t.Message.StoredAt; !at.IsZero() && !at.After(watermark) {
			t.verdict = &Park{State: store.Held, Reason: store.ReasonTooOld, Err: errTooOld}
		}
		return true
	case row == nil && t.Request:
		t.Outcome, t.State, t.Reason = Parked, store.Held, store.ReasonTxEnded
	case row == nil:
		// Only a COMMIT from the handler itself leaves a key like this.
		t.verdict = &Park{State: store.Held, Reason: store.ReasonTxEnded, Err: errTxEnded}
		return true
	case t.mayTakeOver(row):
		if t.over = row.Token; row.Token != t.token {
			t.progress = row.Progress
		}
		return true
	case row.State == store.Running:
		t.Outcome = Busy
	default:
		t.Outcome, t.State, t.Reason, t.Err = Parked, row.State, row.Reason, nil
	}
	t.verdict = nil
	return false
}

var errTooOld = errors.New("the message is older than keys that have been purged, so it may have run before; redrive it only if it has not")

func (h *Handler) takesTurns() bool { return time.Since(time.Unix(0, h.contended.Load())) < turnsLast }

// fail voids what the claim answered, since none of it is known to be committed.
func (s *session) fail(at stage, err error) *failure {
	for _, t := range s.tasks {
		t.Outcome, t.Err, t.run = Unavailable, err, nil
	}
	return &failure{stage: at, err: err, lost: s.tx != nil && s.tx.Status() == 0}
}

// end rolls back unless the transaction has committed.
func (s *session) end(ctx context.Context) {
	if s.ended {
		return
	}
	if s.ended = true; s.tx != nil {
		s.tx.End(ctx)
	}
	s.e.conns.leave()
}

func (s *session) probe(ctx context.Context, step probe.Step) {
	for _, t := range s.tasks {
		if t.run != nil {
			t.probe(ctx, step)
		}
	}
}

func (t *Task) probe(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: t.Identity, Name: t.Message.Subject})
}
