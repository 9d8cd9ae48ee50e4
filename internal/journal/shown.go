package journal

import (
	"context"
	"fmt"
	"slices"
)

// shownAnswer is a memo of which the handler has seen a part before it is stored, as of a stream.
type shownAnswer struct {
	branch *branch
	await  func(context.Context) error
}

// NoteShown keeps new acts back until await returns nil, since a rerun could get another answer
// than the one that they follow from. Sibling branches go on. Call stored once the memo stands.
func (r *Run) NoteShown(ctx context.Context, await func(context.Context) error) (stored func()) {
	shown := &shownAnswer{r.branchOf(ctx), await}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.shown = append(r.shown, shown)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.shown = slices.DeleteFunc(r.shown, func(other *shownAnswer) bool { return other == shown })
	}
}

func (r *Run) hasShown() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.shown) > 0
}

func (r *Run) awaitShown(ctx context.Context, act string) error {
	r.mu.Lock()
	all := slices.Clone(r.shown)
	r.mu.Unlock()
	for _, shown := range all {
		if shown.branch.isBeside(r.branchOf(ctx)) {
			continue
		}
		err := shown.await(ctx)
		switch {
		case ctx.Err() != nil:
			return notTaken(ctx, act)
		case err != nil:
			return halt{fmt.Errorf("%s: %w", act, err)}
		}
	}
	return nil
}
