package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/schema"
)

// CountPurgeFailure counts a round of purging that failed.
func (t *Telemetry) CountPurgeFailure(ctx context.Context, purge string) {
	t.purgeFailures.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.purge", purge)))
}

// CountStuck counts a try after which a message stays in the outbox.
func (t *Telemetry) CountStuck(ctx context.Context, reason schema.Reason) {
	t.stuck.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.reason", string(reason))))
}

// ObserveLoss reports whether the alarm for lost commits is on, until stop.
func (t *Telemetry) ObserveLoss(alarmed func() bool) (stop func(), err error) {
	gauge, err := t.meter.Int64ObservableGauge("semel.postgres.lost", metric.WithUnit("{alarm}"),
		metric.WithDescription("1 from when Postgres is found to have lost commits until `semel recover`."))
	if err != nil {
		return nil, err
	}
	registration, err := t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		var value int64
		if alarmed() {
			value = 1
		}
		o.ObserveInt64(gauge, value, metric.WithAttributes(attribute.String("semel.consumer", t.consumer)))
		return nil
	}, gauge)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
