package telemetry_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// rig is real servers and a worker, whose telemetry stays in memory.
type rig struct {
	*testenv.Env
	t       *testing.T
	spans   *tracetest.InMemoryExporter
	traces  *sdktrace.TracerProvider
	reader  *sdkmetric.ManualReader
	metrics *sdkmetric.MeterProvider
	worker  *consumer.Worker
}

func newRig(t *testing.T, options ...sdktrace.TracerProviderOption) *rig {
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t, spans: tracetest.NewInMemoryExporter(), reader: sdkmetric.NewManualReader()}
	r.traces = sdktrace.NewTracerProvider(append(options, sdktrace.WithSyncer(r.spans))...)
	r.metrics = sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader))
	r.Stream("TASKS", "tasks.>")
	r.Stream("EVENTS", "events.>")
	var err error
	r.worker, err = consumer.New(consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "agent", Subjects: []string{"tasks.>"}, Concurrency: 2,
		MinBackoff: 10 * time.Millisecond, MaxBackoff: 50 * time.Millisecond,
		Logger: testenv.Logger(t), TracerProvider: r.traces, MeterProvider: r.metrics,
	})
	r.must(err)
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) run() {
	ended := make(chan error, 1)
	go func() { ended <- r.worker.Run(r.t.Context()) }()
	r.t.Cleanup(func() {
		if err := testenv.Receive(r.t, "the worker's end", ended); err != nil {
			r.t.Error(err)
		}
	})
}

func (r *rig) submit(ctx context.Context, subject, key, payload string) {
	r.t.Helper()
	r.must(consumer.Submit(ctx, r.JS, subject, key, payload))
}

// attrs is attributes or labels, as text.
type attrs map[attribute.Key]string

func (want attrs) in(got []attribute.KeyValue) bool {
	set := attribute.NewSet(slices.Clone(got)...)
	for key, value := range want {
		if v, ok := set.Value(key); ok != (value != "") || ok && v.String() != value {
			return false
		}
	}
	return true
}

// span waits for a span with this name and these attributes. An empty value
// stands for an attribute that is absent.
func (r *rig) span(name string, want attrs) (found tracetest.SpanStub) {
	r.t.Helper()
	defer func() {
		if found.Name == "" {
			r.t.Logf("wanted %v", want)
			for _, s := range r.spans.GetSpans() {
				set := attribute.NewSet(slices.Clone(s.Attributes)...)
				r.t.Log(s.Name, set.Encoded(attribute.DefaultEncoder()))
			}
		}
	}()
	testenv.Eventually(r.t, "the span "+name, func() bool {
		for _, s := range r.spans.GetSpans() {
			if s.Name == name && want.in(s.Attributes) {
				found = s
			}
		}
		return found.Name != ""
	})
	return found
}
