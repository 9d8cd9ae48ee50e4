package telemetry

import (
	"cmp"
	"context"
	"encoding/hex"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Task is what a task's span and metrics say about it.
type Task struct {
	Identity    semel.Identity
	Fingerprint []byte
	Message     *schema.Message
	// Route is the handler's subject pattern, or the kind of request. Unlike a
	// subject, it is safe as a label.
	Route   string
	Request bool

	Attempt int
	Outcome string
	Reason  schema.Reason
	Err     error
	Took    time.Duration
}

// errorType is empty for a task that did not fail. One that asked to wait did not.
func (t *Task) errorType() string {
	if t.Err == nil || t.Reason == schema.ReasonSnoozed {
		return ""
	}
	return cmp.Or(string(t.Reason), t.Outcome)
}

// headerFirstSpan names the first span of a message that came with no trace. It
// is kept with the parked copy.
const headerFirstSpan = "X-Semel-First-Span"

// StartTask continues the trace and the baggage in the task's headers. A request
// that already has them, from the server's own instrumentation, keeps those.
// Give the span to the handler with [WithTask].
func (t *Telemetry) StartTask(ctx context.Context, task *Task) trace.Span {
	header := task.Message.Header
	if !task.Request && trace.SpanContextFromContext(ctx).IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{}) // Not a child of whatever started the worker.
	}
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = Extract(ctx, header)
	}
	if !task.Request || baggage.FromContext(ctx).Len() == 0 {
		ctx = extractBaggage(ctx, header)
	}
	var span trace.Span
	if task.Request {
		_, span = t.tracer.Start(ctx, "process "+task.Route, trace.WithSpanKind(trace.SpanKindInternal))
	} else {
		span = t.startMessage(ctx, task)
	}
	carried := baggage.FromContext(ctx)
	if root := cmp.Or(task.Identity.Root, task.Identity.Key); root != "" && span.IsRecording() {
		carried = withRootKey(carried, root)
	}
	if carried.Len() == 0 {
		return span
	}
	return &taskSpan{span, carried}
}

// startMessage gives the messaging attributes at the start, where a sampler sees
// them. The runs of a message that came with no trace share the first one's. They
// link to the first run and are not its children, since a crash may have kept
// its span from being exported.
func (t *Telemetry) startMessage(ctx context.Context, task *Task) trace.Span {
	options := t.processStart.options(task.Message.Subject, task.Route, func() []trace.SpanStartOption {
		return []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(messaging("process",
			destination(task.Message.Subject),
			attribute.String("messaging.destination.template", task.Route),
			attribute.String("messaging.consumer.group.name", t.consumer))...)}
	})
	header := task.Message.Header
	isFirst := !trace.SpanContextFromContext(ctx).IsValid()
	if noted := header[headerFirstSpan]; isFirst && noted != nil {
		first := trace.SpanContextFromContext(Extract(ctx, map[string][]string{"traceparent": noted}))
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{}.WithTraceID(first.TraceID()))
		options = append(options, trace.WithLinks(trace.Link{SpanContext: first}))
		isFirst = false
	}
	ctx, span := t.tracer.Start(ctx, "process "+task.Route, options...)
	if isFirst && header != nil && span.SpanContext().IsValid() {
		own := map[string][]string{}
		Inject(ctx, own)
		header[headerFirstSpan] = own["traceparent"]
	}
	return span
}

// EndTask ends the span and counts the outcome.
func (t *Telemetry) EndTask(ctx context.Context, span trace.Span, task *Task) {
	t.countTask(trace.ContextWithSpan(ctx, span), task) // An exemplar then leads to the task.
	if span.IsRecording() {
		identify(span, t.consumer, task.Identity)
		searchable(span,
			attribute.String("fingerprint", hex.EncodeToString(task.Fingerprint)),
			attribute.Int("attempt", task.Attempt),
			attribute.String("outcome", task.Outcome),
			attribute.Bool("duplicate", task.Outcome == "duplicate"),
			attribute.Bool("success_after_retry", task.Outcome == "done" && task.Attempt > 1))
		if task.Reason != "" {
			searchable(span, attribute.String("reason", string(task.Reason)))
		}
		fail(span, task.errorType(), task.Err)
	}
	span.End()
}

// send is the span of a publish, with what End needs to measure it.
type send struct {
	trace.Span
	telemetry *Telemetry
	start     time.Time
}

// StartSend starts the span of one publish, in the trace that emitted it.
func (t *Telemetry) StartSend(ctx context.Context, sender string, messageID pg.ID, m *schema.Message) trace.Span {
	ctx = Extract(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), m.Header)
	// A subject may hold an id, so it is no part of the name.
	_, span := t.tracer.Start(ctx, "send", t.sendStart.options(m.Subject, "", func() []trace.SpanStartOption {
		return []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(messaging("send", destination(m.Subject))...)}
	})...)
	if span.IsRecording() {
		id, _ := semel.FromHeader(m.Header) // It was checked when enqueued.
		identify(span, sender, id)
		span.SetAttributes(attribute.String("messaging.message.id", messageID.String()))
	}
	return &send{Span: span, telemetry: t, start: time.Now()}
}

// StartEffect starts the span of one call.
func (t *Telemetry) StartEffect(ctx context.Context, name, label string, reference pg.ID, attempt int) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, "effect "+name)
	if span.IsRecording() {
		identify(span, t.consumer, semel.FromContext(ctx))
		searchable(span, attribute.String("effect.name", name), attribute.String("effect.label", label),
			attribute.String("effect.reference", reference.String()), attribute.Int("attempt", attempt))
	}
	return ctx, span
}

// StartStep starts the span of a memo that is made, or of a transaction in mid-task. kind says which.
func (t *Telemetry) StartStep(ctx context.Context, kind, name string) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, kind) // A name may have a number in it, for each turn of a loop.
	if span.IsRecording() {
		identify(span, t.consumer, semel.FromContext(ctx))
		searchable(span, attribute.String("step.name", name))
	}
	return ctx, span
}

// End ends the span of a publish or a step.
func End(span trace.Span, outcome string, err error) {
	errorType := ""
	if err != nil {
		errorType = outcome
	}
	if s, ok := span.(*send); ok {
		s.telemetry.countSend(errorType, time.Since(s.start))
	}
	if span.IsRecording() {
		searchable(span, attribute.String("outcome", outcome))
		fail(span, errorType, err)
	}
	span.End()
}

func fail(span trace.Span, errorType string, err error) {
	if errorType != "" {
		span.SetAttributes(attribute.String("error.type", errorType))
		span.SetStatus(codes.Error, text.Clip(redact.Text(err.Error()), 512))
	}
}

// lastStart keeps the options of the last span of a kind. Making them for each
// message would be an eighth of all that a batch allocates, even with no tracing.
type lastStart struct{ atomic.Pointer[start] }

type start struct {
	subject, route string
	options        []trace.SpanStartOption
}

func (l *lastStart) options(subject, route string, build func() []trace.SpanStartOption) []trace.SpanStartOption {
	last := l.Load()
	if last == nil || last.subject != subject || last.route != route {
		last = &start{subject, route, slices.Clip(build())}
		l.Store(last)
	}
	return last.options
}

func messaging(operation string, more ...attribute.KeyValue) []attribute.KeyValue {
	return append([]attribute.KeyValue{
		attribute.String("messaging.system.name", "nats"),
		attribute.String("messaging.system", "nats"), // Its name before the conventions' 1.45, for backends that know only that.
		attribute.String("messaging.operation.name", operation),
		attribute.String("messaging.operation.type", operation),
	}, more...)
}

func destination(subject string) attribute.KeyValue {
	return attribute.String("messaging.destination.name", text.Safe(subject))
}

func identify(span trace.Span, consumer string, id semel.Identity) {
	root := cmp.Or(id.Root, id.Key)
	searchable(span, attribute.String("consumer", consumer), attribute.String("key", id.Key), attribute.String("root_key", root),
		attribute.String("scope", id.Scope), attribute.String("hop", id.Hop))
	if root != "" {
		span.SetAttributes(attribute.String("langfuse.trace.metadata.semel_root_key", root))
	}
}

// searchable sets attributes under "semel.", and again under the prefixes that
// Langfuse and LangSmith index: neither can filter by an attribute of ours. The
// copies are strings, as their metadata filters compare text.
func searchable(span trace.Span, attributes ...attribute.KeyValue) {
	all := make([]attribute.KeyValue, 0, 3*len(attributes))
	for _, a := range attributes {
		all = append(all, attribute.KeyValue{Key: "semel." + a.Key, Value: a.Value})
		if value := a.Value.String(); value != "" {
			name := "semel_" + strings.ReplaceAll(string(a.Key), ".", "_")
			all = append(all, attribute.String("langfuse.observation.metadata."+name, value), attribute.String("langsmith.metadata."+name, value))
		}
	}
	span.SetAttributes(all...)
}
