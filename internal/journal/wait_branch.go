package journal

import (
	"context"
	"sync"
)

// branch is a line of work in a run. Agent loops swallow errors, so a branch that
// has been told to wait must be kept from acting on that error. So must the
// branches above it, to which the error may be passed. Its siblings go on.
type branch struct {
	parent *branch
	// fork is the same for siblings.
	fork *fork
	// pauses counts what the branch is waiting for: its own branches, or the guard.
	pauses int
	// refusal is why it starts nothing new. The run's lock guards it.
	refusal error
}

// fork is one call of Fork. It counts the branches that are not over.
type fork struct{ left int }

// isBeside reports whether two branches are siblings, or lie below siblings.
func (b *branch) isBeside(other *branch) bool {
	for ; b != nil && b.fork != nil; b = b.parent {
		for o := other; o != nil; o = o.parent {
			if o.fork == b.fork {
				return o != b
			}
		}
	}
	return false
}

// branchOf returns nil if the run cannot have branches.
func (r *Run) branchOf(ctx context.Context) *branch {
	if r.waits == nil {
		return nil
	}
	return r.waits.branch(ctx)
}

type branchKey struct{ run *Waits }

func (r *Waits) branch(ctx context.Context) *branch {
	if b, ok := ctx.Value(branchKey{r}).(*branch); ok {
		return b
	}
	return &r.trunk
}

// Fork calls run for each of n new branches below that of ctx, concurrently, and waits for them all.
func (r *Waits) Fork(ctx context.Context, n int, run func(ctx context.Context, i int)) {
	if n == 0 {
		return
	}
	parent, siblings := r.branch(ctx), &fork{left: n}
	r.mu.Lock()
	refusal := parent.refusal
	r.running += n
	r.addPauses(parent, 1)
	r.mu.Unlock()

	var all sync.WaitGroup
	for i := range n {
		b := &branch{parent: parent, fork: siblings, refusal: refusal}
		all.Go(func() {
			defer r.end(b)
			run(context.WithValue(ctx, branchKey{r}, b), i)
		})
	}
	all.Wait()
}

// end pauses a branch for good. The last of its siblings to end lets their parent go on.
func (r *Waits) end(b *branch) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.addPauses(b, 1)
	if b.fork.left--; b.fork.left == 0 {
		r.addPauses(b.parent, -1)
	}
}

// pause counts the branch of ctx as not running, until resume is called. r may be nil.
func (r *Waits) pause(ctx context.Context) (resume func()) {
	if r == nil {
		return func() {}
	}
	add := func(n int) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.addPauses(r.branch(ctx), n)
	}
	add(1)
	return func() { add(-1) }
}

func (r *Waits) addPauses(b *branch, n int) {
	was := b.pauses
	b.pauses += n
	if b != &r.trunk && (was == 0 || b.pauses == 0) {
		r.running -= n
	}
}

// hasRunningBranch reports whether a branch may yet get further by itself. r may be nil.
func (r *Waits) hasRunningBranch() bool {
	if r == nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.running > 0
}

// Refusal says why the branch of ctx may start nothing new.
func (r *Waits) Refusal(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.branch(ctx).refusal
}

func (r *Waits) stop(ctx context.Context, why error) {
	Withhold(ctx, why)
	r.mu.Lock()
	defer r.mu.Unlock()
	for b := r.branch(ctx); b != nil && b.refusal == nil; b = b.parent {
		b.refusal = why
	}
}
