package httpkey

import (
	"context"
	"maps"
	"net/http"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/telemetry"
)

// Child returns the context for one request through [Transport], as a new
// operation. Its key is derived from the task in ctx and the name, so two names
// never collide and a retry of either does. The name says which of the task's
// calls this is ("reserve-"+sku), and never holds a time or an attempt number.
func Child(ctx context.Context, name string) context.Context {
	return request.WithCall(ctx, request.Call{Name: name})
}

// Handoff is [Child] for passing the same operation to another agent: the key
// stays, and the hop is derived from the name. It needs [Transport.Propagate].
func Handoff(ctx context.Context, name string) context.Context {
	return request.WithCall(ctx, request.Call{Name: name, Handoff: true})
}

// identify sets the identity headers of req.
func identify(req *http.Request, propagate bool) error {
	ctx := req.Context()
	if !propagate && !request.Named(ctx) {
		// The key is the provider's business, and stays as it was written.
		maps.DeleteFunc(req.Header, func(name string, _ []string) bool {
			return request.Claim(name) || strings.EqualFold(name, semel.HeaderHop)
		})
		return nil
	}
	kind := request.Writes
	if request.SafeMethod(req.Method) {
		kind = request.Reads
	}
	id, err := request.Outgoing(ctx, req.Header, propagate, kind)
	if err != nil {
		return err
	}
	if id.SetHeader(req.Header); propagate {
		// In canonical spelling, so that a tracing Base replaces it and adds no second.
		trace := map[string][]string{}
		telemetry.Inject(ctx, trace)
		if req.Header.Get(telemetry.HeaderBaggage) == "" {
			telemetry.InjectBaggage(ctx, trace)
		}
		for name, values := range trace {
			req.Header.Set(name, values[0])
		}
	}
	return nil
}
