package admin_test

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestConsoleSetsChangesAndDeletesASchedule(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	env.Exec(`INSERT INTO semel.schedule_clock VALUES ('2026-03-06T15:00:00Z')`)
	s := openSite(t, env, admin.ConsoleConfig{Authorize: asAda})
	post := func(s *site, form url.Values) *webPage {
		return s.send(http.MethodPost, s.base+"act", form, "Sec-Fetch-Site", "same-origin")
	}
	const name = `<b>digest</b> & more`
	typed := func(cron string) []string {
		return []string{"name", name, "scope", "acme", "cron", cron, "zone", "America/New_York", "subject", "tasks.digest", "payload", `{"to":"</textarea>"}`}
	}
	form := s.get("schedules").want(http.StatusOK, "No schedule is set").follow("id", "new")
	form.confirm(typed("0 25 * * *")...).want(http.StatusBadRequest, "above maximum").first("input", "value", "0 25 * * *")
	form.confirm(typed("0 9 * * MON-FRI")...).want(http.StatusOK, name, "none yet", "2026-03-09 13:00:00", `{"to":"</textarea>"}`)
	form.confirm(typed("@daily")...).want(http.StatusBadRequest, "exists")

	page := s.get("schedules").want(http.StatusOK, name, "scope acme", "2026-03-09 13:00:00").follow("href", "schedule?")
	page.confirm(append(typed("0 10 * * *"), "overlap", "1")...).want(http.StatusOK, "2026-03-07 15:00:00")
	s.get("schedules?scope=other").want(http.StatusOK, "No schedule is set in this scope")

	env.Exec(`UPDATE semel.schedule_clock SET at = at + interval '3 days';
		UPDATE semel.schedules SET look_at = now() - interval '1 h', last_tick = '2026-03-06T15:00:00Z'`)
	s.get("").want(http.StatusOK, "is stuck", "for want of a worker")
	s.get("schedules").want(http.StatusOK, "2026-03-06 15:00:00", "no_worker", "may overlap")

	deletion := url.Values{"action": {"schedule-delete"}, "scope": {"acme"}, "name": {name}, "note": {"nobody reads it"}}
	viewer := openSite(t, env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) { return admin.Access{ReadOnly: true}, nil }})
	if forms := viewer.get("schedules").follow("href", "schedule?").want(http.StatusOK, "0 10 * * *").all("form", "method", "post"); len(forms) > 0 {
		t.Error("a visitor who may not act is shown a form")
	}
	post(viewer, deletion).want(http.StatusForbidden)
	post(s, deletion).want(http.StatusOK, "No schedule is set")
	s.get("schedule?name=digest").want(http.StatusNotFound)
	s.get("audit").want(http.StatusOK, "ada", "schedule-set", "schedule-delete", "nobody reads it")
}
