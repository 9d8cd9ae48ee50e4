package telemetry_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// point is a counter's or gauge's value, or a histogram's count.
type point struct {
	name   string
	labels []attribute.KeyValue
	value  float64
}

func appendPoints[N int64 | float64](points []point, name string, from []metricdata.DataPoint[N]) []point {
	for _, p := range from {
		points = append(points, point{name, p.Attributes.ToSlice(), float64(p.Value)})
	}
	return points
}

func (r *rig) collect() (points []point) {
	r.t.Helper()
	var all metricdata.ResourceMetrics
	r.must(r.reader.Collect(r.t.Context(), &all))
	for _, scope := range all.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				points = appendPoints(points, m.Name, data.DataPoints)
			case metricdata.Gauge[int64]:
				points = appendPoints(points, m.Name, data.DataPoints)
			case metricdata.Gauge[float64]:
				points = appendPoints(points, m.Name, data.DataPoints)
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					points = append(points, point{m.Name, p.Attributes.ToSlice(), float64(p.Count)})
				}
			default:
				r.t.Fatalf("%s is a %T", m.Name, data)
			}
		}
	}
	return points
}

func exactly(want float64) func(float64) bool { return func(got float64) bool { return got == want } }
func atLeast(want float64) func(float64) bool { return func(got float64) bool { return got >= want } }

// metric waits until there are points with these labels, and their sum is right.
func (r *rig) metric(name string, labels attrs, right func(float64) bool) {
	r.t.Helper()
	var points []point
	defer func() {
		if r.t.Failed() {
			r.t.Logf("wanted %v among %v", labels, points)
		}
	}()
	testenv.Eventually(r.t, "the metric "+name, func() bool {
		sum, found := 0.0, false
		points = r.collect()
		for _, p := range points {
			if p.name == name && labels.in(p.labels) {
				sum, found = sum+p.value, true
			}
		}
		return found && right(sum)
	})
}

func (r *rig) wantNoLabelWith(secret string) {
	r.t.Helper()
	for _, p := range r.collect() {
		for _, label := range p.labels {
			if strings.Contains(label.Value.String(), secret) {
				r.t.Errorf("%s has the label %s=%s", p.name, label.Key, label.Value.String())
			}
		}
	}
}

func TestMetricsOfTasks(t *testing.T) {
	r := newRig(t)
	consumer.Handle(r.worker, "tasks.order.*", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		if task.Data == "bad" {
			return "", semel.Permanent(errors.New("unbounded error"))
		}
		task.Emit("placed", "events.unbounded", task.Data)
		return "", nil
	})
	pay := effect.Effect[string, string]{Name: "pay", Call: func(context.Context, string, string) (string, error) {
		return "", errors.New("unbounded silence")
	}}
	consumer.HandleLong(r.worker, "tasks.pay", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		return pay.Do(ctx, "unbounded-label", task.Data)
	})
	r.run()
	ctx := semel.WithScope(t.Context(), "unbounded-scope")
	done := attrs{"semel.consumer": "agent", "semel.route": "tasks.order.*", "semel.outcome": "done"}
	r.submit(ctx, "tasks.order.unbounded", "unbounded-1", "good")
	r.metric("semel.tasks", done, exactly(1))
	r.submit(ctx, "tasks.order.unbounded", "unbounded-1", "good")
	r.submit(ctx, "tasks.order.unbounded", "unbounded-2", "bad")
	r.submit(ctx, "tasks.pay", "unbounded-3", "a")
	r.submit(ctx, "tasks.unbounded", "unbounded-4", "no handler takes this")

	r.metric("semel.duplicates", attrs{"semel.consumer": "agent"}, exactly(1))
	r.metric("semel.tasks", attrs{"semel.outcome": "parked", "semel.reason": "permanent"}, exactly(1))
	r.metric("semel.tasks", attrs{"semel.reason": "no_handler"}, atLeast(1))
	r.metric("semel.tasks", done, exactly(1))
	process := attrs{semconv.MessagingSystemNameKey: "nats", semconv.MessagingOperationNameKey: "process",
		semconv.MessagingConsumerGroupNameKey: "agent", semconv.MessagingDestinationTemplateKey: "tasks.order.*"}
	r.metric(messagingconv.ClientConsumedMessages{}.Name(), process, exactly(3))
	r.metric(messagingconv.ProcessDuration{}.Name(), process, exactly(3))
	r.metric(messagingconv.ProcessDuration{}.Name(), attrs{semconv.ErrorTypeKey: "permanent"}, exactly(1))

	send := attrs{semconv.MessagingSystemNameKey: "nats", semconv.MessagingOperationNameKey: "send", semconv.ErrorTypeKey: ""}
	r.metric(messagingconv.ClientSentMessages{}.Name(), send, exactly(1))
	r.metric(messagingconv.ClientOperationDuration{}.Name(), send, exactly(1))
	r.metric("semel.outbox.sent", nil, exactly(1))
	r.metric("semel.outbox.unverified", nil, exactly(0))

	r.metric("semel.effect.calls", attrs{"semel.effect.name": "pay", "semel.outcome": "unknown"}, exactly(1))
	r.metric("semel.effect.unknown", attrs{"semel.consumer": "agent"}, exactly(1))
	r.metric("semel.parked", attrs{"semel.state": "held", "semel.reason": "effect_unknown"}, exactly(1))
	dead := attrs{"semel.consumer": "agent", "semel.state": "dead", "semel.reason": "permanent"}
	r.metric("semel.parked", dead, exactly(1))
	r.Exec(`UPDATE semel.task_pending SET created_at = now() - interval '1 hour'`)
	r.metric("semel.parked.age", dead, func(age float64) bool { return age >= 3600 && age < 4000 })
	r.wantNoLabelWith("unbounded")
}

func TestMetricsOfTheOutbox(t *testing.T) {
	r := newRig(t)
	box, err := outbox.New(outbox.Config{Name: "shop"})
	r.must(err)
	r.must(pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
		return errors.Join(box.Enqueue(t.Context(), tx, "nowhere.unbounded", "unbounded-1", "a"),
			box.Enqueue(t.Context(), tx, "events.unbounded", "unbounded-2", "a"))
	}))
	// A relay left the second in doubt, in a stream that has since been recreated.
	r.Exec(`UPDATE semel.relay_outbox SET floor_stream = 'EVENTS', floor_created = 1, floor_seq = 5, floor_time = 1 WHERE key = 'unbounded-2';
		UPDATE semel.relay_outbox SET not_before = now() - interval '1 hour'`)
	consumer.Handle(r.worker, "tasks.order", failOnce)
	r.run()

	r.metric("semel.outbox.unverified", nil, exactly(1))
	r.metric("semel.outbox.waiting", nil, exactly(1))
	r.metric("semel.outbox.lag", nil, func(lag float64) bool { return lag >= 3600 && lag < 4000 })
	r.wantNoLabelWith("unbounded")

	r.Stream("ELSEWHERE", "nowhere.>")
	r.metric("semel.outbox.sent", nil, exactly(2))
	r.metric("semel.outbox.waiting", nil, exactly(0))
	r.metric("semel.outbox.lag", nil, exactly(0))
}
