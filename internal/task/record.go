package task

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// record writes a decision. It goes through the claim, so it never replaces a
// finished key or another's lease, and it finds a commit whose answer was lost.
func (e *Engine) record(ctx context.Context, t *task, d Decision) (Result, *failure) {
	ctx = context.WithoutCancel(ctx)
	switch {
	case t.Request && t.lease == nil && d.cost != stall:
		return Result{Outcome: Failed, Err: d.Err}, nil // The rollback has freed its key.
	case d.aside:
		return e.setAside(ctx, t, d)
	}
	if len(d.waits) > 0 {
		// The error names the waits, which tells one parking of a task from its next.
		at := func(step probe.Step) {
			probe.At(ctx, probe.Event{Step: step, Identity: t.Identity, Name: t.Message.Subject, Label: d.Err.Error()})
		}
		at(probe.BeforePark)
		defer at(probe.AfterPark)
	}
	return e.alone(ctx, t, func(s *session, _ context.Context) *failure {
		if seat := s.seats[0]; seat.hasKey {
			seat.decision = &d
		}
		return nil
	})
}

// setAside records a message that claims no key.
func (e *Engine) setAside(ctx context.Context, t *task, d Decision) (Result, *failure) {
	s := e.newSession([]*task{t})
	defer s.end(ctx)
	b := taskBatch(e.DB, e.settings())
	endClaim(b, e.Name, 0, false, new(pgtype.Timestamptz))
	if err := s.begin(ctx, b, false); err != nil {
		return Result{}, s.fail(claiming, err)
	}
	s.seats[0].decision = &d
	if f := s.commit(ctx); f != nil {
		return Result{}, f
	}
	return s.seats[0].result, nil
}

func (s *session) writeDecisions(ctx context.Context) *failure {
	for _, seat := range s.seats {
		if seat.decision == nil {
			continue
		}
		err := s.restoreRole(ctx)
		switch {
		case err != nil:
		case seat.Request:
			err = s.forget(ctx, seat)
		default:
			err = s.park(ctx, seat)
		}
		if err != nil {
			return s.fail(committing, err)
		}
	}
	return nil
}

// forget frees the key of a request that has failed, for its caller to try again.
func (s *session) forget(ctx context.Context, seat *seat) error {
	b := s.e.DB.ByIndex()
	if seat.lease != nil {
		endLeases(b, seat.lease.Lease)
	}
	forgetKey(b, seat.id)
	seat.result = Result{Outcome: Failed, Err: seat.decision.Err}
	return s.tx.Send(ctx, b)
}

// park writes the task's row in pending, and its history.
func (s *session) park(ctx context.Context, seat *seat) error {
	e, d := s.e, seat.decision
	if d.Next == Hold {
		settled, err := s.settledMeanwhile(ctx, seat)
		if err != nil {
			return fmt.Errorf("park: %w", err)
		}
		if settled {
			d = &Decision{Next: Retry, Reason: d.Reason, Err: errSettledMeanwhile}
			seat.decision = d
		}
	}
	if d.Reason == schema.ReasonConflict {
		if err := s.explainConflict(ctx, seat); err != nil {
			return fmt.Errorf("park: %w", err)
		}
	}
	row, replaces := seat.pending(d.state(), d.count(seat.progress)), seat.replaces
	row.DueIn = d.After
	if d.aside {
		row.Aside, row.ID = true, schema.AsideID(e.Name, &seat.Message)
		if seat.row != nil {
			row.ID, replaces = seat.row.ID, seat.row.Token
		}
	}
	seat.result = Result{Outcome: Parked, State: row.State, Reason: d.Reason, DueIn: d.After, Err: d.Err}
	if row.State == schema.Conflict {
		seat.result.Outcome = Conflict
	}
	b := e.DB.ByIndex()
	if seat.key.Placeholder && !d.aside {
		revive(b, &seat.key)
	}
	write := &PendingWrite{Pending: row, Over: replaces}
	writePending(b, e.Name, write)
	if len(d.waits) > 0 {
		journal.ParkOn(b, row.ID, d.waits)
	}
	if d.Next == Dead && seat.awaited() {
		journal.SettleAnswers(b, []journal.Answer{{ID: journal.ChildID(seat.Identity), State: journal.AnswerDead, Error: d.Err.Error()}})
	}
	if err := s.tx.Send(ctx, b); err != nil {
		return fmt.Errorf("park: %w", err)
	}
	seat.result.recorded = write.Written
	if !write.Written {
		return nil
	}
	if d.cost == attempt || d.Next != Retry || d.Reason != seat.lastReason() {
		b = e.DB.NewBatch()
		logAttempt(b, row.ID)
		if err := s.tx.Send(ctx, b); err != nil {
			return fmt.Errorf("park: %w", err)
		}
	}
	if d.Next != Dead {
		return nil
	}
	if e.OnDead != nil {
		err := s.hook(semel.NewContext(ctx, seat.Identity), "OnDead", func(ctx context.Context, tx pgx.Tx) error {
			return e.OnDead(ctx, tx, seat.Arrival, *d)
		})
		if err != nil {
			return err
		}
	}
	return s.onEnd(ctx, seat, End{Outcome: string(schema.Dead), Reason: d.Err.Error()})
}

var errSettledMeanwhile = errors.New("the effect that it was to be held for has been settled")

// settledMeanwhile reports whether the effect that a task is to be held for was
// settled while the task ran, when that could not wake it. If not, the effect
// stays as it is until the task is parked.
func (s *session) settledMeanwhile(ctx context.Context, seat *seat) (bool, error) {
	var stands bool
	var err error
	switch d := seat.decision; {
	case d.effect != nil:
		stands, err = journal.EffectUnchanged(ctx, s.e.DB, s.tx, d.effect)
	// Only once in a row, since the effect in its way may be another key's.
	case errors.Is(d.Err, journal.ErrUnreached) && seat.progress.Error != errSettledMeanwhile.Error():
		stands, err = journal.HasOpenEffect(ctx, s.e.DB, s.tx, s.e.Name, seat.Identity)
	default:
		return false, nil
	}
	return !stands, err
}

func (t *task) lastReason() schema.Reason {
	if t.row != nil {
		return t.row.Reason
	}
	return t.progress.Reason
}

// pending is the task's row in the given state.
func (t *task) pending(state schema.State, progress Progress) *Pending {
	row := &Pending{
		ID: t.id, Scope: t.Identity.Scope, Key: t.Identity.Key, Hop: t.Identity.Hop, State: state, Progress: progress, Request: t.Request,
	}
	if !t.Request {
		row.Message = t.Message
	}
	return row
}

func (d *Decision) state() schema.State {
	if d.Reason == schema.ReasonConflict {
		return schema.Conflict
	}
	return schema.State(d.Next)
}

// count is a task's progress after the decision.
func (d *Decision) count(p Progress) Progress {
	p.Reason, p.Error = d.Reason, d.Err.Error()
	switch d.cost {
	case attempt:
		p.Attempts++
		p.Stalls, p.Crashes = 0, 0
	case free:
		p.Stalls, p.Crashes = 0, 0
	case stall:
		p.Stalls++
	case notRun:
	}
	if d.Reason == schema.ReasonAbandoning {
		p.Abandoning, p.Attempts = true, 0 // Undoing has attempts of its own.
	}
	return p
}

// deadHookFailed reports whether a hook kept a task from being recorded as dead.
// Its writes can fail as late as the commit.
func (e *Engine) deadHookFailed(d Decision, f *failure) bool {
	return d.Next == Dead && (e.OnDead != nil || e.OnEnd != nil) && f.stage != claiming && !f.outage() && !pg.Collision(f.err)
}

func (d Decision) heldForHook(err error) Decision {
	d.Next, d.Reason, d.Err = Hold, schema.ReasonDeadHook, fmt.Errorf("%w; it was called for: %w", err, d.Err)
	return d
}

func (s *seat) logParked(ctx context.Context, logger *slog.Logger) {
	if !s.result.recorded || s.result.Outcome != Parked {
		return
	}
	level := slog.LevelDebug
	switch {
	case s.decision.Next == Hold || s.decision.Next == Dead:
		level = slog.LevelError
	case s.decision.cost == attempt:
		level = slog.LevelWarn
	}
	logger.Log(ctx, level, "semel: task parked", "key", s.Identity.Key, "scope", s.Identity.Scope,
		"state", s.result.State, "reason", s.result.Reason, "attempt", s.attempt(), "error", s.result.Err)
}
