package admin

import (
	"context"
	"time"
)

const (
	// defaultPatience bounds a read, and each batch of an action.
	defaultPatience = time.Minute
	// selectionFactor gives an action that much more time to read all that its filter selects.
	selectionFactor = 10
)

// bounded keeps a server that has gone silent from holding the caller for ever.
// A caller that needs longer sets a deadline of its own.
func (a *Admin) bounded(ctx context.Context, factor time.Duration) (context.Context, context.CancelFunc) {
	if _, set := ctx.Deadline(); set {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, factor*a.patience)
}
