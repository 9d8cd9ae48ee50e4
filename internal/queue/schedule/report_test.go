package schedule_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// wantStuck waits for the status to give a reason, and requires it of the doctor too.
func (r *rig) wantStuck(reason string, needsPerson bool) {
	r.t.Helper()
	testenv.Eventually(r.t, "a schedule that is stuck as "+reason, func() bool {
		status, err := r.admin.Status(r.t.Context())
		must(r.t, err)
		s := status.Schedules
		return len(s.Stuck) == 1 && s.Stuck[0].Stuck == reason && s.Stuck[0].Remedy != "" && s.NeedsPerson == needsPerson
	})
	findings, err := r.admin.Doctor(r.t.Context())
	must(r.t, err)
	if !slices.ContainsFunc(findings, func(f admin.Finding) bool { return f.Check == "schedule_"+reason && f.Severity == admin.Warning }) {
		r.t.Errorf("the doctor found %+v", findings)
	}
}

func stuckGauge(t *testing.T, reader *metric.ManualReader, reason string) int64 {
	var collected metricdata.ResourceMetrics
	must(t, reader.Collect(t.Context(), &collected))
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name != "semel.schedules.stuck" {
			continue
		}
		for _, point := range m.Data.(metricdata.Gauge[int64]).DataPoints {
			if label, _ := point.Attributes.Value("semel.reason"); label.AsString() == reason {
				return point.Value
			}
		}
	}
	return -1
}

func TestAStuckScheduleShows(t *testing.T) {
	for reason, c := range map[string]struct {
		subject, damage string
		subjects        []string
		failure         error
	}{
		"held":        {subject: "tasks.report", failure: semel.Unknown(errors.New("the mail may have left"))},
		"behind":      {subject: "tasks.report", failure: semel.Snooze(time.Hour)},
		"unsent":      {subject: "nowhere.report"},
		"no_handler":  {subject: "tasks.reprot", subjects: []string{"tasks.>"}},
		"no_consumer": {subject: "tasks.reprot"},
		"unreadable":  {subject: "tasks.report", damage: `UPDATE semel.schedules SET zone = 'Antarctica/Newer'`},
	} {
		t.Run(reason, func(t *testing.T) {
			r := newRig(t)
			s := hourly()
			s.Subject = c.subject
			r.set(s)
			if c.damage != "" {
				r.Exec(c.damage)
			}
			r.advance(2*time.Hour + 10*time.Minute)
			reader := metric.NewManualReader()
			r.start(worker{
				Config: consumer.Config{Subjects: c.subjects, MeterProvider: metric.NewMeterProvider(metric.WithReader(reader))},
				work:   func(context.Context, *tick) error { return c.failure },
			})
			// The first tick is late too, so the schedule is behind until that has gone as far as it will.
			if reason != "unreadable" {
				r.await(1, `SELECT count(*) FROM semel.schedules WHERE looks > 10 OR last_tick = $1 AND NOT EXISTS (SELECT FROM semel.relay_unsent)`, monday.Add(2*time.Hour))
			}
			r.wantStuck(reason, reason != "no_consumer")
			if got := stuckGauge(t, reader, reason); got != 1 {
				t.Errorf("the gauge is %d", got)
			}
			if c.failure != nil {
				return
			}

			t.Log("setting it right is enough")
			r.set(hourly())
			r.advance(time.Hour)
			r.await(1, `SELECT count(*) FROM runs WHERE tick = $1`, monday.Add(3*time.Hour))
			if got := stuckGauge(t, reader, reason); got != 0 {
				t.Errorf("the gauge is still %d", got)
			}
		})
	}
}

func TestAScheduleWithNoWorkerAtAllShows(t *testing.T) {
	r := newRig(t)
	r.Exec(`DELETE FROM semel.schedule_clock`)
	r.set(hourly())
	r.Exec(`UPDATE semel.schedules SET next_tick = next_tick - interval '2 h', look_at = look_at - interval '2 h'`)
	r.wantStuck("no_worker", true)
}
