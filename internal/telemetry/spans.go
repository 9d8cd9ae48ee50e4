package telemetry

import (
	"cmp"
	"context"
	"encoding/hex"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

// Task is what a task's span and metrics say about it.
type Task struct {
	Identity    semel.Identity
	Fingerprint []byte
	Message     *store.Message
	// Route is the handler's subject pattern, or the kind of request. Unlike a
	// subject, it is safe as a label.
	Route   string
	Request bool

	Attempt int
	Outcome string
	Reason  store.Reason
	Err     error
	Took    time.Duration
}

// StartTask continues the trace in the task's headers. A request that already
// has a span, from the server's own instrumentation, continues that.
func (t *Telemetry) StartTask(ctx context.Context, route string, request bool, header map[string][]string) trace.Span {
	kind := trace.SpanKindConsumer
	if request {
		kind = trace.SpanKindInternal
	} else if trace.SpanContextFromContext(ctx).IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{}) // Not a child of whatever started the worker.
	}
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = Extract(ctx, header)
	}
	_, span := t.tracer.Start(ctx, "process "+route, trace.WithSpanKind(kind))
	return span
}

// EndTask ends the span and counts the outcome.
func (t *Telemetry) EndTask(ctx context.Context, span trace.Span, task *Task) {
	t.countTask(ctx, task)
	if span.IsRecording() {
		span.SetAttributes(t.identity(task.Identity)...)
		span.SetAttributes(
			attribute.String("semel.fingerprint", hex.EncodeToString(task.Fingerprint)),
			attribute.Int("semel.attempt", task.Attempt),
			attribute.String("semel.outcome", task.Outcome),
			attribute.Bool("semel.duplicate", task.Outcome == "duplicate"),
			attribute.Bool("semel.success_after_retry", task.Outcome == "done" && task.Attempt > 1))
		if task.Reason != "" {
			span.SetAttributes(attribute.String("semel.reason", string(task.Reason)))
		}
		if !task.Request {
			span.SetAttributes(messaging("process", task.Message.Subject)...)
			span.SetAttributes(attribute.String("messaging.destination.template", task.Route),
				attribute.String("messaging.consumer.group.name", t.consumer))
		}
		fail(span, cmp.Or(string(task.Reason), task.Outcome), task.Err)
	}
	span.End()
}

// StartSend starts the span of one publish, in the trace that emitted it.
func (t *Telemetry) StartSend(ctx context.Context, row *store.Outgoing) trace.Span {
	ctx = Extract(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), row.Message.Header)
	_, span := t.tracer.Start(ctx, "send", trace.WithSpanKind(trace.SpanKindProducer))
	if span.IsRecording() {
		id, _ := semel.FromHeader(row.Message.Header) // It was checked when enqueued.
		span.SetAttributes(t.identity(id)...)
		span.SetAttributes(messaging("send", row.Message.Subject)...)
		span.SetAttributes(attribute.String("messaging.message.id", row.ID.String()), attribute.String("semel.consumer", row.Consumer))
	}
	return span
}

// StartEffect starts the span of one call.
func (t *Telemetry) StartEffect(ctx context.Context, e *store.Effect) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, "effect "+e.Name)
	if span.IsRecording() {
		span.SetAttributes(t.identity(semel.FromContext(ctx))...)
		span.SetAttributes(attribute.String("semel.effect.name", e.Name), attribute.String("semel.effect.label", e.Label),
			attribute.String("semel.effect.reference", e.ID.String()), attribute.Int("semel.attempt", e.Attempt+1))
	}
	return ctx, span
}

// End ends the span of a publish or a call.
func End(span trace.Span, outcome string, err error) {
	if span.IsRecording() {
		span.SetAttributes(attribute.String("semel.outcome", outcome))
		fail(span, outcome, err)
	}
	span.End()
}

func fail(span trace.Span, kind string, err error) {
	if err != nil {
		span.SetAttributes(attribute.String("error.type", kind))
		span.SetStatus(codes.Error, text.Clip(err.Error(), 512))
	}
}

func messaging(operation, subject string) []attribute.KeyValue {
	return []attribute.KeyValue{
		attribute.String("messaging.system", "nats"),
		attribute.String("messaging.operation.name", operation),
		attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.destination.name", text.Safe(subject)),
	}
}

// identity repeats the keys under the names that Langfuse and LangSmith index:
// neither can filter by an attribute of ours.
func (t *Telemetry) identity(id semel.Identity) []attribute.KeyValue {
	root := cmp.Or(id.Root, id.Key)
	return []attribute.KeyValue{
		attribute.String("semel.consumer", t.consumer),
		attribute.String("semel.key", id.Key),
		attribute.String("semel.root_key", root),
		attribute.String("semel.scope", id.Scope),
		attribute.String("semel.hop", id.Hop),
		attribute.String("langfuse.observation.metadata.semel_key", id.Key),
		attribute.String("langfuse.trace.metadata.semel_root_key", root),
		attribute.String("langsmith.metadata.semel_key", id.Key),
		attribute.String("langsmith.metadata.semel_root_key", root),
	}
}
