package engine

import (
	"context"
	"time"

	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
)

// processLeased runs a task whose claim is committed before its handler starts:
// a long task, a due row, or one that is suspected of killing its process.
func (e *Engine) processLeased(ctx context.Context, h *Handler, t *Task) {
	if !t.leased && !e.acquire(ctx, h, t) {
		return
	}
	if t.verdict != nil {
		e.park(ctx, h, t, t.verdict)
		return
	}
	held, release := e.keep(ctx, store.Lease{ID: t.id, Token: t.token})
	defer release()
	leave, verdict := e.admit(held, h, t)
	if verdict != nil {
		e.park(ctx, h, t, verdict)
		return
	}
	defer leave()
	if h.Long == nil {
		e.processOne(held, h, t)
	} else if f := e.runLong(ctx, held, h, t); f != nil {
		e.park(ctx, h, t, e.judge(held, h, t, f))
	}
}

// acquire commits a lease, unless the inbox has another answer.
func (e *Engine) acquire(ctx context.Context, h *Handler, t *Task) bool {
	if t.token = store.NewToken(); h.Long == nil {
		t.progress.Crashes = suspectCrashes
	}
	lease := &Park{State: store.Running}
	for try := 0; ; try++ {
		t.verdict = lease
		f := e.pass(ctx, h, []*Task{t})
		switch {
		case f == nil && t.verdict == lease:
			t.verdict, t.leased = nil, true
			return true
		case f == nil:
			e.logParked(ctx, t)
			return false
		case store.LockTimeout(f.err), try == 2 && f.contended():
			t.Outcome, t.Err = Busy, nil
			return false
		case try == 2 || ctx.Err() != nil:
			return false
		}
	}
}

// runLong calls the handler under held, which ends with the lease, and then
// commits its transaction, or one for the key alone.
func (e *Engine) runLong(ctx, held context.Context, h *Handler, t *Task) *failure {
	run := &Run{Engine: e, Task: t, handler: h, effects: e.Ledger.NewRun(ledger.Caller{
		Identity: t.Identity, Lease: store.Lease{ID: t.id, Token: t.token}, Exhausted: !t.Request && t.Attempt() > e.MaxAttempts,
		Stopping: func() bool { return ctx.Err() != nil },
	})}
	defer func() {
		if _ = run.close(); run.session != nil {
			run.session.end(ctx)
		}
	}()
	t.probe(ctx, probe.AfterClaim)
	limited, cancel := h.limit(held)
	err := e.Contain(func() error { return h.Long(run.Context(limited), run) })
	cancel()

	spoiled := run.close()
	if run.session != nil {
		err = run.session.usable(err)
	}
	if blocked := run.blockage(); blocked != nil {
		err = blocked // Whatever the handler made of it.
	} else if err == nil {
		err = spoiled
	}
	switch {
	case err != nil && run.session != nil:
		return run.session.fail(running, err)
	case err != nil:
		return &failure{stage: running, err: err}
	case run.session == nil:
		var f *failure
		if run.session, f = e.reclaim(ctx, h, t); f != nil {
			return f
		}
	}
	t.run = run
	return e.finish(ctx, h, run.session)
}

// reclaim opens a leased task's closing transaction. The handler's work is
// worth waiting out an outage for.
func (e *Engine) reclaim(ctx context.Context, h *Handler, t *Task) (*session, *failure) {
	pause := pace.NewBackoff(10*time.Millisecond, 2*time.Second)
	for try := 0; ; try++ {
		s, f := e.claim(context.WithoutCancel(ctx), h, []*Task{t})
		if f == nil && len(s.fresh) == 0 {
			defer s.end(ctx)
			return nil, s.fail(claiming, Interrupted(ErrLeaseLost))
		}
		if f == nil || t.Request && !f.contended() && try >= 2 || !pause.Wait(ctx) {
			return s, f
		}
	}
}

// ErrLeaseLost is why a handler's context ends when its task may be, or has
// been, taken over.
var ErrLeaseLost = ledger.ErrLeaseLost
