package programs

import (
	"context"

	"github.com/semel/semel/await"
)

// Drill follows a run from inside its process, and may crash it with a panic or change its code.
type Drill interface {
	// Label returns a call's label and input.
	Label(name string) string
	// AfterStep is told of a step's error, and of the failures that its branch has gone on from.
	AfterStep(behind []string, err error)
	// Stands is told of an act that has succeeded.
	Stands(act string)
	// PassesWithReplay is told of the acts that a branch comes past while it has a replayed failure to return.
	PassesWithReplay(acts []string)
	// HasSent reports whether a child has been started.
	HasSent(name string) bool
	Approved(name, answer string)
	// ForTransaction returns the context for effect.Transact.
	ForTransaction(context.Context) context.Context
	// Parallel stands for await.Parallel.
	Parallel(ctx context.Context, branches ...func(context.Context) error) error
}

type noDrill struct{}

func (noDrill) Label(name string) string                           { return name }
func (noDrill) AfterStep([]string, error)                          {}
func (noDrill) Stands(string)                                      {}
func (noDrill) PassesWithReplay([]string)                          {}
func (noDrill) HasSent(string) bool                                { return false }
func (noDrill) Approved(string, string)                            {}
func (noDrill) ForTransaction(ctx context.Context) context.Context { return ctx }

func (noDrill) Parallel(ctx context.Context, branches ...func(context.Context) error) error {
	return await.Parallel(ctx, branches...)
}
