package journal

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/schema"
)

// unwaited is a memo or a call's success that has been sent, and that its run has not waited for.
//
// All that the run writes later commits with it or after it, so a crash leaves the journal as if
// the run had waited and had got less far. It either commits as the run has assumed, or fails its
// transaction. If it cannot be made good alone, the run has gone on from an answer that no rerun
// would get: it writes nothing more but the outcomes of calls that it has made, and runs again.
type unwaited struct {
	// stored is set once it, and all before it, are in Postgres as the run has assumed.
	stored atomic.Bool
	// ended is closed once stored or err is set.
	ended chan struct{}
	err   error
	// backlog weighs it and the unbroken line of those before it that were not stored in time for the next.
	backlog int
}

const (
	// maxBacklog is how far a run may get ahead of Postgres, in bytes. A write counts as at least leastWeight.
	maxBacklog  = 1 << 20
	leastWeight = maxBacklog / 32
)

var (
	errNotStored   = errors.New("the run has gone on from a step that is not stored")
	errOtherAnswer = errors.New("another answer was stored first")
)

// stands and wait take nil for a run that has no such write.
func (u *unwaited) stands() bool { return u == nil || u.stored.Load() }

func (u *unwaited) wait() error {
	if u.stands() {
		return nil
	}
	<-u.ended
	return u.err
}

func (r *Run) lastUnwaited() *unwaited {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unwaited
}

// Flush waits until what the run has sent so far is stored, or never will be. Each write
// has its own bound.
func (r *Run) Flush() error { return r.lastUnwaited().wait() }

// BeforeSending comes before a request or a message that is no step, since it may follow from one
// that ctx's run has not waited for. An effect's intent has already waited. It is not for
// a caller who holds a connection, which may be the one that the write needs.
func BeforeSending(ctx context.Context) error {
	if r, f := FromContext(ctx), frameOf(ctx); r != nil && (f == nil || !f.ofCall) {
		return r.Flush()
	}
	return nil
}

// Borrow is the host's, after a Flush. So nothing that the run reads or writes by itself
// overtakes its steps. If one of those is lost, the context has ended.
func (r *Run) Borrow(ctx context.Context) (context.Context, context.CancelFunc) {
	if err := r.Flush(); err != nil {
		return context.WithTimeoutCause(ctx, 0, err)
	}
	return r.Host.Borrow(ctx)
}

// mayGoOnUnwaited is false without a lease, since the process may exit at any time; under another
// key, where other tasks write too; and inside a step, whose function may make its call next.
func (r *Run) mayGoOnUnwaited(ctx context.Context, scope, key, hop string) bool {
	return r.isOwn(scope, key, hop) && frameOf(ctx) == nil
}

// sendUnwaited gives w its place in the next round. If that does not store it, makeGood is called,
// with the write before it. It must return nil only if Postgres then has what the run has assumed.
func (r *Run) sendUnwaited(ctx context.Context, w *write, makeGood func(ctx context.Context, before *unwaited) error) error {
	ctx = context.WithoutCancel(ctx)
	u := &unwaited{ended: make(chan struct{}), backlog: max(w.gathered().Bytes, leastWeight)}
	r.mu.Lock()
	w.unwaited, w.after, r.unwaited = u, r.unwaited, u
	if !w.after.stands() {
		u.backlog += w.after.backlog
	}
	waitForRound := r.join(ctx, w)
	r.mu.Unlock()

	go func() {
		defer close(u.ended)
		if _, _ = waitForRound(); u.stands() {
			return
		}
		own := makeGood(ctx, w.after)
		if u.err = cmp.Or(w.after.wait(), own); u.err != nil {
			r.noteLost(u.err)
		}
		u.stored.Store(u.err == nil)
	}()
	if u.backlog > maxBacklog || probe.AwaitsWrites(ctx) {
		return u.wait()
	}
	return nil
}

func (r *Run) noteLost(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lost = cmp.Or(r.lost, err)
}

func (m remembering) sendUnwaited(ctx context.Context, memo NewMemo) error {
	r := m.run
	memo.Value = bytes.Clone(memo.Value) // The handler's value may share its memory.
	return r.sendUnwaited(ctx, &write{memo: &memo}, func(ctx context.Context, before *unwaited) error {
		if err := before.wait(); err != nil {
			return err
		}
		waiting := m
		waiting.run = r.withoutLease()
		stored, err := waiting.store(ctx, &memo)
		if err == nil && !bytes.Equal(stored, memo.Value) {
			err = errOtherAnswer
		}
		if err != nil {
			return waiting.unavailable(fmt.Errorf("%w: %w", errNotStored, err))
		}
		return nil
	})
}

// sendUnwaited is for the success of a first call that was on time.
func (c *call) sendUnwaited(ctx context.Context, success Change) error {
	success.Output = bytes.Clone(success.Output)
	waiting := *c
	// Only this process knows the answer, so it is recorded whatever has become of the writes before it.
	return c.run.sendUnwaited(ctx, &write{change: new(success)}, func(ctx context.Context, _ *unwaited) error {
		waiting.run = waiting.run.withoutLease()
		ctx = NewContext(ctx, waiting.run) // A step inside its Lookup must not wait for this very write.
		changed, err := waiting.recordOutcome(ctx, success, true)
		if err == nil && !changed {
			var stored []byte
			if stored, err = waiting.answer(ctx); err == nil && !bytes.Equal(stored, success.Output) {
				err = errOtherAnswer
			}
		}
		if err != nil {
			return waiting.interrupted("record the outcome", fmt.Errorf("%w: %w", errNotStored, err))
		}
		return nil
	})
}

// withoutLease returns a run for the same task that waits for each of its writes, and for none of r's.
func (r *Run) withoutLease() *Run {
	caller := r.Caller
	caller.Lease, caller.Progress = schema.Lease{}, nil
	return r.NewRun(caller)
}
