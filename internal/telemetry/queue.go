package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// QueueLevel is how a consumer's queue stands.
type QueueLevel struct {
	// Tasks counts those that are not parked, and LargestScope those of the scope that has the most.
	Tasks, Scopes, LargestScope int64
	Oldest                      time.Duration
	// BlockedKeys counts the ordering keys whose first task is parked, and Behind their other tasks.
	BlockedKeys, Behind int64
}

// ObserveQueue is Observe for the gauges of a consumer that has a queue.
func (t *Telemetry) ObserveQueue(read func(ctx context.Context, consumer string) (QueueLevel, error)) (stop func(), err error) {
	var errs []error
	gauge := func(name, unit, about string) metric.Int64ObservableGauge {
		g, err := t.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return g
	}
	queued := gauge("semel.queue.tasks", "{task}", "Tasks in the queue that are not parked.")
	scopes := gauge("semel.queue.scopes", "{scope}", "Scopes with such tasks.")
	largest := gauge("semel.queue.largest_scope", "{task}", "Such tasks of the scope that has the most.")
	blocked := gauge("semel.queue.blocked_keys", "{key}", "Ordering keys whose first task is parked.")
	behind := gauge("semel.queue.behind", "{task}", "Tasks behind a parked one.")
	age, err := t.meter.Float64ObservableGauge("semel.queue.age", metric.WithUnit("s"), metric.WithDescription("Age of the oldest task in the queue that is not parked."))
	if err := errors.Join(append(errs, err)...); err != nil {
		return nil, err
	}
	consumer := metric.WithAttributes(attribute.String("semel.consumer", t.consumer))
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		level, err := read(ctx, t.consumer)
		if err != nil {
			return err
		}
		o.ObserveInt64(queued, level.Tasks, consumer)
		o.ObserveInt64(scopes, level.Scopes, consumer)
		o.ObserveInt64(largest, level.LargestScope, consumer)
		o.ObserveFloat64(age, level.Oldest.Seconds(), consumer)
		o.ObserveInt64(blocked, level.BlockedKeys, consumer)
		o.ObserveInt64(behind, level.Behind, consumer)
		return nil
	}, queued, scopes, largest, age, blocked, behind)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
