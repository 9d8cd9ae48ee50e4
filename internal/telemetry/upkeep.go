package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/store"
)

// CountPurgeFailure counts a round of purging that failed.
func (t *Telemetry) CountPurgeFailure(ctx context.Context, purge string) {
	t.purgeFailures.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.purge", purge)))
}

// CountStuck counts a try after which a message stays in the outbox.
func (t *Telemetry) CountStuck(ctx context.Context, reason store.Reason) {
	t.stuck.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.reason", string(reason))))
}
