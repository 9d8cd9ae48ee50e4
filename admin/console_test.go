package admin_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/html"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestConsoleOverviewAddsUpTheActivity(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 2)
	shop.Exec(`INSERT INTO semel.task_activity SELECT name, date_trunc('minute', now()) - ago::interval, done, duplicates, 0
		FROM (VALUES ('a', '5 min', 1000, 100), ('b', '9 min', 500, 400), ('a', '3 hours', 20000, 0)) AS v (name, ago, done, duplicates)`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	for path, want := range map[string]string{"": "1,500 500 2", "?span=6h": "21,500 500 2", "?span=7d&consumer=b": "500 400 2"} {
		page := s.get(path).want(http.StatusOK, admin.Remedy("permanent"))
		if got := textOf(page.first("b", "id", "done")) + " " + textOf(page.first("b", "id", "duplicates")) + " " + textOf(page.first("b", "id", "waiting")); got != want {
			t.Errorf("%q: done, duplicates and waiting are %s, want %s", path, got, want)
		}
	}
	// The axis ends at 1,200.
	home := s.get("").want(http.StatusOK, "25.0% of finished", "1,200")
	home.first("rect", "class", "done", "height", "83.33%")
	home.first("rect", "class", "duplicates", "height", "33.33%", "y", "25.00%")
}

func TestConsolePagesAndActsOnNoMoreThanItShowed(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 120)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	list := s.get("").follow("href", "reason=permanent")
	refs, pages := map[string]bool{}, 0
	for page := list; ; page = page.follow("rel", "next") {
		for _, box := range page.all("input", "type", "checkbox") {
			refs[attrOf(box, "value")] = true
		}
		if pages++; len(page.all("a", "rel", "next")) == 0 {
			break
		}
	}
	if len(refs) != 120 || pages != 3 {
		t.Fatalf("%d tasks on %d pages, want 120 on 3", len(refs), pages)
	}

	list.press(admin.Discard, 0, 2).want(http.StatusOK, "Discard: 2 tasks", "cannot be taken back").confirm().want(http.StatusOK, "2 tasks discarded")
	confirmation := list.press(admin.Redrive).want(http.StatusOK, "Redrive: 118 tasks", "And 68 more")
	shop.submit("", "tasks.order.place", "late", "{}")
	shop.await(119, `semel.task_pending WHERE state = 'dead'`)
	shop.mended.Store(true)
	result := confirmation.confirm("note", "mended").want(http.StatusOK, "118 tasks redriven")
	result.first("progress", "value", "100", "max", "118")
	shop.await(118, `orders`)
	shop.await(1, `semel.task_pending WHERE key = 'late' AND state = 'dead'`)
	shop.await(118, `semel.admin_audit WHERE actor = 'ada' AND action = 'redrive' AND detail LIKE '%mended'`)
	confirmation.confirm().want(http.StatusOK, "0 tasks redriven") // As a second click would.
	s.get("audit").follow("rel", "next").follow("rel", "next").want(http.StatusOK, "discard")
}

func TestConsoleSkipsWhatChangedSinceItWasShown(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	stale := s.get("tasks").press(admin.Discard, 0)
	s.get("tasks").press(admin.Redrive, 0).confirm().want(http.StatusOK, "1 task redriven")
	shop.await(1, `semel.task_pending WHERE state = 'dead'`)
	stale.confirm().want(http.StatusOK, "0 tasks discarded, 1 skipped", "has changed")
}

func TestConsoleSpreadsARedrive(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 4)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	s.get("tasks").press(admin.Redrive).confirm("spread", "4h").want(http.StatusOK, "4 tasks redriven")
	if n := shop.Count(`SELECT count(DISTINCT due_at) FROM semel.task_pending WHERE due_at > now() + interval '30 min'`); n < 3 {
		t.Errorf("%d tasks are due later, want 3 or more", n)
	}
}

func TestConsoleFindsAKeyAndWalksItsLineage(t *testing.T) {
	shop := openBrokenShop(t)
	shop.mended.Store(true)
	shop.submit("acme", "tasks.order.place", "k1", "{}")
	shop.await(2, `semel.task_keys WHERE outcome = 'done'`)
	shop.submit("acme", "tasks.order.place", "k1", "{}")
	shop.await(1, `semel.task_keys WHERE duplicates = 1`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	page := s.get("key?key=+k1+").want(http.StatusOK, "scope acme", "an entry point", "absorbed 1 duplicate")
	child := testenv.Value[string](shop.Env, `SELECT key FROM semel.task_keys WHERE parent = 'k1'`)
	page.follow("class", "node child").want(http.StatusOK, "Key "+child, "shipped").follow("class", "node parent").want(http.StatusOK, "Key k1")

	shop.submit("other", "tasks.order.place", "k1", "{}")
	shop.await(2, `orders`)
	s.get("key?key=k1").want(http.StatusOK, "scope acme", "scope other")
	s.get("key?key=K1").want(http.StatusNotFound, "Nothing is known")
}

func TestConsoleRepublishesWhatTheBrokerLost(t *testing.T) {
	shop := openBrokenShop(t)
	shop.mended.Store(true)
	shop.submit("", "tasks.order.place", "k1", "{}")
	shop.await(2, `semel.task_keys WHERE outcome = 'done'`)
	shop.await(1, `semel.relay_sent`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	sent := s.get("messages").follow("href", "state=sent")
	sent.follow("class", "details").want(http.StatusOK, "parcel")
	sent.press(admin.Republish).want(http.StatusOK, "Republish: 0 messages", "Skipped")
}

func TestConsoleShowsDoctorsCommandsAsCode(t *testing.T) {
	shop := openBrokenShop(t)
	shop.Exec(`INSERT INTO semel.relay_outbox (id, not_before, due_at, consumer, scope, key, hop, parent, subject, envelope, payload, reason)
		VALUES (gen_random_uuid(), now(), now() + interval '1 day', 'shop', '', 'k', '', '', 'nowhere', '', '', 'no_stream')`)
	page := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda}).get("doctor").want(http.StatusOK, "1 stuck message")
	isCommand := func(n *html.Node) bool { return textOf(n) == "semel list messages --state stuck" }
	if !slices.ContainsFunc(page.all("code"), isCommand) || strings.Contains(page.source, "`") {
		t.Errorf("the page says: %s", textOf(page.root))
	}
}
