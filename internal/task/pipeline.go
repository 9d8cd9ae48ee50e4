package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
)

// A pipeline is for one case: a key that is unknown, a handler that succeeds, and statements that
// Postgres accepts at once. The handler is called with no claim, since it only fills a list. The
// task's transaction then begins by inserting its key as finished, which fails if the key has any
// row. Every other case leaves for runShort, whose claim decides as it does for any task.

const (
	// PipelineSize is the most transactions in one round trip.
	PipelineSize = 32
	// pipelineTime is how long a round trip should take. Its tasks are acked together, and no pause reaches them.
	pipelineTime = 500 * time.Millisecond
)

// pipelining is what a handler remembers of its pipelines.
type pipelining struct {
	described pg.Descriptions
	// timePerTask is that of the last round trip with its calls of the handler, or 0.
	timePerTask atomic.Int64
}

// piped is a task's part in pipelines.
type piped struct {
	// run and statements are what its handler has asked for, until they are committed or given up.
	run        *Run
	statements []pg.Statement
	// known is set if its key has a row, so that it is not expected to run.
	known bool
	// spent is set if it may have committed in one.
	spent bool
}

// Pipelines reports whether the handler's tasks can take pipelines. A hook needs a transaction that is open.
func (e *Engine) Pipelines(h *Handler) bool {
	return h.pipelined != nil && e.OnBegin == nil && e.OnEnd == nil
}

// sift reads which of the tasks' keys are known, so that no handler is called for a duplicate.
func (e *Engine) sift(ctx context.Context, part []*task) *failure {
	ctx, cancel := e.Borrow(ctx)
	defer cancel()
	known, watermark, err := readKnown(ctx, e.DB, e.Name, pg.ColumnOf(part, func(t *task) pg.ID { return t.id }))
	if err != nil {
		return &failure{stage: claiming, err: fmt.Errorf("claim: %w", err), culprit: -1}
	}
	for _, t := range part {
		t.step, t.piped.known = runShort, known[t.id]
		needsClaim := t.piped.known || t.piped.spent || e.isOld(t) || t.mayHaveStoredCancel()
		if !needsClaim && t.ask(&Claim{Fresh: true}, nil, watermark) == keyFresh {
			t.follow(keyFresh, nil)
			t.step = runPipelined
		}
	}
	return nil
}

// runPipelined commits the first tasks of a part, as far as all goes well.
func (e *Engine) runPipelined(ctx context.Context, part []*task) *failure {
	start := time.Now()
	e.collectWrites(ctx, part)
	handling := time.Since(start)
	if unready := slices.IndexFunc(part, func(t *task) bool { return t.piped.run == nil }); unready >= 0 {
		part = part[:unready]
	}
	if len(part) == 0 {
		return nil
	}
	if err := e.sendPipeline(ctx, part, handling); err != nil {
		return &failure{stage: claiming, err: fmt.Errorf("claim: %w", err), culprit: -1}
	}
	return nil
}

// collectWrites calls the handler for the tasks that have no run yet, until one fails.
func (e *Engine) collectWrites(ctx context.Context, part []*task) {
	tasks := slices.DeleteFunc(slices.Clone(part), func(t *task) bool { return t.piped.run != nil })
	if len(tasks) == 0 {
		return
	}
	h := tasks[0].handler
	runs := pg.ColumnOf(tasks, func(t *task) *Run { return e.newRun(t, e.shortEffects) })
	limited, cancel := h.limit(ctx)
	defer cancel()
	for _, t := range tasks {
		t.probe(ctx, probe.AfterClaim)
	}
	statements := make([][]pg.Statement, len(runs))
	var culprit atomic.Pointer[Run]
	err := e.supervise(limited, tasks[0], nil, func() error {
		return callEach(limited, runs, &culprit, func(run *Run) error {
			return e.Contain(func() (err error) {
				var size int
				statements[slices.Index(runs, run)], size, err = h.collect(run.Context(limited), run)
				run.weigh(size)
				return err
			})
		})
	})
	ready := len(tasks)
	if err != nil {
		ready = max(slices.Index(runs, culprit.Load()), 0)
	}
	for i, t := range tasks[:ready] {
		t.piped.run, t.piped.statements = runs[i], statements[i]
	}
	// A task that was stopped for the others' sake comes first next time.
	crowdedOut := ready > 0 && limited.Err() != nil || errors.Is(err, errGroupTooLarge)
	if err != nil && !crowdedOut && !errors.Is(err, errPaused) {
		e.afterFailure(ctx, tasks[ready], &failure{stage: running, err: err, overdue: errors.Is(limited.Err(), context.DeadlineExceeded)})
	}
}

// weigh counts bytes that travel with the run's commit, but are no part of its result or its messages.
func (r *Run) weigh(bytes int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.size += bytes
}

// sendPipeline makes one round trip, for tasks whose handler took the time in handling.
// Its error means that Postgres could not be used, and that nothing was sent.
func (e *Engine) sendPipeline(ctx context.Context, tasks []*task, handling time.Duration) error {
	h, line := tasks[0].handler, e.DB.TaskLine()
	if _, err := line.Enter(ctx, nil, e.linePatience()); err != nil {
		return err
	}
	defer line.Leave()
	ctx, cancel := e.Bounded(ctx)
	defer cancel()
	p, err := e.DB.OpenPipeline(ctx)
	if err != nil {
		return err
	}
	defer p.End(ctx)

	if unfit := slices.IndexFunc(tasks, func(t *task) bool { return !e.isFit(ctx, p, t) }); unfit >= 0 {
		if p.Lost() {
			return errLost
		}
		tasks[unfit].leavePipeline(runShort)
		tasks = tasks[:unfit]
	}
	if len(tasks) == 0 {
		return nil
	}
	handOvers := pg.ColumnOf(tasks, func(t *task) func(error) { return e.addToPipeline(p, t) })
	for _, t := range tasks {
		t.probe(ctx, probe.BeforeCommit)
	}
	limited, cancel := h.limit(ctx)
	defer cancel()
	start, committed := time.Now(), 0
	err = e.Contain(func() (err error) { // An argument's encoder is the user's code.
		committed, err = p.Send(limited)
		return err
	})
	h.pipelining.timePerTask.Store(int64(handling+time.Since(start))/int64(len(tasks)) + 1)

	for _, t := range tasks[:committed] {
		t.probe(ctx, probe.AfterCommit)
	}
	for i, t := range tasks {
		if i < committed {
			handOvers[i](nil)
		} else {
			handOvers[i](cmp.Or(err, errUnanswered))
		}
		switch {
		case i < committed:
			ending, _ := t.ending()
			t.end(Result{Outcome: Done, Ending: ending, Value: t.run.result})
		case !pg.NotCommitted(err):
			t.leavePipeline(sift)
			h.pipelining.described.Forget()
		case i == committed: // Alone it meets the same error, or waits for its lock, or finds its key taken.
			t.leavePipeline(runShort)
		}
	}
	return nil
}

// isFit reports whether a task's statements may go in a pipeline.
func (e *Engine) isFit(ctx context.Context, p *pg.Pipeline, t *task) (fit bool) {
	_ = e.Contain(func() error { // An encoder that panics does so again in runShort.
		fit = p.Check(ctx, &t.handler.pipelining.described, t.piped.statements)
		return nil
	})
	return fit
}

// addToPipeline adds a task's transaction. The function that it returns must be called with its error.
func (e *Engine) addToPipeline(p *pg.Pipeline, t *task) (handOver func(commit error)) {
	t.prepareClaim()
	t.run, handOver = t.piped.run, func(error) {}
	if len(t.run.outgoing) > 0 && e.Relay != nil {
		handOver = e.Relay.Reserve(t.run.outgoing)
	}
	p.Add(e.pipedOpening(t), t.piped.statements, e.pipedClosing(t))
	return handOver
}

func (t *task) leavePipeline(next step) { t.step, t.piped = next, piped{spent: true} }

// pipelineSize is how many of the handler's tasks are likely to take no more than a round trip's time.
func (h *Handler) pipelineSize() int {
	each, allowed := time.Duration(h.pipelining.timePerTask.Load()), pipelineTime
	if each == 0 {
		return firstGroup
	}
	if h.Timeout > 0 {
		allowed = min(allowed, h.Timeout/4)
	}
	return int(min(max(allowed/each, 1), PipelineSize))
}

// nextPipelined is nextPart for a pipelined handler. The tasks that may be slow come last.
func (g *group) nextPipelined() []*task {
	for _, kind := range [...]struct {
		step step
		most int
	}{{ended, 1}, {sift, g.parts.size}, {runPipelined, g.rest[0].handler.pipelineSize()}, {runShort, g.parts.size}} {
		part := g.gather(kind.most, func(t *task) bool { return t.step == kind.step && (t.step != runShort || t.piped.known) })
		if len(part) > 0 {
			return part
		}
	}
	return g.rest[:1]
}

// gather moves the first tasks that match to the front, and returns them. None passes one of its
// own track. One that is late stays behind the task that has its key.
func (g *group) gather(most int, matches func(*task) bool) []*task {
	n, passed := 0, heldUp{}
	for i := 0; i < len(g.rest) && n < most; i++ {
		t := g.rest[i]
		if t.late || passed.has(t) || !matches(t) {
			passed.note(t, false)
			continue
		}
		copy(g.rest[n+1:i+1], g.rest[n:i])
		g.rest[n] = t
		n++
	}
	return g.rest[:n]
}

var errSharedPipelined = errors.New("a task of a pipelined handler is to run, and has no transaction of its own")

// checkAlone fails the shared claim of known keys, if one of them has been purged since it was read.
func (tr *transaction) checkAlone() *failure {
	culprit := slices.IndexFunc(tr.tasks, func(t *task) bool { return t.hasKey && t.handler.pipelined != nil })
	if culprit < 0 || len(tr.tasks) == 1 {
		return nil
	}
	f := tr.fail(running, errSharedPipelined)
	f.culprit = culprit
	return f
}
