package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// HeaderBaggage is the header of W3C Baggage.
const HeaderBaggage = "baggage"

// rootKeyMembers hold the root key in a handler's baggage. A span processor can
// copy them to the spans that other libraries make, such as a model call's.
var rootKeyMembers = [...]string{"semel.root_key", "langfuse.trace.metadata.semel_root_key", "langsmith.metadata.semel_root_key"}

// taskSpan is a task's span with the baggage that its handler gets.
type taskSpan struct {
	trace.Span
	baggage baggage.Baggage
}

// WithTask returns ctx with a span from [Telemetry.StartTask], and its task's baggage.
func WithTask(ctx context.Context, span trace.Span) context.Context {
	if task, ok := span.(*taskSpan); ok {
		ctx, span = baggage.ContextWithBaggage(ctx, task.baggage), task.Span
	}
	return trace.ContextWithSpan(ctx, span)
}

// Baggage is that of ctx as a header's value. The root key is left out, since it
// has a header of its own.
func Baggage(ctx context.Context) string {
	carried := baggage.FromContext(ctx)
	if carried.Len() == 0 {
		return ""
	}
	for _, name := range rootKeyMembers {
		carried = carried.DeleteMember(name)
	}
	return carried.String()
}

// InjectBaggage writes the baggage of ctx into header, unless it has its own.
func InjectBaggage(ctx context.Context, header map[string][]string) {
	if value := Baggage(ctx); value != "" && Header(header, HeaderBaggage) == "" {
		carrier(header).Set(HeaderBaggage, value)
	}
}

func extractBaggage(ctx context.Context, header map[string][]string) context.Context {
	return propagation.Baggage{}.Extract(ctx, carrier(header))
}

func withRootKey(carried baggage.Baggage, root string) baggage.Baggage {
	for _, name := range rootKeyMembers {
		member, err := baggage.NewMemberRaw(name, root)
		if err != nil {
			return carried
		}
		carried, _ = carried.SetMember(member) // It fails only for an invalid member.
	}
	return carried
}
