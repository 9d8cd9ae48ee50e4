package telemetry_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/semel/semel/consumer"
)

// onlyMessaging samples the spans that have a system and a destination when they start.
type onlyMessaging struct{}

func (onlyMessaging) Description() string { return "only messaging" }

func (onlyMessaging) ShouldSample(p sdktrace.SamplingParameters) sdktrace.SamplingResult {
	set := attribute.NewSet(p.Attributes...)
	if set.HasValue("messaging.system") && set.HasValue("messaging.destination.name") {
		return sdktrace.SamplingResult{Decision: sdktrace.RecordAndSample}
	}
	return sdktrace.SamplingResult{Decision: sdktrace.Drop}
}

func TestASamplerSeesTheMessagingAttributes(t *testing.T) {
	r := newRig(t, sdktrace.WithSampler(onlyMessaging{}))
	consumer.Handle(r.worker, "tasks.order", failOnce)
	r.run()
	r.submit(t.Context(), "tasks.order", "k1", "a")
	r.span("process tasks.order", attrs{"semel.outcome": "done"})
	r.span("send", attrs{"messaging.destination.name": "events.finished"})
}

// copyBaggage puts the baggage on every span, as OpenTelemetry's baggagecopy does.
type copyBaggage struct{ sdktrace.SpanProcessor }

func (copyBaggage) OnStart(ctx context.Context, span sdktrace.ReadWriteSpan) {
	for _, member := range baggage.FromContext(ctx).Members() {
		span.SetAttributes(attribute.String(member.Key(), member.Value()))
	}
}

func (r *rig) withBaggage(value string) context.Context {
	carried, err := baggage.Parse(value)
	r.must(err)
	return baggage.ContextWithBaggage(r.t.Context(), carried)
}

func TestBaggageAndTheRootKeyCrossTheOutboxAndParking(t *testing.T) {
	r := newRig(t, sdktrace.WithSpanProcessor(copyBaggage{sdktrace.NewSimpleSpanProcessor(nil)}))
	consumer.Handle(r.worker, "tasks.plan", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		task.Emit("ask", "tasks.ask", task.Data)
		return "", nil
	})
	consumer.HandleLong(r.worker, "tasks.ask", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		if task.Attempt == 1 {
			return "", errors.New("not yet")
		}
		_, span := r.traces.Tracer("model").Start(ctx, "chat")
		span.End()
		return "", nil
	})
	r.run()
	r.submit(r.withBaggage("session=s%201"), "tasks.plan", "root, with ü", "a")
	r.span("chat", attrs{"session": "s 1", "semel.root_key": "root, with ü", "langsmith.metadata.semel_root_key": "root, with ü"})
	if got := r.Messages("TASKS")[1].Header.Get("baggage"); got != "session=s%201" {
		t.Errorf("the emitted message has the baggage %q", got)
	}
}

func TestBaggageIsLeftOutOfAMessageThatHasNoRoomForIt(t *testing.T) {
	r := newRig(t)
	r.submit(r.withBaggage("note="+strings.Repeat("n", 4000)), "tasks.plan", "k1", strings.Repeat("a", 1<<20-2000))
	if got := r.Messages("TASKS")[0].Header.Get("baggage"); got != "" {
		t.Errorf("the message has %d bytes of baggage", len(got))
	}
}
