package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/store"
)

// ObserveQueue is Observe for the gauges of a consumer that has a queue.
func (t *Telemetry) ObserveQueue(s *store.Store) (stop func(), err error) {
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
		backlogs, err := s.QueuedScopes(ctx, t.consumer, 1)
		if err != nil {
			return err
		}
		keys, err := s.BlockedKeys(ctx, t.consumer, 1)
		if err != nil {
			return err
		}
		backlog, key := firstOrZero(backlogs), firstOrZero(keys)
		var oldest time.Duration
		if backlog.Total > 0 {
			oldest = max(time.Since(backlog.TotalOldest), 0)
		}
		o.ObserveInt64(queued, backlog.Total, consumer)
		o.ObserveInt64(scopes, backlog.Scopes, consumer)
		o.ObserveInt64(largest, backlog.Count, consumer)
		o.ObserveFloat64(age, oldest.Seconds(), consumer)
		o.ObserveInt64(blocked, key.Keys, consumer)
		o.ObserveInt64(behind, key.TotalBehind, consumer)
		return nil
	}, queued, scopes, largest, age, blocked, behind)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}

func firstOrZero[T any](rows []T) (first T) {
	if len(rows) > 0 {
		return rows[0]
	}
	return first
}
