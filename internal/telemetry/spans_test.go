package telemetry_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func failOnce(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
	if task.Attempt == 1 {
		return "", errors.New("not yet")
	}
	task.Emit("finished", "events.finished", task.Data)
	return "", nil
}

func wantParent(t *testing.T, child tracetest.SpanStub, parent trace.SpanContext) {
	t.Helper()
	if child.SpanContext.TraceID() != parent.TraceID() || child.Parent.SpanID() != parent.SpanID() {
		t.Errorf("%s is in trace %s below %s, want trace %s below %s",
			child.Name, child.SpanContext.TraceID(), child.Parent.SpanID(), parent.TraceID(), parent.SpanID())
	}
}

func TestSpansOfARetryADuplicateAndAConflict(t *testing.T) {
	r := newRig(t)
	consumer.Handle(r.worker, "tasks.order.*", failOnce)
	r.run()
	ctx, entry := r.traces.Tracer("test").Start(semel.WithScope(t.Context(), "acme"), "entry")
	r.submit(ctx, "tasks.order.7", "k1", "a")

	const name = "process tasks.order.*"
	first := r.span(name, attrs{"semel.outcome": "parked", "semel.reason": "failed", "semel.attempt": "1",
		"semel.success_after_retry": "false", semconv.ErrorTypeKey: "failed"})
	second := r.span(name, attrs{
		"semel.key": "k1", "semel.root_key": "k1", "semel.scope": "acme", "semel.consumer": "agent",
		"semel.fingerprint": hex.EncodeToString(testenv.Value[[]byte](r.Env, `SELECT fingerprint FROM semel.task_keys`)),
		"semel.outcome":     "done", "semel.attempt": "2", "semel.duplicate": "false", "semel.success_after_retry": "true",
		"semel.reason": "", semconv.ErrorTypeKey: "",

		semconv.MessagingSystemNameKey: "nats", "messaging.system": "nats", semconv.MessagingOperationNameKey: "process", semconv.MessagingOperationTypeKey: "process",
		semconv.MessagingDestinationNameKey: "tasks.order.7", semconv.MessagingDestinationTemplateKey: "tasks.order.*",
		semconv.MessagingConsumerGroupNameKey: "agent",

		"langfuse.observation.metadata.semel_key": "k1", "langfuse.trace.metadata.semel_root_key": "k1",
		"langfuse.observation.metadata.semel_success_after_retry": "true",
		"langsmith.metadata.semel_key":                            "k1", "langsmith.metadata.semel_root_key": "k1",
	})
	if first.Status.Code != codes.Error || second.Status.Code != codes.Unset || second.SpanKind != trace.SpanKindConsumer {
		t.Errorf("statuses %v and %v, kind %v", first.Status, second.Status, second.SpanKind)
	}
	wantParent(t, first, entry.SpanContext())
	wantParent(t, second, entry.SpanContext())

	send := r.span("send", attrs{"semel.root_key": "k1", "semel.consumer": "agent", "semel.outcome": "sent",
		semconv.MessagingOperationTypeKey: "send", semconv.MessagingDestinationNameKey: "events.finished"})
	wantParent(t, send, second.SpanContext)
	if id := r.Messages("EVENTS")[0].Header.Get("Nats-Msg-Id"); send.SpanKind != trace.SpanKindProducer || !(attrs{semconv.MessagingMessageIDKey: id}).in(send.Attributes) {
		t.Errorf("the send of %s: kind %v, attributes %v", id, send.SpanKind, send.Attributes)
	}

	r.submit(ctx, "tasks.order.7", "k1", "a")
	r.span(name, attrs{"semel.outcome": "duplicate", "semel.duplicate": "true", "semel.success_after_retry": "false",
		"langsmith.metadata.semel_duplicate": "true", semconv.ErrorTypeKey: ""})
	r.submit(ctx, "tasks.order.7", "k1", "b")
	r.span(name, attrs{"semel.outcome": "conflict", "semel.duplicate": "false", semconv.ErrorTypeKey: "conflict"})
}

func TestAnUntracedMessageKeepsOneTraceAcrossParking(t *testing.T) {
	r := newRig(t)
	consumer.Handle(r.worker, "tasks.order", failOnce)
	r.run()
	r.submit(t.Context(), "tasks.order", "k1", "a")
	first := r.span("process tasks.order", attrs{"semel.outcome": "parked"})
	second := r.span("process tasks.order", attrs{"semel.outcome": "done"})
	linked := len(second.Links) == 1 && second.Links[0].SpanContext.SpanID() == first.SpanContext.SpanID()
	// A crash can keep the first span from being exported, so nothing may hang under it.
	if second.SpanContext.TraceID() != first.SpanContext.TraceID() || second.Parent.HasSpanID() || !linked {
		t.Errorf("the rerun is in trace %s below %s, with the links %v", second.SpanContext.TraceID(), second.Parent.SpanID(), second.Links)
	}
}

func TestASnoozeIsNoError(t *testing.T) {
	r := newRig(t)
	consumer.Handle(r.worker, "tasks.wait", func(context.Context, pgx.Tx, *consumer.Task[string]) (string, error) {
		return "", semel.Snooze(time.Hour)
	})
	r.run()
	r.submit(t.Context(), "tasks.wait", "k1", "a")
	if s := r.span("process tasks.wait", attrs{"semel.reason": "snoozed", semconv.ErrorTypeKey: ""}); s.Status.Code != codes.Unset {
		t.Errorf("status %v", s.Status)
	}
}

// submitTenTraced sends the keys k0 to k9, each in a trace of its own, and returns the spans that sent them.
func (r *rig) submitTenTraced(subject string) map[string]trace.SpanContext {
	entries := map[string]trace.SpanContext{}
	for i := range 10 {
		ctx, entry := r.traces.Tracer("test").Start(r.t.Context(), "entry")
		key := fmt.Sprint("k", i)
		entries[key] = entry.SpanContext()
		r.submit(ctx, subject, key, "a")
	}
	return entries
}

func TestEachTaskOfABatchStaysInItsOwnTrace(t *testing.T) {
	r := newRig(t)
	consumer.HandleBatch(r.worker, "tasks.bulk", func(_ context.Context, _ pgx.Tx, tasks []*consumer.Task[string]) ([]string, error) {
		for _, task := range tasks {
			task.Emit("finished", "events.finished", task.Data)
		}
		return make([]string, len(tasks)), nil
	})
	entries := r.submitTenTraced("tasks.bulk")
	r.run()
	for key, entry := range entries {
		task := r.span("process tasks.bulk", attrs{"semel.key": key, "semel.outcome": "done"})
		wantParent(t, task, entry)
		wantParent(t, r.span("send", attrs{"semel.root_key": key}), task.SpanContext)
	}
}

func TestEachPipelinedTaskIsCountedOnceInItsOwnTrace(t *testing.T) {
	r := newRig(t)
	consumer.HandlePipelined(r.worker, "tasks.write", func(_ context.Context, writes *consumer.Writes, task *consumer.Task[string]) (string, error) {
		writes.Exec(`SELECT $1::text`, task.Data)
		task.Emit("finished", "events.finished", task.Data)
		if task.Key == "k3" {
			writes.Exec(`SELECT $1::text`, "\x00") // It fails in the pipeline, and again alone.
		}
		return "", nil
	})
	entries := r.submitTenTraced("tasks.write")
	r.run()
	wantParent(t, r.span("process tasks.write", attrs{"semel.key": "k3", "semel.reason": "permanent"}), entries["k3"])
	delete(entries, "k3")
	for key, entry := range entries {
		task := r.span("process tasks.write", attrs{"semel.key": key, "semel.outcome": "done", "semel.attempt": "1"})
		wantParent(t, task, entry)
		wantParent(t, r.span("send", attrs{"semel.root_key": key}), task.SpanContext)
	}
	r.submit(t.Context(), "tasks.write", "k0", "a")
	r.metric("semel.duplicates", attrs{"semel.consumer": "agent"}, exactly(1))
	r.metric("semel.tasks", attrs{"semel.route": "tasks.write", "semel.outcome": "done"}, exactly(9))
	r.metric("semel.tasks", attrs{"semel.outcome": "parked", "semel.reason": "permanent"}, exactly(1))
}

// enqueuer is a gRPC service that starts a task through the outbox.
type enqueuer struct {
	testpb.UnimplementedTestServiceServer
	box *outbox.Outbox
}

func (e enqueuer) EmptyCall(ctx context.Context, empty *testpb.Empty) (*testpb.Empty, error) {
	tx, err := grpckey.Tx(ctx)
	if err == nil {
		_, err = e.box.Emit(ctx, tx, "last", "tasks.last", "z")
	}
	return empty, err
}

func (r *rig) grpcService() testpb.TestServiceClient {
	box, err := outbox.New(outbox.Config{Name: "stock"})
	r.must(err)
	keys, err := grpckey.New(grpckey.Config{Pool: r.Pool, Name: "stock", Trust: func(context.Context) bool { return true },
		TracerProvider: r.traces, MeterProvider: r.metrics})
	r.must(err)
	server := grpc.NewServer(grpc.UnaryInterceptor(keys.Intercept))
	testpb.RegisterTestServiceServer(server, enqueuer{box: box})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	go func() { _ = server.Serve(listener) }()
	r.t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(grpckey.Client{Propagate: true}.Intercept))
	r.must(err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return testpb.NewTestServiceClient(conn)
}

// The way: NATS, the outbox, NATS, an effect over HTTP, gRPC, the outbox, NATS, parking.
func TestOneTraceCrossesEveryTransport(t *testing.T) {
	r := newRig(t)
	stock := r.grpcService()
	keys, err := httpkey.New(httpkey.Config{Pool: r.Pool, Name: "shop", Trust: func(*http.Request) bool { return true },
		TracerProvider: r.traces, MeterProvider: r.metrics})
	r.must(err)
	shop := httptest.NewServer(keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if _, err := stock.EmptyCall(grpckey.Child(req.Context(), "reserve"), &testpb.Empty{}); err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
		}
	})))
	t.Cleanup(shop.Close)
	client := &http.Client{Transport: &httpkey.Transport{Base: shop.Client().Transport, Propagate: true}}
	buy := effect.Effect[string, string]{Name: "buy", Call: func(ctx context.Context, _, in string) (string, error) {
		req, err := http.NewRequestWithContext(httpkey.Child(ctx, "buy"), http.MethodPost, shop.URL+"/orders/k1", strings.NewReader(in))
		if err != nil {
			return "", err
		}
		resp, err := client.Do(req)
		if err != nil {
			return "", err
		}
		defer resp.Body.Close()
		return "", httpkey.Check(resp)
	}}
	consumer.Handle(r.worker, "tasks.first", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		task.Handoff("next", "tasks.second", task.Data)
		return "", nil
	})
	consumer.HandleLong(r.worker, "tasks.second", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		return buy.Do(ctx, "order", task.Data)
	})
	consumer.Handle(r.worker, "tasks.last", failOnce)
	r.run()
	ctx, entry := r.traces.Tracer("test").Start(t.Context(), "entry")
	r.submit(ctx, "tasks.first", "k1", "a")

	parent := entry.SpanContext()
	for _, step := range [][2]string{
		{"process tasks.first", "agent"}, {"process tasks.second", "agent"}, {"effect buy", "agent"},
		{"process HTTP", "shop"}, {"process /grpc.testing.TestService/EmptyCall", "stock"}, {"process tasks.last", "agent"},
	} {
		span := r.span(step[0], attrs{"semel.consumer": step[1], "semel.root_key": "k1", "semel.outcome": "done"})
		wantParent(t, span, parent)
		parent = span.SpanContext
	}
	r.span("send", attrs{semconv.MessagingDestinationNameKey: "events.finished"})
	for _, span := range r.spans.GetSpans() {
		if span.SpanContext.TraceID() != parent.TraceID() {
			t.Errorf("%s is in another trace", span.Name)
		}
	}
	r.metric("semel.request.duration", attrs{"semel.consumer": "shop", "semel.outcome": "done"}, exactly(1))
	r.metric("semel.tasks", attrs{"semel.consumer": "stock", "semel.outcome": "done"}, exactly(1))
	r.wantNoLabelWith("k1")
}

func TestAMemoHasASpanBelowItsTask(t *testing.T) {
	r := newRig(t)
	consumer.HandleLong(r.worker, "tasks.plan", func(ctx context.Context, _ *consumer.LongTask[string]) (string, error) {
		return effect.Memo(ctx, "turn-1", func(context.Context) (string, error) { return "a plan", nil })
	})
	r.run()
	r.submit(t.Context(), "tasks.plan", "k1", "a")
	wantParent(t, r.span("memo", attrs{"semel.step.name": "turn-1", "semel.outcome": "done"}), r.span("process tasks.plan", attrs{}).SpanContext)
}
