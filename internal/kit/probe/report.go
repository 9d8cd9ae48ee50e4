package probe

import (
	"context"
)

type listenerKey struct{}

// WithReports returns a context under which listen is told of the slips that
// Semel finds in handlers.
func WithReports(ctx context.Context, listen func(problem error)) context.Context {
	return context.WithValue(ctx, listenerKey{}, listen)
}

// Report tells the listener in ctx, if there is one.
func Report(ctx context.Context, problem error) {
	if listen, ok := ctx.Value(listenerKey{}).(func(error)); ok {
		listen(problem)
	}
}
