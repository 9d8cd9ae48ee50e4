package task

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
)

// errGroupTooLarge blames the first task that no longer fits in its group's commit.
var errGroupTooLarge = errors.New("the group's results and messages are too large for one commit")

// runShort calls the handler for the tasks that have their keys.
func (tr *transaction) runShort(ctx context.Context) *failure {
	if f := cmp.Or(tr.checkOrder(), tr.checkAlone()); f != nil {
		return f
	}
	for _, t := range tr.tasks {
		if t.hasKey {
			tr.finishWith(t, tr.e.newRun(t, tr.e.shortEffects))
		}
	}
	runs := tr.runs
	if len(runs) == 0 {
		return nil
	}
	h := tr.tasks[0].handler
	ctx, cancel := h.limit(ctx)
	defer cancel()
	tr.probe(ctx, probe.AfterClaim)

	var culprit atomic.Pointer[Run]
	err := tr.onBegin(ctx)
	if err == nil {
		err = tr.supervise(ctx, func(tx pgx.Tx) error {
			if h.Batch != nil {
				return tr.e.callBatch(ctx, h, tx, runs, &culprit)
			}
			return callEach(ctx, runs, &culprit, func(run *Run) error {
				return tr.e.lendTo(tx, func(tx pgx.Tx) error { return h.Short(run.Context(ctx), tx, run) })
			})
		})
	}
	if err == nil {
		return nil
	}
	f := tr.fail(running, err)
	f.overdue = errors.Is(ctx.Err(), context.DeadlineExceeded)
	if blamed := culprit.Load(); blamed != nil {
		f.culprit = slices.IndexFunc(tr.tasks, func(t *task) bool { return t.run == blamed })
	}
	return f
}

// callEach calls a handler for one run after another. culprit is the run
// that it has come to.
func callEach(ctx context.Context, runs []*Run, culprit *atomic.Pointer[Run], call func(*Run) error) error {
	size := 0
	for i, run := range runs {
		culprit.Store(run)
		switch {
		case size > pg.MaxSharedCommit:
			return errGroupTooLarge
		case i > 0 && ctx.Err() != nil:
			return ctx.Err()
		}
		if err := run.heedPauses(ctx); err != nil {
			return err
		}
		if !run.expiry.begin() {
			continue
		}
		err := call(run)
		spoiled := run.close()
		switch {
		case err != nil:
			return err
		case spoiled != nil:
			return spoiled
		}
		size += run.size
	}
	return nil
}

// callBatch calls a Batch handler. It sets culprit if it knows which run failed.
func (e *Engine) callBatch(ctx context.Context, h *Handler, tx pgx.Tx, runs []*Run, culprit *atomic.Pointer[Run]) error {
	for _, run := range runs {
		if err := run.heedPauses(ctx); err != nil {
			return err
		}
	}
	runs = slices.DeleteFunc(slices.Clone(runs), func(run *Run) bool { return !run.expiry.begin() })
	if len(runs) == 0 {
		return nil
	}
	shared := new(atomic.Int64)
	if len(runs) > 1 {
		for _, run := range runs {
			run.shared = shared
		}
	}
	ctx = semel.NewContext(journal.NewContext(ctx, e.shortEffects), semel.Identity{Scope: runs[0].Identity.Scope})
	err := e.lendTo(tx, func(tx pgx.Tx) error { return h.Batch(ctx, tx, runs) })
	for _, run := range runs {
		spoiled := run.close()
		if spoiled != nil && (err == nil || errors.Is(err, spoiled)) && culprit.Load() == nil {
			err = spoiled
			culprit.Store(run)
		}
	}
	return err
}
