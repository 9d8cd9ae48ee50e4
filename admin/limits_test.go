package admin_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
)

func TestLimitShowsInStatusAndConsole(t *testing.T) {
	d := newDesk(t)
	const name = `<b>model</b>`
	d.Throttle(name, nil)
	status, err := d.Status(t.Context())
	d.must(err)
	if len(status.Limits) != 1 {
		t.Fatalf("the limits are %+v", status.Limits)
	}
	limit := status.Limits[0]
	nearHalfAnHour := func(d time.Duration) bool { return d > 28*time.Minute && d < 32*time.Minute }
	waited, closed := time.Duration(limit.WaitedSeconds)*time.Second, limit.ClosedUntil.Sub(status.At)
	if limit.Name != name || limit.Running != 1 || !nearHalfAnHour(waited) || !nearHalfAnHour(closed) {
		t.Errorf("the limit is %+v", limit)
	}
	openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("").want(http.StatusOK, name, text.Seconds(limit.WaitedSeconds), "for 29 min")
}

func TestOperatorsReadsAreNotCompiled(t *testing.T) {
	d := newDesk(t)
	db, err := pg.New(d.Pool, "")
	d.must(err)
	settings, err := pg.Collect[struct{ JIT string }](t.Context(), db, `SELECT current_setting('jit')`)
	if d.must(err); settings[0].JIT != "off" {
		t.Errorf("jit is %s", settings[0].JIT)
	}
}
