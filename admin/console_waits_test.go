package admin_test

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestConsoleAnswersAndCancels(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	const key = `<i>r1</i> & "co"`
	a.Ask("acme", key, parkedcases.Request{})
	a.Ask("", "r2", parkedcases.Request{})
	s := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})

	waiting := s.get("").want(http.StatusOK, "Nothing waits for a person").follow("href", "waiting?consumer=approvals")
	form := waiting.want(http.StatusOK, key, "signal approval", "until ").follow("class", "answer")
	refused := form.confirm("name", "approval", "payload", "{approved").want(http.StatusBadRequest, "not JSON", "{approved")
	receipt := refused.confirm("name", "approval", "payload", "{\r\n\"approved\": true\r\n}\r\n", "note", "ticket 12").want(http.StatusOK, "Receipt: delivered")
	a.AwaitEnd(key, "done")
	if got := a.Verdicts(key); got != "true" {
		t.Errorf("the verdict is %q", got)
	}
	form.confirm("name", "approval", "payload", `{"approved":false}`).want(http.StatusOK, "Receipt: conflict")
	timeline := receipt.follow("href", "key?").want(http.StatusOK, "signal approval: delivered", "signal by ada", "ticket 12")
	for _, page := range []*webPage{waiting, form, refused, receipt, timeline, s.get("tree?scope=acme&key=" + url.QueryEscape(key))} {
		if len(page.want(page.status, key).all("i")) > 0 {
			t.Errorf("%s took a key for markup", page.url)
		}
	}

	s.get("key?key=r2").want(http.StatusOK, "Waits for").follow("href", "cancel?").confirm("note", "withdrawn").want(http.StatusOK, "Receipt: delivered")
	a.AwaitEnd("r2", "abandoned")
	s.get("waiting").want(http.StatusOK, "No task is waiting")
	s.get("tree?key=r2").want(http.StatusOK, "cancelled")
	s.get("signal").want(http.StatusBadRequest, "key")
}

func TestConsoleGuardsSignalsAndCancels(t *testing.T) {
	d := newDesk(t)
	d.Approvals().Ask("", "r1", parkedcases.Request{})
	viewer := openSite(t, d.Env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) { return admin.Access{}, nil }})
	operator := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	for _, action := range []string{"signal", "cancel"} {
		for _, page := range []string{"waiting", "key?key=r1"} {
			if len(viewer.get(page).want(http.StatusOK, "signal approval").all("a", "href", action+"?")) > 0 {
				t.Errorf("%s offers a viewer to %s", page, action)
			}
		}
		form := url.Values{"action": {action}, "key": {"r1"}, "name": {"approval"}, "payload": {"{}"}}
		viewer.get(action + "?key=r1").want(http.StatusForbidden)
		viewer.send(http.MethodPost, viewer.base+"act", form).want(http.StatusForbidden)
		operator.send(http.MethodPost, operator.base+"act", form, "Sec-Fetch-Site", "cross-site").want(http.StatusForbidden)
		operator.get(action + "?" + form.Encode()).want(http.StatusOK)
	}
	d.require(0, `SELECT count(*) FROM semel.task_receipts`)
}

func TestConsoleDrawsTheTreeUnderARoot(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "r1", parkedcases.Request{Checks: 3, HoldLast: true})
	a.Ask("", "other", parkedcases.Request{Checks: 1})
	a.Stop()
	held := testenv.Value[string](d.Env, `SELECT key FROM semel.task_pending WHERE state = 'held'`)
	s := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})

	tree := s.get("key?key="+url.QueryEscape(held)).follow("href", "tree?").want(http.StatusOK, "Tree under r1", "4 keys")
	if first := textOf(tree.all("div", "class", "twig")[1]); !strings.Contains(first, held+" held") {
		t.Errorf("the first child is %q, want the held one", first)
	}
	s.get("key?key=r1").follow("href", "root=r1").want(http.StatusOK, "Waits for child "+held+" (held)", "unclassified")
	s.get("tree?key=nothing").want(http.StatusNotFound)

	// Producers write the lineage: here a loop, and then a generation that is too large.
	d.Exec(`UPDATE semel.task_keys SET parent = $1 WHERE key = 'r1'`, held)
	s.get("tree?key=r1").want(http.StatusOK, "4 keys")
	d.Exec(`INSERT INTO semel.task_keys (id, last_seen, finished_at, consumer, scope, key, hop, root, parent, outcome)
		SELECT gen_random_uuid(), now(), now(), 'approvals', '', 'many-' || n, '', 'r1', $1, 'done' FROM generate_series(1, 5000) n`, held)
	s.get("tree?key=r1").want(http.StatusOK, "larger than is drawn", "many-1")
}
