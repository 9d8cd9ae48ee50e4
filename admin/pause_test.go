package admin_test

import (
	"errors"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestAPauseOfWhatDoesNotExistIsRefusedWithTheNamesThatDo(t *testing.T) {
	d := newDesk(t)
	d.Park("effect_unknown")
	d.Exec(`INSERT INTO semel.task_consumers (name, stream, durable, retention) VALUES ('api', '', '', '1 day')`)
	const known = "effect_unknown"
	for cause, r := range map[string]admin.PauseRequest{
		`no consumer "efect"; those known are: ` + known: {Consumer: "efect"},
		`effect "chrage"; those known are: charge`:       {Consumer: known, Effect: "chrage"},
		"those known are: tasks." + known:                {Consumer: known, Subject: "task.>"},
		"pause its effects instead":                      {Consumer: "api"},
		"give a consumer":                                {Scope: "acme"},
		"only one of":                                    {Consumer: known, Scope: "acme", Effect: "charge"},
		"empty token":                                    {Consumer: known, Subject: "tasks..a"},
		"NUL":                                            {Consumer: known, Scope: "a\x00"},
	} {
		r.Actor = "tester"
		if _, err := d.Pause(t.Context(), r); !errors.Is(err, admin.ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%+v gave %v, want %q", r, err, cause)
		}
	}
	d.require(0, `SELECT count(*) FROM semel.task_pauses`)
}

func TestConsolePausesAndResumes(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	name := testenv.Value[string](shop.Env, `SELECT min(name) FROM semel.task_consumers`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	s.get("").follow("href", "pauses").want(http.StatusOK, "Nothing is paused")
	s.get("pauses?action=pause&consumer=nobody").want(http.StatusBadRequest, "those known are: "+name)

	const scope = `<b>acme</b> & "co"`
	dryRun := s.get("pauses?"+url.Values{"action": {"pause"}, "consumer": {name}, "scope": {scope}, "subject": {""}}.Encode()).want(http.StatusOK, "dry run", scope)
	shop.await(0, `semel.task_pauses`)
	dryRun.confirm("note", "wrong prices").want(http.StatusOK, "It is paused")
	dryRun.confirm().want(http.StatusOK, "already paused")
	s.get("").want(http.StatusOK, "ada paused", scope, "wrong prices")
	s.get("doctor").want(http.StatusOK, "ada paused")

	readOnly := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) { return admin.Access{}, nil }})
	if links := readOnly.get("pauses").want(http.StatusOK, scope).all("a", "href", "action=resume"); len(links) > 0 {
		t.Error("a visitor who may not act is offered a resume")
	}
	readOnly.get("pauses?action=resume&consumer=" + name).want(http.StatusForbidden)

	s.get("pauses").follow("href", "action=resume").confirm().want(http.StatusOK, "It is resumed")
	shop.await(0, `semel.task_pauses`)
	shop.WantRows(`SELECT action || ' by ' || actor FROM semel.admin_audit ORDER BY seq`, "pause by ada", "resume by ada")
}
