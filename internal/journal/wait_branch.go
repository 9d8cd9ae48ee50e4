package journal

import (
	"context"
)

// branch is a line of work in a run. Agent loops swallow errors, so a branch that
// has been told to wait must be kept from acting on that error. So must the
// branches above it, to which the error may be passed. Its siblings go on.
type branch struct {
	parent *branch
	// refusal is why it starts nothing new. The run's lock guards it.
	refusal error
}

type branchKey struct{ run *Waits }

func (r *Waits) branch(ctx context.Context) *branch {
	if b, ok := ctx.Value(branchKey{r}).(*branch); ok {
		return b
	}
	return &r.trunk
}

// Branches returns n contexts, each for a new branch below that of ctx.
func (r *Waits) Branches(ctx context.Context, n int) []context.Context {
	r.mu.Lock()
	defer r.mu.Unlock()
	parent, contexts := r.branch(ctx), make([]context.Context, n)
	for i := range contexts {
		contexts[i] = context.WithValue(ctx, branchKey{r}, &branch{parent: parent, refusal: parent.refusal})
	}
	return contexts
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
