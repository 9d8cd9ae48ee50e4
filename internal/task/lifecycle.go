package task

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// step is one thing that is done for a task. Every transaction of a step begins
// with a claim, so no step acts on a key that is not the task's, and a step whose
// commit went unanswered can simply be taken again.
type step int

const (
	// takeLease commits the task's hold on its key, before any code runs.
	takeLease step = iota
	// admit keeps apart the tasks that are suspected of killing their process.
	admit
	// runShort claims the key, runs the handler and finishes the key in one transaction.
	runShort
	// runLong runs the handler, or undoes its effects, with no transaction.
	runLong
	// finish commits what a long run has asked for.
	finish
	// record parks the task, as its decision says.
	record
)

// turn is a step, and what it needs from the one before.
type turn struct {
	step     step
	run      *Run     // for finish
	decision Decision // for record
}

// live is a task's whole life in this process: claim, admit, run or undo,
// decide, commit.
func (e *Engine) live(ctx context.Context, t *task) Result {
	defer e.dropLease(t)
	now := e.firstTurn(ctx, t)
	var tries repeats
	for {
		var result Result
		var next *turn
		var f *failure
		switch now.step {
		case takeLease:
			result, f = e.inCompany(ctx, &e.leasing, t, (*session).takeLeases)
			if result.Outcome == leaseTaken {
				e.keepLease(ctx, t)
				next = &turn{step: admit}
			}
		case admit:
			next = e.admit(t)
		case runShort:
			result, f = e.alone(t.context(ctx), t, (*session).runShort)
		case runLong:
			next, f = e.runLong(ctx, t)
		case finish:
			result, f = e.finish(ctx, t, now.run)
		case record:
			result, f = e.record(ctx, t, now.decision)
		}

		if f != nil {
			if tries.again(ctx, now, t, f) {
				continue
			}
			next, result = e.afterFailure(ctx, now, t, f)
		}
		if next == nil {
			return result
		}
		now, tries = *next, repeats{}
	}
}

func (e *Engine) firstTurn(ctx context.Context, t *task) turn {
	if t.holdsKey() {
		t.token, t.progress, t.cancelled = t.row.Token, t.row.Progress, t.row.Cancelled
		e.keepLease(ctx, t)
	}
	switch {
	case t.mustEnd():
		return turn{step: admit}
	case t.cancelled != "":
		return turn{step: record, decision: *t.cancelling()}
	case t.refusal != nil:
		return turn{step: record, decision: *t.refusal}
	case t.holdsKey():
		return turn{step: admit}
	case t.handler.Long != nil || t.mayHaveCrashed():
		t.token = pg.NewToken()
		return turn{step: takeLease}
	}
	return turn{step: runShort}
}

// afterFailure says what follows a step that has failed for the last time: a
// decision to record, or else the task's result.
func (e *Engine) afterFailure(ctx context.Context, failed turn, t *task, f *failure) (*turn, Result) {
	neverRan := failed.step == takeLease || f.stage == claiming && t.lease == nil
	switch {
	case failed.step == record && e.deadHookFailed(failed.decision, f):
		return &turn{step: record, decision: failed.decision.heldForHook(f.err)}, Result{}
	case failed.step == record || neverRan:
		return nil, f.result()
	}
	return &turn{step: record, decision: e.decide(e.evidence(t.context(ctx), t, f))}, Result{}
}

// Process gives every arrival a result, and reports each as soon as it stands.
// The arrivals must share a scope. One that is Alone must come by itself, and those
// of a Long handler must be copies of one task.
func (e *Engine) Process(ctx context.Context, h *Handler, arrivals []*Arrival, report func(i int, r Result)) {
	tasks := make([]*task, len(arrivals))
	for i, a := range arrivals {
		tasks[i] = e.newTask(ctx, h, a, func(r Result) {
			e.settleAside(ctx, a, r)
			report(i, r)
		})
	}
	if len(tasks) > 1 {
		e.liveTogether(ctx, h, tasks)
		return
	}
	tasks[0].report(e.live(ctx, tasks[0]))
}

// newTask starts the task's span, which ends when its result is reported.
func (e *Engine) newTask(ctx context.Context, h *Handler, a *Arrival, report func(Result)) *task {
	start := time.Now()
	t := &task{Arrival: a, handler: h, id: schema.TaskID(e.Name, a.Identity)}
	t.span = e.Telemetry.StartTask(ctx, &telemetry.Task{Identity: a.Identity, Message: &a.Message, Route: h.Route, Request: a.Request})
	t.report = func(r Result) {
		e.chores.count(r)
		e.Telemetry.EndTask(ctx, t.span, &telemetry.Task{
			Identity: a.Identity, Fingerprint: a.Fingerprint, Message: &a.Message, Route: h.Route, Request: a.Request,
			Attempt: t.attempt(), Outcome: string(r.Outcome), Reason: r.Reason, Err: r.Err, Took: time.Since(start),
		})
		report(r)
	}
	return t
}
