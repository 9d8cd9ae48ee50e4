package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// CountProgress counts events of progress that were stored or refused, or resets.
func (t *Telemetry) CountProgress(ctx context.Context, outcome string, n int) {
	if n > 0 {
		t.progress.Add(ctx, int64(n), metric.WithAttributes(attribute.String("semel.consumer", t.consumer), attribute.String("semel.outcome", outcome)))
	}
}
