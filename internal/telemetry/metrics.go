package telemetry

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/store"
)

// No label holds a key, a scope or a subject: their number has no bound.
type instruments struct {
	tasks, duplicates, effects, sent, unverified metric.Int64Counter
	duration                                     metric.Float64Histogram

	parked, waiting, unknown metric.Int64ObservableGauge
	parkedAge, lag           metric.Float64ObservableGauge

	taskLabels sync.Map // taskLabels -> metric.MeasurementOption
}

type taskLabels struct {
	route, outcome string
	reason         store.Reason
}

func (t *Telemetry) makeInstruments() (errs []error) {
	counter := func(name, unit, about string) metric.Int64Counter {
		c, err := t.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return c
	}
	gauge := func(name, unit, about string) metric.Int64ObservableGauge {
		g, err := t.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return g
	}
	age := func(name, about string) metric.Float64ObservableGauge {
		g, err := t.meter.Float64ObservableGauge(name, metric.WithUnit("s"), metric.WithDescription(about))
		errs = append(errs, err)
		return g
	}
	t.tasks = counter("semel.tasks", "{task}", "Tasks and requests, by outcome.")
	t.duplicates = counter("semel.duplicates", "{task}", "Duplicates answered from the inbox.")
	t.effects = counter("semel.effect.calls", "{call}", "Outside calls, by outcome.")
	t.sent = counter("messaging.client.sent.messages", "{message}", "Messages that the relay stored in a stream.")
	t.unverified = counter("semel.outbox.unverified", "{message}", "Messages published with no proof that an earlier copy was not stored.")
	t.parked = gauge("semel.parked", "{task}", "Parked tasks, by state and reason.")
	t.parkedAge = age("semel.parked.age", "Age of the oldest parked task.")
	t.waiting = gauge("semel.outbox.waiting", "{message}", "Messages that are due and not yet sent.")
	t.lag = age("semel.outbox.lag", "Age of the oldest message that is due and not yet sent.")
	t.unknown = gauge("semel.effect.unknown", "{effect}", "Effects whose outcome is unknown.")
	var err error
	t.duration, err = t.meter.Float64Histogram("messaging.process.duration", metric.WithUnit("s"),
		metric.WithDescription("Time from a task's claim to its outcome."),
		metric.WithExplicitBucketBoundaries(.005, .01, .025, .05, .075, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 30, 60, 300))
	return append(errs, err)
}

func (t *Telemetry) countTask(ctx context.Context, task *Task) {
	key := taskLabels{task.Route, task.Outcome, task.Reason}
	cached, ok := t.taskLabels.Load(key)
	if !ok {
		labels := []attribute.KeyValue{
			attribute.String("semel.consumer", t.consumer), attribute.String("semel.outcome", key.outcome),
			attribute.String("semel.reason", string(key.reason)), attribute.String("messaging.destination.template", key.route),
		}
		if !task.Request {
			labels = append(labels, attribute.String("messaging.system", "nats"), attribute.String("messaging.operation.name", "process"))
		}
		cached, _ = t.taskLabels.LoadOrStore(key, metric.WithAttributeSet(attribute.NewSet(labels...)))
	}
	labels := cached.(metric.MeasurementOption)
	t.tasks.Add(ctx, 1, labels)
	t.duration.Record(ctx, task.Took.Seconds(), labels)
	if task.Outcome == "duplicate" {
		t.duplicates.Add(ctx, 1, labels)
	}
}

// CountEffect counts one outside call.
func (t *Telemetry) CountEffect(ctx context.Context, name string, outcome store.EffectState) {
	t.effects.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.consumer", t.consumer),
		attribute.String("semel.effect.name", name), attribute.String("semel.outcome", string(outcome))))
}

// CountSent counts a relay's batch.
func (t *Telemetry) CountSent(ctx context.Context, sent, unverified int) {
	t.sent.Add(ctx, int64(sent), metric.WithAttributes(attribute.String("messaging.system", "nats"),
		attribute.String("messaging.operation.name", "send")))
	t.unverified.Add(ctx, int64(unverified))
}

// Observe reads the gauges from Postgres at each collection, until stop.
func (t *Telemetry) Observe(s *store.Store) (stop func(), err error) {
	consumer := attribute.String("semel.consumer", t.consumer)
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		levels, err := s.Levels(ctx, t.consumer)
		for _, l := range levels {
			switch l.Kind {
			case "task":
				labels := metric.WithAttributes(consumer, attribute.String("semel.state", l.State), attribute.String("semel.reason", l.Reason))
				o.ObserveInt64(t.parked, l.Count, labels)
				o.ObserveFloat64(t.parkedAge, l.Oldest.Seconds(), labels)
			case "effect":
				o.ObserveInt64(t.unknown, l.Count, metric.WithAttributes(consumer))
			case "outbox":
				o.ObserveInt64(t.waiting, l.Count)
				o.ObserveFloat64(t.lag, l.Oldest.Seconds())
			}
		}
		return err
	}, t.parked, t.parkedAge, t.unknown, t.waiting, t.lag)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
