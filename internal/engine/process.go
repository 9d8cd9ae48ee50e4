package engine

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/telemetry"
)

// reruns is how often a pass is repeated at once for something that was not the
// tasks' fault.
const reruns = 4

// Process gives every task an outcome. The tasks must share a scope. Those of a
// Long handler, and those that are Alone, must come one at a time.
func (e *Engine) Process(ctx context.Context, h *Handler, tasks ...*Task) {
	defer e.observe(ctx, h, tasks)()
	t := tasks[0]
	switch {
	case len(tasks) > 1:
		e.processBatch(ctx, h, tasks)
	case t.leased || t.verdict == nil && (h.Long != nil || t.Deliveries >= suspectDeliveries):
		e.processLeased(ctx, h, t)
	default:
		e.processOne(ctx, h, t)
	}
	e.settleAside(ctx, t)
}

// Serve processes a request. While its key is busy it asks again, for as long
// as wait, or until ctx ends if wait is negative.
func (e *Engine) Serve(ctx context.Context, h *Handler, t *Task, wait time.Duration) {
	t.Request = true
	defer e.UpkeepInBackground(ctx)
	defer e.observe(ctx, h, []*Task{t})()
	start := time.Now()
	for pause := pace.NewBackoff(10*time.Millisecond, 500*time.Millisecond); ; {
		if t.token, t.leased, t.verdict = (store.ID{}), false, nil; h.Long != nil {
			e.processLeased(ctx, h, t)
		} else {
			e.processOne(ctx, h, t)
		}
		if t.Outcome != Busy || t.leased || wait >= 0 && time.Since(start) >= wait || !pause.Wait(ctx) {
			return
		}
	}
}

func (e *Engine) observe(ctx context.Context, h *Handler, tasks []*Task) (end func()) {
	start := time.Now()
	for _, t := range tasks {
		t.Outcome, t.id = Unavailable, store.TaskID(e.Name, t.Identity)
		t.span = e.Telemetry.StartTask(ctx, h.Route, t.Request, t.Message.Header)
	}
	return func() {
		took := time.Since(start)
		for _, t := range tasks {
			e.chores.count(t)
			e.Telemetry.EndTask(ctx, t.span, &telemetry.Task{
				Identity: t.Identity, Fingerprint: t.Fingerprint, Message: &t.Message, Route: h.Route, Request: t.Request,
				Attempt: t.Attempt(), Outcome: string(t.Outcome), Reason: t.Reason, Err: t.Err, Took: took,
			})
		}
	}
}

// processOne runs a task in a transaction of its own. Only here is an attempt
// spent.
func (e *Engine) processOne(ctx context.Context, h *Handler, t *Task) {
	if t.verdict != nil {
		e.park(ctx, h, t, t.verdict)
		return
	}
	var pause *pace.Backoff
	for try := 0; ; try++ {
		f := e.pass(ctx, h, []*Task{t})
		if f == nil {
			return
		}
		t.verdict = nil
		if f.stage == claiming && store.LockTimeout(f.err) && !t.leased {
			t.Outcome, t.Err = Busy, nil
			return
		}
		if pause == nil {
			pause = pace.NewBackoff(5*time.Millisecond, 100*time.Millisecond)
		}
		again := store.Collision(f.err) || f.stage == claiming && (try == 0 || f.contended()) || f.stage != claiming && f.outage()
		if again && try < reruns && pause.Wait(ctx) {
			continue
		}
		if f.stage != claiming || t.leased {
			e.park(ctx, h, t, e.judge(ctx, h, t, f))
		} else if f.contended() {
			t.Outcome, t.Err = Busy, nil
		}
		return
	}
}

// processBatch lets copies of one message share a claim, since one statement
// cannot claim a key twice.
func (e *Engine) processBatch(ctx context.Context, h *Handler, tasks []*Task) {
	var firsts, later []*Task
	byID := make(map[store.ID]*Task, len(tasks))
	for _, t := range tasks {
		switch first := byID[t.id]; {
		case first == nil:
			byID[t.id], firsts = t, append(firsts, t)
		case bytes.Equal(first.Fingerprint, t.Fingerprint):
			first.twins = append(first.twins, t)
		default:
			later = append(later, t)
		}
	}
	e.split(ctx, h, firsts)
	for _, first := range firsts {
		for _, twin := range first.twins {
			twin.Outcome, twin.Ending, twin.Result, twin.Err = first.Outcome, first.Ending, first.Result, first.Err
			twin.State, twin.Reason = first.State, first.Reason
			switch first.Outcome {
			case Done:
				twin.Outcome = Duplicate
			case Conflict: // Each conflicting message is stored.
				later = append(later, twin)
			}
		}
	}
	for _, t := range later {
		e.processOne(ctx, h, t)
	}
}

// split runs a batch. One that fails is rolled back and run again in parts,
// until the task to blame is alone.
func (e *Engine) split(ctx context.Context, h *Handler, tasks []*Task) {
	if len(tasks) <= 1 {
		for _, t := range tasks {
			e.processOne(ctx, h, t)
		}
		return
	}
	var f *failure
	for try := 0; ; try++ {
		if f = e.pass(ctx, h, tasks); f == nil {
			return
		}
		for _, t := range tasks {
			t.verdict = nil
		}
		if ctx.Err() != nil || f.stage == claiming && !f.contended() && try > 0 {
			return
		}
		if f.stage != claiming && f.contended() {
			h.contended.Store(time.Now().UnixNano())
		}
		keyBusy := f.stage == claiming && store.LockTimeout(f.err)
		if keyBusy || try == 2 || f.stage != claiming && !f.contended() && !f.outage() {
			break
		}
	}
	from, to := len(tasks)/2, len(tasks)/2
	if i := slices.Index(tasks, f.culprit); i >= 0 {
		from, to = i, i+1
	}
	for _, part := range [][]*Task{tasks[:from], tasks[from:to], tasks[to:]} {
		e.split(ctx, h, part)
	}
}
