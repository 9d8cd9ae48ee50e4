// Package telemetry is Semel's use of the OpenTelemetry API: the names of its
// spans, attributes and metrics, and the trace's way through headers.
package telemetry

import (
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const scope = "github.com/semel/semel"

// Telemetry records for one consumer, ledger or relay.
type Telemetry struct {
	consumer string
	tracer   trace.Tracer
	meter    metric.Meter
	instruments

	processStart, sendStart lastStart
}

// New uses the global provider in place of a nil one.
func New(consumer string, traces trace.TracerProvider, metrics metric.MeterProvider) (*Telemetry, error) {
	if traces == nil {
		traces = otel.GetTracerProvider()
	}
	if metrics == nil {
		metrics = otel.GetMeterProvider()
	}
	t := &Telemetry{consumer: consumer, tracer: traces.Tracer(scope), meter: metrics.Meter(scope)}
	return t, errors.Join(t.makeInstruments()...)
}

// Inject writes the trace of ctx into header, as W3C Trace Context.
func Inject(ctx context.Context, header map[string][]string) {
	propagation.TraceContext{}.Inject(ctx, carrier(header))
}

// Extract returns ctx with the trace that header names, if it names one.
func Extract(ctx context.Context, header map[string][]string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, carrier(header))
}

// Header returns the first value of a header, whatever the case of its name.
func Header(header map[string][]string, name string) string { return carrier(header).Get(name) }

type carrier map[string][]string

func (c carrier) Get(name string) string {
	for key, values := range c {
		if len(key) == len(name) && len(values) > 0 && strings.EqualFold(key, name) {
			return values[0]
		}
	}
	return ""
}

func (c carrier) Set(name, value string) {
	for key := range c {
		if strings.EqualFold(key, name) {
			delete(c, key)
		}
	}
	c[name] = []string{value}
}

func (c carrier) Keys() []string { return nil }
