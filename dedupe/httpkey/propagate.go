package httpkey

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/rpc"
	"github.com/semel/semel/internal/telemetry"
)

// Child returns the context for one request through [Transport], as a new
// operation. Its key is derived from the task in ctx and the name, so two names
// never collide and a retry of either does. The name says which of the task's
// calls this is ("reserve-"+sku), and never holds a time or an attempt number.
func Child(ctx context.Context, name string) context.Context {
	return rpc.WithCall(ctx, rpc.Call{Name: name})
}

// Handoff is [Child] for passing the same operation to another agent: the key
// stays, and the hop is derived from the name. It needs [Transport.Propagate].
func Handoff(ctx context.Context, name string) context.Context {
	return rpc.WithCall(ctx, rpc.Call{Name: name, Handoff: true})
}

// identify sets the identity headers of req.
func identify(req *http.Request, propagate bool) error {
	ctx := req.Context()
	call, named := rpc.CallFrom(ctx)
	if call.Handoff && !propagate {
		return errors.New("a handoff needs Transport.Propagate, since its hop must reach the receiver")
	}
	if !propagate && !named {
		maps.DeleteFunc(req.Header, func(name string, _ []string) bool { return private(name) })
		return nil
	}
	own, err := semel.FromHeader(req.Header)
	if err != nil && !errors.Is(err, semel.ErrNoKey) {
		return err
	}
	id, err := rpc.Outgoing(ctx, own.Key)
	if safe(req.Method) && !named && own.Key == "" && (err == nil || errors.Is(err, rpc.ErrUnnamed)) {
		id, err = semel.Identity{Scope: id.Scope}, nil // A read needs no key.
	}
	if err != nil {
		return err
	}
	if !propagate {
		semel.Identity{Key: id.Key}.SetHeader(req.Header)
		return nil
	}
	if own != (semel.Identity{Key: own.Key}) {
		return errors.New("the request sets Semel- headers of its own; put the identity in its context with semel.NewContext")
	}
	id.SetHeader(req.Header)
	telemetry.Inject(ctx, req.Header)
	return nil
}

// private reports whether a header holds a part of an identity other than the key.
func private(name string) bool {
	for _, header := range [...]string{semel.HeaderScope, semel.HeaderHop, semel.HeaderRoot, semel.HeaderParent} {
		if strings.EqualFold(name, header) {
			return true
		}
	}
	return false
}
