package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// ScheduleLevel is how the schedules of a schema stand.
type ScheduleLevel struct {
	Total int64
	// Stuck counts those in trouble, by reason.
	Stuck map[string]int64
	// Lag is how long the oldest tick that has not been sent has been due.
	Lag time.Duration
}

// ObserveSchedules is Observe for the gauges of schedules. They are left out while there is none.
func (t *Telemetry) ObserveSchedules(read func(context.Context) (ScheduleLevel, error)) (stop func(), err error) {
	total, totalErr := t.meter.Int64ObservableGauge("semel.schedules", metric.WithUnit("{schedule}"), metric.WithDescription("Schedules that are set."))
	stuck, stuckErr := t.meter.Int64ObservableGauge("semel.schedules.stuck", metric.WithUnit("{schedule}"),
		metric.WithDescription("Schedules whose ticks do not become finished tasks."))
	lag, lagErr := t.meter.Float64ObservableGauge("semel.schedules.lag", metric.WithUnit("s"),
		metric.WithDescription("How long the oldest tick that has not been sent has been due."))
	if err := errors.Join(totalErr, stuckErr, lagErr); err != nil {
		return nil, err
	}
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		level, err := read(ctx)
		if err != nil || level.Total == 0 {
			return err
		}
		o.ObserveInt64(total, level.Total)
		o.ObserveFloat64(lag, level.Lag.Seconds())
		for reason, count := range level.Stuck {
			o.ObserveInt64(stuck, count, metric.WithAttributes(attribute.String("semel.reason", reason)))
		}
		return nil
	}, total, stuck, lag)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
