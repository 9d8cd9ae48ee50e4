package httptasks

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestNewRefusesWhatWouldLeaveItOpen(t *testing.T) {
	r := newRig(t)
	for want, spoil := range map[string]func(*Config){
		"Config.Scope is required":     func(c *Config) { c.Scope = nil },
		"Config.Subjects is required":  func(c *Config) { c.Subjects = nil },
		"empty token":                  func(c *Config) { c.Subjects = []string{"tasks."} },
		"Config.Pool is required":      func(c *Config) { c.Pool = nil },
		"Config.JetStream is required": func(c *Config) { c.JetStream = nil },
		"Config.Origins":               func(c *Config) { c.Origins = []string{"example.com"} },
		"negative":                     func(c *Config) { c.MaxReaders = -1 },
	} {
		cfg := r.handler.cfg
		spoil(&cfg)
		if _, err := New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestACallerReachesOnlyItsScope(t *testing.T) {
	r := newRig(t)
	r.work()
	r.post("/submit/tasks.talk", "{}", key, "k", "User", "ann").want(202)
	r.awaitState("k", `"waiting"`, "User", "ann")
	r.get("/tasks/k").want(200, `"unknown"`)
	bob := []string{"User", "bob", "Semel-Scope", "ann", key, "k"}
	r.get("/tasks/k", bob...).want(200, `"unknown"`)
	r.follow("/tasks/k/events", bob...).until("state", `"unknown"`)
	r.post("/submit/tasks.echo", `{"id":"bob"}`, append(bob, "Prefer", waitLong)...).is(`{"id":"bob"}`)
	r.post("/tasks/k/messages/chat", `"bye"`, bob...).receipt("late")
	r.post("/tasks/k/signals/stars", "1", bob...).receipt("late")
	r.post("/tasks/k/cancel", "", bob...).receipt("late")

	r.post("/tasks/k/messages/chat", `"bye"`, "User", "ann", key, "k").receipt("delivered")
	r.post("/tasks/k/signals/stars", "5", "User", "ann").receipt("stored", "delivered")
	r.post("/submit/tasks.talk", "{}", key, "k", "User", "ann", "Prefer", waitLong).is("5")
}

func TestACallerReachesOnlyTheAllowedSubjects(t *testing.T) {
	r := newRig(t)
	r.work()
	must(t, consumer.Submit(t.Context(), r.JS, "private.talk", "task", struct{}{}))
	testenv.Eventually(t, "the private task", func() bool { return r.Count(`SELECT count(*) FROM semel.task_keys`) == 1 })
	keys, err := httpkey.New(httpkey.Config{Pool: r.Pool, Name: "api", Scope: r.handler.cfg.Scope})
	must(t, err)
	req := httptest.NewRequest(http.MethodPost, "/", nil)
	req.Header.Set(key, "request")
	keys.Wrap(http.RedirectHandler("/secret", http.StatusSeeOther)).ServeHTTP(httptest.NewRecorder(), req)

	for _, k := range []string{"task", "request"} {
		r.post("/submit/tasks.talk", "{}", key, k).refused(422, request.CodeConflict)
		r.get("/tasks/"+k).refused(403, request.CodeSubjectForbidden)
		r.get("/tasks/"+k+"/events").refused(403, request.CodeSubjectForbidden)
		for _, path := range []string{"/signals/stars", "/messages/chat", "/cancel"} {
			r.post("/tasks/"+k+path, "{}", key, "m").refused(403, request.CodeSubjectForbidden)
		}
	}

	// An earlier release did not record the subject, so all of the consumer's must be allowed.
	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "old", "Prefer", waitLong).want(200)
	r.Exec(`UPDATE semel.task_keys SET subject = NULL WHERE key = 'old'`)
	r.get("/tasks/old").refused(403, request.CodeSubjectForbidden)
	r.another(func(c *Config) { c.Subjects = []string{"*.>"} }, nil).get("/tasks/old").want(200, `"done"`)
	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "old").want(202)
	r.post("/submit/tasks.echo", `{"id":"b"}`, key, "old").refused(422, request.CodeConflict)
}

func TestAPageOfAnotherSiteCannotPost(t *testing.T) {
	r := newRig(t).another(func(c *Config) { c.Origins = []string{"https://app.example"} }, nil)
	for _, path := range []string{"/submit/tasks.echo", "/tasks/k/signals/s", "/tasks/k/messages/m", "/tasks/k/cancel"} {
		for _, from := range [][]string{{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "https://other.example"}, {"Origin", "null"}} {
			r.post(path, "{}", append(from, key, "k")...).refused(403, request.CodeCrossOrigin)
		}
	}
	r.post("/tasks/a/cancel", "", "Origin", r.server.URL, "Sec-Fetch-Site", "same-origin").receipt("stored")
	r.post("/tasks/b/cancel", "", "Origin", "https://app.example", "Sec-Fetch-Site", "cross-site").receipt("stored")
}
