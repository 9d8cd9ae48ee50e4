package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
)

// serveMetrics shows what is recorded with the provider at /metrics, in Prometheus's
// format, beside the other routes of mux, until stop is called. With no address the provider is nil.
func serveMetrics(address string, mux *http.ServeMux, log io.Writer) (provider metric.MeterProvider, stop func(), err error) {
	if address == "" {
		return nil, func() {}, nil
	}
	registry := prometheus.NewRegistry()
	reader, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, nil, err
	}
	provider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, nil, fmt.Errorf("%w; choose another address with --metrics", err)
	}
	// Each scrape takes a connection to Postgres, which the program's own work needs too.
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 2}))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() { _ = server.Serve(listener) }() // It ends only when it is closed.
	_, _ = fmt.Fprintf(log, "Metrics are at http://%s/metrics\n", listener.Addr())
	return provider, func() { _ = server.Close() }, nil
}
