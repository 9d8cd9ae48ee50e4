package admin_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestNothingWaitsForEverForASilentPostgres(t *testing.T) {
	d := newDesk(t)
	wire, err := wirefault.StartPostgres(d.DatabaseURL)
	d.must(err)
	a, err := admin.New(admin.Config{Pool: testenv.Pool(t, wire.URL())})
	d.must(err)
	t.Cleanup(wire.Close)
	_, err = a.Status(t.Context())
	d.must(err)
	a.SetPatience(50 * time.Millisecond)
	wire.BlackHole()
	ctx := t.Context()
	for name, call := range map[string]func() (any, error){
		"Status":   func() (any, error) { return a.Status(ctx) },
		"Activity": func() (any, error) { return a.Activity(ctx, "", time.Hour) },
		"Doctor":   func() (any, error) { return a.Doctor(ctx) },
		"Inspect":  func() (any, error) { return a.Inspect(ctx, "", "k") },
		"Tasks":    func() (any, error) { return a.Tasks(ctx, admin.Filter{}, admin.Page{}) },
		"Audit":    func() (any, error) { return a.Audit(ctx, admin.Filter{}, admin.Page{}) },
		"Do":       func() (any, error) { return a.Do(ctx, admin.Request{Action: admin.Redrive, All: true, Actor: "ann"}) },
	} {
		failed := make(chan error, 1)
		go func() { _, err := call(); failed <- err }()
		if err := testenv.Receive(t, name, failed); err == nil || !strings.Contains(err.Error(), "did not answer in time") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestDoctorAnswersWhileTheBrokerIsSilent(t *testing.T) {
	d := newDesk(t)
	d.Park("permanent")
	wire, err := wirefault.StartNATS(d.NATS.URL())
	d.must(err)
	t.Cleanup(wire.Close)
	_, js := testenv.Connect(t, wire.URL())
	s := openSite(t, &testenv.Env{Pool: d.Pool, JS: js}, admin.ConsoleConfig{Authorize: asAda})
	wire.BlackHole()
	s.get("doctor").want(http.StatusOK, "the broker did not tell")
}
