package telemetry_test

import (
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/semel/semel/internal/testing/parkedcases"
)

func TestMetricsOfAQueue(t *testing.T) {
	t.Parallel()
	lab := parkedcases.New(t)
	r := &rig{Env: lab.Env, t: t, reader: sdkmetric.NewManualReader()}
	config := lab.Config("bank")
	config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader))
	lab.Block(config, "account-7")
	bank := attrs{"semel.consumer": "bank"}
	for name, want := range map[string]float64{"tasks": 3, "scopes": 1, "largest_scope": 3, "blocked_keys": 1, "behind": 3} {
		r.metric("semel.queue."+name, bank, exactly(want))
	}
	r.metric("semel.queue.age", bank, atLeast(0.001))
	r.wantNoLabelWith("account-7")
	r.wantNoLabelWith("acme")
}
