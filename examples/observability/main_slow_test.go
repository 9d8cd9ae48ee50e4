//go:build slow || deployment

package main

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestServesMetricsHealthAndTraces(t *testing.T) {
	env := testenv.New(t)
	var traced atomic.Bool
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path == "/v1/traces" && bytes.Contains(body, []byte("langsmith.metadata.semel_key")) && bytes.Contains(body, []byte("visit-1")) {
			traced.Store(true)
		}
	}))
	defer collector.Close()
	worker := testenv.Start(t, process.Options{
		Path: testenv.Build(t, "."), Args: []string{"-listen", "127.0.0.1:0"},
		Env: append(env.Environ(), "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT="+collector.URL+"/v1/traces"),
	})
	var base string
	testenv.Eventually(t, "the address", func() bool {
		base = strings.TrimSuffix(regexp.MustCompile(`http://\S+/metrics`).FindString(worker.Stdout()), "/metrics")
		return base != ""
	})
	get := func(path string) (int, string) {
		resp, err := collector.Client().Get(base + path)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		return resp.StatusCode, string(body)
	}
	answers := func(path string, want int) {
		t.Helper()
		testenv.Eventually(t, path+" to answer "+http.StatusText(want), func() bool { status, _ := get(path); return status == want })
	}
	shows := func(pattern string) {
		t.Helper()
		line := regexp.MustCompile(`(?m)^` + pattern + `$`)
		testenv.Eventually(t, pattern, func() bool { _, page := get("/metrics"); return line.MatchString(page) })
	}
	submit := func(key, page string) {
		if err := consumer.Submit(t.Context(), env.JS, "tasks.visits.record", key, visit{page}); err != nil {
			t.Fatal(err)
		}
	}

	answers("/readyz", http.StatusOK)
	submit("visit-1", "/pricing")
	shows(`semel_tasks_total\{.*semel_outcome="done".*\} 1`)
	submit("visit-1", "/pricing")
	submit("visit-2", "")
	shows(`semel_duplicates_total\{.*\} 1`)
	shows(`semel_parked\{.*semel_reason="permanent",semel_state="dead"\} 1`)
	shows(`semel_parked_age_seconds\{.*\} \S+`)
	shows(`messaging_process_duration_seconds_count\{.*semel_outcome="done"\} 1`)
	shows(`semel_outbox_sent_total 1`)
	shows(`semel_outbox_unverified_total 0`)
	shows(`semel_outbox_lag_seconds 0`)
	shows(`semel_effect_unknown\{.*\} 0`)
	if n := env.Count(`SELECT count(*) FROM visits`); n != 1 {
		t.Errorf("%d visits, want 1", n)
	}

	env.NATS.Stop()
	answers("/readyz", http.StatusServiceUnavailable)
	answers("/healthz", http.StatusOK)
	if err := env.NATS.Start(); err != nil {
		t.Fatal(err)
	}
	answers("/readyz", http.StatusOK)

	testenv.Drain(t, worker)
	if !traced.Load() {
		t.Error("the collector got no span with the key")
	}
}
