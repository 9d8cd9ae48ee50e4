package task

import (
	"context"
	"errors"
	"slices"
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
	// runShort claims the keys, runs the handler and finishes the keys in one transaction.
	// The tasks of a group or a batch take it together.
	runShort
	// sift reads which keys of a pipelined handler's tasks are known.
	sift
	// runPipelined runs the handler, and commits the tasks one by one in a single round trip.
	runPipelined
	// runLong runs the handler, or undoes its effects, with no transaction.
	runLong
	// finish commits what a long run has asked for.
	finish
	// record parks the task, as its decision says.
	record
	// ended is that of a task which has its result.
	ended
)

// Process gives every arrival a result, and reports each as soon as it stands.
// The arrivals must share a scope, unless the handler pipelines. One that is Alone must come by
// itself, and those of a Long handler must be copies of one task.
func (e *Engine) Process(ctx context.Context, h *Handler, arrivals []*Arrival, report func(i int, r Result)) {
	tasks := make([]*task, len(arrivals))
	for i, a := range arrivals {
		tasks[i] = e.newTask(ctx, h, a, func(r Result) { report(i, r) })
	}
	e.drive(ctx, tasks)
}

// drive is the one loop that every task goes through, whether it is short or long,
// alone or in a group, a message or a request: claim, run, decide, commit.
//
// A part of a group that fails is rolled back and run again in smaller parts, until
// the task to blame is alone. Only then is anything decided, so its neighbours spend no attempt.
func (e *Engine) drive(ctx context.Context, tasks []*task) {
	g := newGroup(tasks)
	defer func() {
		for _, t := range g.rest { // There are some only if a request's handler has called runtime.Goexit.
			e.dropLease(t)
		}
	}()
	for _, t := range tasks {
		e.start(ctx, t)
	}
	var tries repeats
	for len(g.rest) > 0 {
		e.parkPaused(ctx, g.rest)
		part := g.nextPart()
		f := e.takeStep(ctx, part)
		switch {
		case f == nil:
		case errors.Is(f.err, errPaused), tries.again(ctx, part[0].step, part, f):
			continue
		case len(part) == 1:
			e.afterFailure(ctx, part[0], f)
		case ctx.Err() != nil || f.stage == claiming && f.outage():
			part = g.rest // Smaller parts would fare no better.
			for _, t := range part {
				t.end(f.result())
			}
		default:
			g.split(part, f)
		}
		tries = repeats{}
		if slices.ContainsFunc(part, func(t *task) bool { return t.step != ended }) {
			continue
		}
		for _, t := range part {
			e.dropLease(t)
		}
		g.finish(part, func(t *task) Result { return e.wholeResult(ctx, t) })
	}
}

// start sets a task's first step.
func (e *Engine) start(ctx context.Context, t *task) {
	if t.holdsKey() {
		t.token, t.progress, t.cancelled = t.row.Token, t.row.Progress, t.row.Cancelled
		e.keepLease(ctx, t)
	}
	switch {
	case t.mustEnd():
		t.step = admit
	case t.cancelled != "":
		t.decide(*t.cancelling())
	case t.refusal != nil:
		t.decide(*t.refusal)
	default:
		t.step = e.firstStep(t)
		e.readExpiry(ctx, t)
	}
}

// firstStep is that of a task whose handler is to run.
func (e *Engine) firstStep(t *task) step {
	switch {
	case t.holdsKey():
		return admit
	case t.handler.Long != nil || t.mayHaveCrashed():
		t.token = pg.NewToken()
		return takeLease
	case e.Pipelines(t.handler):
		return sift
	}
	return runShort
}

// takeStep takes the next step of some tasks. Unless it fails, it sets the one after.
func (e *Engine) takeStep(ctx context.Context, part []*task) (f *failure) {
	switch t := part[0]; t.step {
	case takeLease:
		f = e.transactGathered(ctx, &e.leasing, t, (*transaction).takeLeases)
		if f == nil && t.hasKey {
			e.keepLease(ctx, t)
			t.step = admit
			return nil
		}
	case admit:
		e.admit(t)
		e.beginLong(t)
		return nil
	case runLong:
		return e.runLong(ctx, t)
	case sift:
		return e.sift(ctx, part)
	case runPipelined:
		return e.runPipelined(ctx, part)
	case runShort:
		f = e.transact(t.context(ctx), part, (*transaction).runShort)
	case finish:
		f = e.finish(ctx, t)
	case record:
		f = e.record(ctx, t)
	}
	if f != nil {
		return f
	}
	for _, t := range part {
		t.step = ended // The transaction has given it its result.
	}
	return nil
}

// afterFailure follows a step that has failed for the last time: with a decision to
// record, or else with the task's result.
func (e *Engine) afterFailure(ctx context.Context, t *task, f *failure) {
	neverRan := t.step == takeLease || f.stage == claiming && t.lease == nil
	switch {
	case t.step == record && e.deadHookFailed(t.decided, f):
		t.decide(t.decided.heldForHook(f.err))
	case t.step == record || neverRan:
		t.end(f.result())
	default:
		t.decide(e.decide(e.evidence(t.context(ctx), t, f)))
	}
}

func (t *task) decide(d Decision) { t.step, t.decided = record, d }

func (t *task) end(r Result) { t.step, t.result = ended, r }

// newTask starts the task's span, which ends when its result is reported.
func (e *Engine) newTask(ctx context.Context, h *Handler, a *Arrival, report func(Result)) *task {
	start := time.Now()
	t := &task{Arrival: a, handler: h, id: schema.TaskID(e.Name, a.Identity)}
	t.span = e.Telemetry.StartTask(ctx, &telemetry.Task{Identity: a.Identity, Message: &a.Message, Route: h.Route, Request: a.Request})
	t.report = func(r Result) {
		e.chores.count(r)
		e.Telemetry.EndTask(ctx, t.span, &telemetry.Task{
			Identity: a.Identity, Fingerprint: a.Fingerprint, Message: &a.Message, Route: h.Route, Request: a.Request,
			Attempt: t.attempt(), Outcome: r.label(), Reason: r.Reason, Err: r.Err, Took: time.Since(start),
		})
		report(r)
	}
	return t
}
