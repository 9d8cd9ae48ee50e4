package telemetry_test

import (
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/semel/semel/internal/testing/parkedcases"
)

func TestMetricOfALimit(t *testing.T) {
	t.Parallel()
	lab := parkedcases.New(t)
	r := &rig{Env: lab.Env, t: t, reader: sdkmetric.NewManualReader()}
	lab.Throttle("model", sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader)))
	for outcome, calls := range map[string]float64{"called": 2, "parked": 1} {
		r.metric("semel.limit.wait", attrs{"semel.consumer": "agent", "semel.limit.name": "model", "semel.outcome": outcome}, exactly(calls))
	}
	r.wantNoLabelWith("put-off")
}
