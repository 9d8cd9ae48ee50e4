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
	"github.com/semel/semel/internal/schema/pause"
)

// record writes a decision. It goes through the claim, so it never replaces a
// finished key or another's lease, and it finds a commit whose answer was lost.
func (e *Engine) record(ctx context.Context, t *task) *failure {
	ctx, d := context.WithoutCancel(ctx), t.decided
	switch {
	case t.Request && t.lease == nil && d.cost != stall:
		t.result = Result{Outcome: Failed, Err: d.Err} // The rollback has freed its key.
		return nil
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
	return e.transact(ctx, []*task{t}, func(*transaction, context.Context) *failure {
		if t.hasKey {
			t.decision = &d
		}
		return nil
	})
}

// setAside records a message that claims no key.
func (e *Engine) setAside(ctx context.Context, t *task, d Decision) *failure {
	tr := e.newTransaction(t)
	defer tr.end(ctx)
	b := taskBatch(e.DB, e.settings())
	endClaim(b, e.Name, 0, false, new(pgtype.Timestamptz))
	if err := tr.begin(ctx, b, false); err != nil {
		return tr.fail(claiming, err)
	}
	t.decision = &d
	return tr.commit(ctx)
}

func (tr *transaction) writeDecisions(ctx context.Context) *failure {
	for _, t := range tr.tasks {
		if t.decision == nil {
			continue
		}
		err := tr.restoreRole(ctx)
		switch {
		case err != nil:
		case t.Request:
			err = tr.forget(ctx, t)
		default:
			err = tr.park(ctx, t)
		}
		if err != nil {
			return tr.fail(committing, err)
		}
	}
	return nil
}

// forget frees the key of a request that has failed, for its caller to try again.
func (tr *transaction) forget(ctx context.Context, t *task) error {
	b := tr.e.DB.ByIndex()
	if t.lease != nil {
		endLeases(b, t.lease.Lease)
	}
	forgetKey(b, t.id)
	t.result = Result{Outcome: Failed, Err: t.decision.Err}
	return tr.tx.Send(ctx, b)
}

// park writes the task's row in pending, and its history.
func (tr *transaction) park(ctx context.Context, t *task) error {
	e, d := tr.e, t.decision
	if d.Next == Hold {
		settled, err := tr.settledMeanwhile(ctx, t)
		if err != nil {
			return fmt.Errorf("park: %w", err)
		}
		if settled {
			d = &Decision{Next: Retry, Reason: d.Reason, Err: errSettledMeanwhile}
			t.decision = d
		}
	}
	if d.Reason == schema.ReasonConflict {
		if err := tr.explainConflict(ctx, t); err != nil {
			return fmt.Errorf("park: %w", err)
		}
	}
	row, replaces, from := t.pending(d.state(), d.count(t.progress)), t.replaces, t.queuedRow()
	row.DueIn = d.After
	if d.aside {
		row.Aside, row.ID = true, schema.AsideID(e.Name, &t.Message)
		switch {
		case t.row != nil:
			row.ID, replaces, from = t.row.ID, t.row.Token, pg.ID{}
		case t.Queued != nil:
			row.ID = t.Queued.Row
		}
	}
	t.result = Result{Outcome: Parked, State: row.State, Reason: d.Reason, DueIn: d.After, Err: d.Err}
	if row.State == schema.Conflict {
		t.result.Outcome = Conflict
	}
	b := e.DB.ByIndex()
	if t.key.Placeholder && !d.aside {
		revive(b, &t.key)
	}
	write := &PendingWrite{Pending: row, Over: replaces, From: from}
	writePending(b, e.Name, write)
	leaveVacancy(b, row.ID)
	if d.line.Name != "" {
		journal.JoinLine(b, e.Name, row.ID, d.line)
	}
	if d.pausedEffect != "" {
		pause.StopAt(b, row.ID, d.pausedEffect)
	}
	if len(d.waits) > 0 {
		journal.ParkOn(b, row.ID, d.waits)
	}
	if d.Next == Dead && t.mayBeAwaited() {
		journal.SettleAnswers(b, []journal.Answer{{ID: journal.ChildID(t.Identity), State: journal.AnswerDead, Error: d.Err.Error()}})
	}
	if err := tr.tx.Send(ctx, b); err != nil {
		return fmt.Errorf("park: %w", err)
	}
	t.result.recorded = write.Written
	if !write.Written {
		return nil
	}
	if d.cost == attempt || d.Next != Retry || d.Reason != t.lastReason() {
		b = e.DB.NewBatch()
		logAttempt(b, row.ID)
		if err := tr.tx.Send(ctx, b); err != nil {
			return fmt.Errorf("park: %w", err)
		}
	}
	if d.Next != Dead {
		return nil
	}
	if e.OnDead != nil {
		err := tr.hook(semel.NewContext(ctx, t.Identity), "OnDead", func(ctx context.Context, tx pgx.Tx) error {
			return e.OnDead(ctx, tx, t.Arrival, *d)
		})
		if err != nil {
			return err
		}
	}
	return tr.onEnd(ctx, t, End{Outcome: string(schema.Dead), Reason: d.Err.Error()})
}

var errSettledMeanwhile = errors.New("the effect that it was to be held for has been settled")

// settledMeanwhile reports whether the effect that a task is to be held for was
// settled while the task ran, when that could not wake it. If not, the effect
// stays as it is until the task is parked.
func (tr *transaction) settledMeanwhile(ctx context.Context, t *task) (bool, error) {
	var stands bool
	var err error
	switch d := t.decision; {
	case d.effect != nil:
		stands, err = journal.EffectUnchanged(ctx, tr.e.DB, tr.tx, d.effect)
	// Only once in a row, since the effect in its way may be another key's.
	case errors.Is(d.Err, journal.ErrUnreached) && t.progress.Error != errSettledMeanwhile.Error():
		stands, err = journal.HasOpenEffect(ctx, tr.e.DB, tr.tx, tr.e.Name, t.Identity)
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
	if t.refusal == nil { // A refused task has not had its expiry read.
		progress.MayExpire = progress.MayExpire && !t.expiry.hasBegun()
	}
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

func (t *task) logParked(ctx context.Context, logger *slog.Logger) {
	if !t.result.recorded || t.result.Outcome != Parked {
		return
	}
	level := slog.LevelDebug
	switch {
	case t.decision.Next == Hold || t.decision.Next == Dead:
		level = slog.LevelError
	case t.decision.cost == attempt:
		level = slog.LevelWarn
	}
	logger.Log(ctx, level, "semel: task parked", "key", t.Identity.Key, "scope", t.Identity.Scope,
		"state", t.result.State, "reason", t.result.Reason, "attempt", t.attempt(), "error", t.result.Err)
}
