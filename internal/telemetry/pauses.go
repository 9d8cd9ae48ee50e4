package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/schema/pause"
)

// ObservePauses reports the pauses that this copy heeds, until stop.
func (t *Telemetry) ObservePauses(view *pause.View) (stop func(), err error) {
	gauge, err := t.meter.Int64ObservableGauge("semel.pauses", metric.WithUnit("{pause}"), metric.WithDescription("What an operator has paused, by kind."))
	if err != nil {
		return nil, err
	}
	registration, err := t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		counts := map[pause.Kind]int64{}
		for _, p := range view.Last().All {
			counts[p.Kind]++
		}
		for _, kind := range pause.Kinds() {
			o.ObserveInt64(gauge, counts[kind], metric.WithAttributes(attribute.String("semel.consumer", t.consumer), attribute.String("semel.kind", string(kind))))
		}
		return nil
	}, gauge)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
