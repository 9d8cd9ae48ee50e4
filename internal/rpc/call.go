// Package rpc is what httpkey, grpckey and the proxy share: the identity that a
// call is sent under, and the way of a request through the engine.
package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/engine"
)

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

// CallFrom returns the call that ctx names.
func CallFrom(ctx context.Context) (Call, bool) {
	call, ok := ctx.Value(callKey{}).(Call)
	return call, ok
}

// ErrUnnamed means that a handler made a call with neither a name nor a key.
var ErrUnnamed = errors.New("the call has no key; name it with Child or Handoff, so that a retry of the task sends the same one")

// Outgoing returns the identity of a call made under ctx. The key is one that
// the caller has put on the call itself, or empty. Where there is no key to
// send, the identity has only a scope.
func Outgoing(ctx context.Context, key string) (semel.Identity, error) {
	id, run := semel.FromContext(ctx), engine.RunFrom(ctx)
	call, named := CallFrom(ctx)
	switch {
	case named && key != "":
		return id, fmt.Errorf("call %q has both a name and a key of its own; give it only one", call.Name)
	case named:
		return call.derive(id, run)
	case key != "":
		next := semel.Identity{Scope: id.Scope}
		if id.Key != "" {
			next = id.Child("", "")
		}
		next.Key = key
		return next, next.Validate()
	case id.Key == "":
		return scopeOnly(id)
	case run != nil && run.Task != nil && run.Task.Identity.Key == id.Key && run.Task.Identity.Hop == id.Hop:
		// Under the task's own identity, all of its calls would be one.
		next, err := scopeOnly(id)
		if err == nil {
			err = ErrUnnamed
		}
		return next, err
	}
	return id, id.Validate()
}

func scopeOnly(id semel.Identity) (semel.Identity, error) {
	return semel.Identity{Scope: id.Scope}, semel.Identity{Key: "-", Scope: id.Scope}.Validate()
}

func (c Call) derive(id semel.Identity, run *engine.Run) (semel.Identity, error) {
	if err := engine.CheckName("the call's name", c.Name); err != nil {
		return id, err
	}
	if err := id.Validate(); err != nil {
		return id, fmt.Errorf("call %q needs a handler's context, or one from semel.WithKey: %w", c.Name, err)
	}
	var sender string
	if run != nil {
		sender = run.Engine.Name
	}
	if c.Handoff {
		return id.Handoff(sender, c.Name), nil
	}
	return id.Child(sender, c.Name), nil
}
