package request

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/task"
)

// MaxRetryAfter keeps one wrong answer from putting a task off for years.
const MaxRetryAfter = 24 * time.Hour

// Call names one of a task's outgoing calls.
type Call struct {
	Name string
	// Handoff keeps the task's key. Otherwise the call is a child operation.
	Handoff bool
}

type callKey struct{}

// WithCall returns a context for making the call.
func WithCall(ctx context.Context, call Call) context.Context {
	return context.WithValue(ctx, callKey{}, call)
}

// Kind is what a caller knows of a call's effect.
type Kind int

const (
	// Writes needs a key.
	Writes Kind = iota
	// MayRead is sent with a key if there is one.
	MayRead
	// Reads is sent with a key only if it was given one.
	Reads
)

var errUnnamed = errors.New("the call has no key; name it with Child or Handoff, so that a retry of the task sends the same one")

// Outgoing returns the identity to send with a call made under ctx, which may
// have no key. The header is what the caller has put on the call itself.
func Outgoing(ctx context.Context, header map[string][]string, propagate bool, kind Kind) (semel.Identity, error) {
	own, err := semel.FromHeader(header)
	if err != nil && !errors.Is(err, semel.ErrNoKey) {
		return own, err
	}
	id, run := semel.FromContext(ctx), task.RunFrom(ctx)
	call, named := ctx.Value(callKey{}).(Call)
	switch {
	case named && own.Key != "":
		return id, fmt.Errorf("call %q has both a name and a key of its own; give it only one", call.Name)
	case call.Handoff && !propagate:
		return id, fmt.Errorf("handoff %q needs Propagate, since its hop must reach the receiver", call.Name)
	case named && !propagate:
		id, err = call.derive(ctx, id)
		return semel.Identity{Key: id.Key}, err
	case !propagate:
		return semel.Identity{Key: own.Key}, nil
	case own != semel.Identity{Key: own.Key}:
		return id, errors.New("the call sets Semel- headers of its own; put the identity in its context with semel.NewContext")
	case named:
		return call.derive(ctx, id)
	case own.Key != "":
		id = id.Child("", "") // For its scope and lineage.
		id.Key = own.Key
		return id, id.Validate()
	}
	// Under the task's own identity, all of its calls would be one.
	tasks := run != nil && run.Identity.Key == id.Key && run.Identity.Hop == id.Hop
	switch {
	case tasks && kind == Writes:
		return id, errUnnamed
	case tasks, id.Key == "", kind == Reads:
		return scopeOnly(id)
	}
	return id, id.Validate()
}

// Named reports whether ctx names a call.
func Named(ctx context.Context) bool { return ctx.Value(callKey{}) != nil }

func scopeOnly(id semel.Identity) (semel.Identity, error) {
	return semel.Identity{Scope: id.Scope}, semel.Identity{Key: "-", Scope: id.Scope}.Validate()
}

func (c Call) derive(ctx context.Context, id semel.Identity) (semel.Identity, error) {
	if err := text.CheckName("the call's name", c.Name); err != nil {
		return id, err
	}
	if err := id.Validate(); err != nil {
		return id, fmt.Errorf("call %q needs a handler's context, or one from semel.WithKey: %w", c.Name, err)
	}
	var sender string
	if run := journal.FromContext(ctx); run != nil {
		sender = run.Consumer
	}
	if c.Handoff {
		return id.Handoff(sender, c.Name), nil
	}
	return id.Child(sender, c.Name), nil
}
