package schedule_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/tasks"
)

func TestABadScheduleIsRefusedWithItsCause(t *testing.T) {
	r := newRig(t)
	tx, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer tx.Rollback(t.Context())
	for _, c := range []struct {
		spoil func(*tasks.Schedule)
		cause string
	}{
		{func(s *tasks.Schedule) { s.Cron = "" }, "empty"},
		{func(s *tasks.Schedule) { s.Cron = "61 * * * *" }, "above maximum"},
		{func(s *tasks.Schedule) { s.Cron = "* * *" }, "fields"},
		{func(s *tasks.Schedule) { s.Cron = "*/0 * * * *" }, "step"},
		{func(s *tasks.Schedule) { s.Cron = "@fortnightly" }, "descriptor"},
		{func(s *tasks.Schedule) { s.Cron = strings.Repeat("1,", 1<<20) + "1 * * * *" }, "too long"},
		{func(s *tasks.Schedule) { s.Cron = "0 0 30 2 *" }, "never fires"},
		{func(s *tasks.Schedule) { s.Cron = "0 * 31 4,6 *" }, "never fires"},
		{func(s *tasks.Schedule) { s.Cron = ", * * * * *" }, "never fires"},
		{func(s *tasks.Schedule) { s.Cron = "@manual" }, "never fires"},
		{func(s *tasks.Schedule) { s.Cron = "@every 0s" }, "at least one"},
		{func(s *tasks.Schedule) { s.Cron = "@every -1h" }, "at least one"},
		{func(s *tasks.Schedule) { s.Cron = "@every 1500ms" }, "whole number of seconds"},
		{func(s *tasks.Schedule) { s.Cron = "@every 1d" }, "unknown unit"},
		{func(s *tasks.Schedule) { s.Cron = "CRON_TZ=Asia/Tokyo 0 9 * * *" }, "setting of its own"},
		{func(s *tasks.Schedule) { s.Zone = "Mars/Olympus" }, `"Mars/Olympus" is unknown`},
		{func(s *tasks.Schedule) { s.Zone = "America" }, "is unknown"},
		{func(s *tasks.Schedule) { s.Zone = "Local" }, "all machines"},
		{func(s *tasks.Schedule) { s.Zone = "localtime" }, "all machines"},
		{func(s *tasks.Schedule) { s.Subject = "tasks.*" }, "wildcard"},
		{func(s *tasks.Schedule) { s.Subject = "" }, "empty token"},
		{func(s *tasks.Schedule) { s.Name = " " }, "its name"},
		{func(s *tasks.Schedule) { s.Name = strings.Repeat("n", 201) }, "1 to 200 bytes"},
		{func(s *tasks.Schedule) { s.Payload = []byte(`{"a":`) }, "not JSON"},
		{func(s *tasks.Schedule) { s.Payload = math.NaN() }, "encode its payload"},
		{func(s *tasks.Schedule) { s.Payload = strings.Repeat("x", 1<<18) }, "the limit is 262144"},
	} {
		s := hourly()
		c.spoil(&s)
		_, err := r.client.SetSchedule(t.Context(), tx, s)
		if !errors.Is(err, tasks.ErrBadSchedule) || !strings.Contains(err.Error(), c.cause) || len(err.Error()) > 400 {
			t.Errorf("want a refusal that says %q: %.500v", c.cause, err)
		}
	}
	must(t, tx.Commit(t.Context()))
	r.want(0, `SELECT (SELECT count(*) FROM semel.schedules) + (SELECT count(*) FROM semel.admin_audit)`)
}

func TestSettingAtEveryStartChangesNothing(t *testing.T) {
	r := newRig(t)
	s := hourly()
	s.Name, s.Payload = `"`+strings.Repeat("é", 99)+" ", []byte(`"a"`)
	var starts sync.WaitGroup
	for range 8 {
		starts.Go(func() {
			if _, err := r.client.SetSchedule(t.Context(), nil, s); err != nil {
				t.Error(err)
			}
		})
	}
	starts.Wait()
	r.advance(2 * time.Hour)

	// It does not even keep the ticks waiting for its transaction.
	tx, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer tx.Rollback(t.Context())
	s.Cron, s.Zone, s.Payload = " 0  * * * * ", "UTC", []byte(` "\u0061" `)
	ticks, err := r.client.SetSchedule(t.Context(), tx, s)
	if must(t, err); !ticks.Next.Equal(monday.Add(time.Hour)) || !ticks.Last.IsZero() {
		t.Errorf("%+v", ticks)
	}
	r.start(worker{})
	r.wantRuns(hours(1, 2)...)
	must(t, tx.Commit(t.Context()))
	r.want(1, `SELECT count(*) FROM semel.admin_audit`)
}

func TestAScheduleIsSetAndDeletedWithItsTransaction(t *testing.T) {
	r := newRig(t)
	r.set(hourly())
	tx, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer tx.Rollback(t.Context())
	_, err = r.client.SetSchedule(semel.WithScope(t.Context(), "acme"), tx, hourly())
	must(t, err)
	if found, err := r.client.DeleteSchedule(t.Context(), tx, "report"); !found || err != nil {
		t.Fatal(found, err)
	}
	must(t, tx.Rollback(t.Context()))
	r.want(1, `SELECT count(*) FROM semel.schedules WHERE scope = ''`)
	r.want(2, `SELECT (SELECT count(*) FROM semel.schedules) + (SELECT count(*) FROM semel.admin_audit)`)
}

func TestAChangeKeepsTheTicksThatAreOwed(t *testing.T) {
	r := newRig(t)
	s := hourly()
	r.set(s)
	r.advance(2*time.Hour + 10*time.Minute)
	s.Cron = "@every 20m"
	r.set(s)
	r.advance(50 * time.Minute)
	s.Cron, s.Zone, s.Payload = "30 5 * * *", "Europe/Paris", "b"
	r.set(s)
	r.advance(2 * time.Hour)
	r.start(worker{})
	owed := []time.Duration{time.Hour, 2 * time.Hour, 140 * time.Minute, 160 * time.Minute, 3 * time.Hour, 270 * time.Minute}
	r.wantRuns(owed...)
	r.want(6, `SELECT count(*) FROM runs WHERE payload = 'b'`)
	r.want(1, `SELECT count(*) FROM semel.schedules WHERE earlier = '[]'`)

	s.Cron = "@hourly"
	if ticks := r.set(s); !ticks.Next.Equal(monday.Add(6*time.Hour)) || !ticks.Last.Equal(monday.Add(270*time.Minute)) {
		t.Errorf("%+v", ticks)
	}
	r.advance(time.Hour)
	r.wantRuns(append(owed, 6*time.Hour)...)
}

func TestDeletingAndSettingAgainRepeatsNoTickAndMakesNoneUp(t *testing.T) {
	r := newRig(t)
	r.set(hourly())
	r.advance(time.Hour)
	r.start(worker{})
	r.wantRuns(time.Hour)
	for _, pause := range []time.Duration{0, 2 * time.Hour} {
		for _, want := range []bool{true, false} {
			if found, err := r.client.DeleteSchedule(t.Context(), nil, "report"); found != want || err != nil {
				t.Fatal(found, err)
			}
		}
		r.advance(pause)
		r.set(hourly())
	}
	r.advance(time.Hour)
	r.wantRuns(time.Hour, 4*time.Hour)

	audit, err := r.admin.Audit(t.Context(), admin.Filter{Key: "report"}, admin.Page{})
	must(t, err)
	var actions []admin.Action
	for _, entry := range audit.Items {
		actions = append(actions, entry.Action)
	}
	if !slices.Equal(actions, []admin.Action{"schedule-set", "schedule-delete", "schedule-set", "schedule-delete", "schedule-set"}) {
		t.Errorf("the audit has %q", actions)
	}
}

func TestAScopeIsErasedOnceItHasNoSchedule(t *testing.T) {
	r := newRig(t)
	acme, s := semel.WithScope(t.Context(), "acme"), hourly()
	s.Payload = "ann@example.com"
	_, err := r.client.SetSchedule(acme, nil, s)
	must(t, err)
	request := admin.EraseRequest{Scope: "acme", WholeScope: true, Actor: "ada"}
	if _, err := r.admin.Erase(t.Context(), request); !errors.Is(err, admin.ErrUnfinished) || !strings.Contains(err.Error(), "semel schedule delete") {
		t.Fatal(err)
	}
	_, err = r.client.DeleteSchedule(acme, nil, s.Name)
	must(t, err)
	r.want(0, `SELECT count(*) FROM semel.admin_audit WHERE detail LIKE '%ann@%'`)
	_, err = r.admin.Erase(t.Context(), request)
	must(t, err)
}
