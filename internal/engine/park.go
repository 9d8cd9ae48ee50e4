package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

// park writes a verdict. It goes through the claim, so it never replaces a
// finished key or another's lease, and it finds a commit whose answer was lost.
func (e *Engine) park(ctx context.Context, h *Handler, t *Task, verdict *Park) {
	if t.Request && !t.leased && !verdict.stall {
		t.Outcome, t.Err = Failed, verdict.Err
		return
	}
	pause := pace.NewBackoff(20*time.Millisecond, 2*time.Second)
	for try := 0; ; try++ {
		t.verdict = verdict
		f := e.pass(context.WithoutCancel(ctx), h, []*Task{t})
		switch {
		case f == nil:
			e.logParked(ctx, t)
			return
		case verdict.State == store.Dead && e.OnDead != nil && f.stage != claiming && !f.outage() && !store.Collision(f.err):
			verdict = &Park{State: store.Held, Reason: store.ReasonDeadHook, Spend: verdict.Spend, aside: verdict.aside,
				Err: fmt.Errorf("%w; it was called for: %w", f.err, verdict.Err)}
		case store.LockTimeout(f.err) && !t.leased:
			t.Outcome, t.Err = Busy, nil
			return
		// A lease that just lapses counts as a crash, so its holder waits out an outage.
		case try >= 2 && (!t.leased || t.Request), !pause.Wait(ctx):
			return
		}
	}
}

// writeVerdicts writes the pending rows of the session's tasks.
func (e *Engine) writeVerdicts(ctx context.Context, s *session) *failure {
	for _, t := range s.tasks {
		if t.verdict == nil {
			continue
		}
		if err := e.writeVerdict(ctx, s, t); err != nil {
			return s.fail(committing, err)
		}
	}
	return nil
}

func (e *Engine) writeVerdict(ctx context.Context, s *session, t *Task) error {
	v, b := t.verdict, e.Store.NewBatch()
	if t.Request && v.State != store.Running {
		if t.leased {
			b.EndLease(t.id, t.token)
		}
		b.Forget(t.id)
		t.Outcome, t.Err = Failed, v.Err
		return s.tx.Send(ctx, b)
	}
	if v.State == store.Held && v.Effect != nil {
		// An operator who settled the effect while the task ran could not wake it.
		unchanged, err := e.Store.EffectUnchanged(ctx, s.tx, v.Effect)
		if err != nil {
			return fmt.Errorf("park: %w", err)
		}
		if !unchanged {
			v = &Park{State: store.Retrying, Reason: v.Reason, Err: v.Err}
			t.verdict = v
		}
	}
	row, over := e.row(t), t.over
	if v.aside {
		row.ID, over = store.AsideID(e.Name, &t.Message), t.wasAside.Token
	}
	b.PutPending(e.Name, row, over, &t.announced)
	if err := s.tx.Send(ctx, b); err != nil {
		return fmt.Errorf("park: %w", err)
	}
	if v.State == store.Running {
		return nil
	}
	if t.Outcome, t.State, t.Reason, t.DueIn, t.Err = Parked, v.State, v.Reason, v.Wait, v.Err; v.State == store.Conflict {
		t.Outcome = Conflict
	}
	if t.announced && (v.Spend || v.Reason != t.progress.Reason || v.State != store.Retrying) {
		b = e.Store.NewBatch()
		b.LogAttempt(row.ID)
		if err := s.tx.Send(ctx, b); err != nil {
			return fmt.Errorf("park: %w", err)
		}
	}
	if !t.announced || v.State != store.Dead || e.OnDead == nil {
		return nil
	}
	if err := s.begin(ctx); err != nil {
		return err
	}
	if err := s.call(func(tx pgx.Tx) error { return e.OnDead(semel.NewContext(ctx, t.Identity), tx, t) }); err != nil {
		return fmt.Errorf("OnDead: %w", err)
	}
	return nil
}

// row is the task's pending row under its verdict.
func (e *Engine) row(t *Task) *store.Pending {
	v := t.verdict
	row := &store.Pending{
		ID: t.id, Aside: v.aside, Scope: t.Identity.Scope, Key: t.Identity.Key, Hop: t.Identity.Hop,
		State: v.State, Progress: t.progress, DueIn: v.Wait, Request: t.Request,
	}
	if !t.Request {
		row.Message = t.Message
	}
	if v.State == store.Running {
		if row.Token, row.DueIn = t.token, e.Lease; row.Crashes < suspectCrashes {
			row.Crashes++
		}
		return row
	}
	row.Reason, row.Error, row.Abandoning = v.Reason, v.Err.Error(), row.Abandoning || v.abandon
	switch {
	case v.abandon:
		row.Attempts = 0 // Undoing has attempts of its own.
	case v.Spend:
		row.Attempts++
	}
	switch {
	case v.unrun:
	case v.stall:
		row.Stalls++
	default:
		row.Stalls, row.Crashes = 0, 0
	}
	return row
}

func (e *Engine) logParked(ctx context.Context, t *Task) {
	if !t.announced || t.Outcome != Parked {
		return
	}
	level := slog.LevelError
	if t.State == store.Retrying {
		if level = slog.LevelDebug; t.verdict.Spend {
			level = slog.LevelWarn
		}
	}
	e.Logger.Log(ctx, level, "semel: task parked", "key", t.Identity.Key, "scope", t.Identity.Scope,
		"state", t.State, "reason", t.Reason, "attempt", t.Attempt(), "error", t.Err)
}

// Refuse sets aside, as dead, a message that has no usable key.
func (t *Task) Refuse(err error) {
	reason := store.ReasonInvalidKey
	if errors.Is(err, semel.ErrNoKey) {
		reason = store.ReasonNoKey
	}
	t.Identity = semel.Identity{Scope: t.Identity.Scope}
	if (semel.Identity{Key: "-", Scope: t.Identity.Scope}).Validate() != nil {
		t.Identity.Scope = ""
	}
	t.verdict = &Park{State: store.Dead, Reason: reason, Err: err, aside: true}
}

// Unhandled parks a task for a copy of the worker that has a handler for it. A
// new message is set aside, since only that handler knows its fingerprint. A
// task comes back to a copy without one only after the grace period.
func (t *Task) Unhandled() {
	t.verdict = &Park{State: store.Retrying, Reason: store.ReasonNoHandler, aside: !t.leased,
		Err: fmt.Errorf("no handler takes the subject %q", t.Message.Subject)}
	if t.progress.Reason == store.ReasonNoHandler {
		t.verdict.State = store.Dead
	}
}
