// Package meant tells a scope that was given as empty from one that was forgotten.
package meant

import "context"

type emptyScopeKey struct{}

// EmptyScope returns a context in which an empty scope is no oversight.
func EmptyScope(ctx context.Context) context.Context {
	return context.WithValue(ctx, emptyScopeKey{}, true)
}

// IsEmptyScope reports whether ctx comes from [EmptyScope].
func IsEmptyScope(ctx context.Context) bool { return ctx.Value(emptyScopeKey{}) != nil }
