package pace

import (
	"context"
	"sync"
)

// Group is loops that stop together.
type Group struct {
	ctx    context.Context
	cancel context.CancelFunc
	loops  sync.WaitGroup
}

// NewGroup returns a group whose loops end with ctx, or at Stop.
func NewGroup(ctx context.Context) *Group {
	g := new(Group)
	g.ctx, g.cancel = context.WithCancel(ctx)
	return g
}

// Go starts a loop, which must return once its context ends.
func (g *Group) Go(loop func(context.Context)) { g.loops.Go(func() { loop(g.ctx) }) }

// Stop ends the loops and waits for them.
func (g *Group) Stop() {
	g.cancel()
	g.loops.Wait()
}
