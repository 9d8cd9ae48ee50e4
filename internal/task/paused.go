package task

import (
	"context"
	"errors"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
)

// The queue brings no paused task. These checks are for those that a worker has when it learns of a pause.

// errPaused rolls back a transaction whose next task is paused.
var errPaused = errors.New("the task is paused")

// pauseWait bounds the wait for the list of pauses, during which a transaction may be open.
const pauseWait = 2 * time.Second

func (e *Engine) pauses(ctx context.Context) (*pause.List, error) {
	if list := e.Ledger.Pauses.Fresh(); list != nil {
		return list, nil
	}
	ctx, cancel := context.WithTimeout(ctx, pauseWait)
	defer cancel()
	return e.Ledger.Pauses.Current(ctx)
}

// heedPauses is asked just before a short handler is called, which may be long after its task got a lane.
func (r *Run) heedPauses(ctx context.Context) error {
	if r.Request {
		return nil
	}
	pauses, err := r.Engine.pauses(ctx)
	switch {
	case err != nil:
		return journal.Interrupted(err)
	case pauses.OfTask(r.Identity.Scope, r.Message.Subject) != nil:
		return errPaused
	}
	return nil
}

// parkPaused turns aside the paused tasks whose code has yet to run. The first has the next step.
func (e *Engine) parkPaused(ctx context.Context, tasks []*task) {
	first, pauses := tasks[0], e.Ledger.Pauses.Last()
	if first.Request || !first.step.leadsToCode() {
		return
	}
	if first.step == admit { // This is the last look for a long handler. For others it only saves work.
		var err error
		if pauses, err = e.pauses(ctx); err != nil {
			first.decide(Decision{Next: Retry, Reason: schema.ReasonInterrupted, Err: err, cost: stall, After: pauseWait})
			return
		}
	}
	if len(pauses.All) == 0 {
		return
	}
	for _, t := range tasks {
		p := pauses.OfTask(t.Identity.Scope, t.Message.Subject)
		if p == nil || !t.step.leadsToCode() {
			continue
		}
		stop := journal.StopFor(p)
		d := stopped(stop, stop.Err)
		d.cost = notRun
		if t.progress.Reason != "" { // Its next run, or its ending, goes by why it was parked before.
			d.Reason, d.Err = t.progress.Reason, errors.New(t.progress.Error)
		}
		t.decide(d)
	}
}

func (s step) leadsToCode() bool {
	return s == takeLease || s == admit || s == runShort || s == sift || s == runPipelined
}
