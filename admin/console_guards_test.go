package admin_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

// discardAll is a form that passes every check but the one under test.
func (s *brokenShop) discardAll() url.Values {
	return url.Values{"action": {"discard"}, "shown": {testenv.Value[string](s.Env, `SELECT string_agg(id::text, ' ') FROM semel.task_pending`)}}
}

func (s *brokenShop) wantUntouched() {
	s.t.Helper()
	if dead, audited := s.Count(`SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`), s.Count(`SELECT count(*) FROM semel.admin_audit`); dead != 1 || audited != 0 {
		s.t.Fatalf("%d dead tasks and %d actions, want 1 and 0", dead, audited)
	}
}

func TestConsoleNeedsAnAuthoriser(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	a, err := admin.New(admin.Config{Pool: shop.Pool})
	if err != nil {
		t.Fatal(err)
	}
	for want, config := range map[string]admin.ConsoleConfig{
		"Authorize is required": {},
		"no scheme, port":       {Authorize: asAda, Hosts: []string{"ops.example:443"}},
	} {
		if _, err := a.Console(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}

	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) {
		return admin.Access{Actor: "ada"}, errors.New("private cause")
	}})
	for _, path := range []string{"", "tasks", "effects", "messages", "audit", "doctor", "key?key=k1", "confirm?action=discard", "console.css"} {
		if page := s.get(path).want(http.StatusForbidden); strings.Contains(page.source, "private cause") {
			t.Errorf("%s shows the authoriser's error", path)
		}
	}
	s.send(http.MethodPost, s.base+"act", shop.discardAll()).want(http.StatusForbidden)
	shop.wantUntouched()
}

func TestConsoleReadOnly(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	for _, access := range []admin.Access{{Actor: "ada", ReadOnly: true}, {}} {
		s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) { return access, nil }})
		for _, path := range []string{"tasks", "key?key=k1"} {
			page := s.get(path).want(http.StatusOK, "k1", "Read-only")
			if n := len(page.all("a", "href", "confirm")) + len(page.all("button", "name", "action")); n > 0 {
				t.Errorf("%s offers %d actions to %+v", path, n, access)
			}
		}
		s.get("confirm?action=discard").want(http.StatusForbidden, "read-only")
		s.send(http.MethodPost, s.base+"act", shop.discardAll()).want(http.StatusForbidden, "read-only")
	}
	shop.wantUntouched()
}

func TestConsoleRefusesOtherSitesAndHosts(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	config := admin.ConsoleConfig{Authorize: asAda, Hosts: []string{"Ops.example"}}
	s := openSite(t, shop.Env, config)
	for _, header := range [][]string{
		{"Sec-Fetch-Site", "cross-site"},
		{"Sec-Fetch-Site", "same-site"},
		{"Origin", "http://other.example"},
		{"Origin", "http://127.0.0.1:1"},
		{"Origin", "null"},
		// A name that was pointed at this server is, to the browser, the same origin.
		{"Host", "other.example", "Origin", "http://other.example", "Sec-Fetch-Site", "same-origin"},
	} {
		s.send(http.MethodPost, s.base+"act", shop.discardAll(), header...).want(http.StatusForbidden)
	}
	s.get("act?" + shop.discardAll().Encode()).want(http.StatusMethodNotAllowed)
	s.get("confirm?action=discard").want(http.StatusOK)
	shop.wantUntouched()

	handler := consoleOf(t, shop.Env, config)
	arrivedAt := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 80})
	for host, want := range map[string]int{
		"localhost:1": 200, "127.0.0.1": 200, "[::1]:1": 200, "OPS.example:443": 200, "192.0.2.1": 200,
		"other.example": 403, "localhost.other.example": 403, "127.0.0.1.other.example": 403, "ops.example.other.example": 403, "192.0.2.2": 403, "": 403,
	} {
		req, got := httptest.NewRequestWithContext(arrivedAt, http.MethodGet, "/tasks", nil), httptest.NewRecorder()
		req.Host = host
		req.Header.Set("X-Forwarded-Host", "localhost")
		if handler.ServeHTTP(got, req); got.Code != want {
			t.Errorf("Host %q: status %d, want %d", host, got.Code, want)
		}
	}

	page := s.send(http.MethodPost, s.base+"act", shop.discardAll(), "Origin", s.server.URL).want(http.StatusOK, "1 task discarded")
	if policy := page.header.Get("Content-Security-Policy"); !strings.Contains(policy, "frame-ancestors 'none'") || !strings.Contains(policy, "default-src 'none'") {
		t.Errorf("the policy %q lets the page be framed or run scripts", policy)
	}
}

func TestConsoleKeepsUsersTextAsText(t *testing.T) {
	const markup = `"'></pre></title><blink x={{.}}>&amp;#?%/../`
	shop := openBrokenShop(t)
	shop.submit("s"+markup, "tasks.order.<blink>", "k"+markup, markup+"\u202e\x1b[2J")
	shop.await(1, `semel.task_pending WHERE state = 'dead'`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: func(*http.Request) (admin.Access, error) { return admin.Access{Actor: markup}, nil }})

	list := s.get("tasks").want(http.StatusOK, "k"+markup, "s"+markup)
	key := list.follow("href", "key?").want(http.StatusOK, "Payload"+markup+`\u202e\x1b[2J`)
	confirmation := key.follow("data-action", "discard")
	pages := []*webPage{
		list, key, confirmation, list.follow("class", "details"), s.get(""),
		s.get("tasks?error=" + url.QueryEscape(markup)).press(admin.Redrive),
		s.get("tasks?state=" + url.QueryEscape(markup)).want(http.StatusBadRequest),
		s.get("?consumer=" + url.QueryEscape(markup)).want(http.StatusOK),
		s.get("key?key=" + url.QueryEscape(markup)).want(http.StatusNotFound),
		confirmation.confirm("note", markup).want(http.StatusOK, "1 task discarded"),
		s.get("audit").want(http.StatusOK, "note: "+markup),
		s.get("key?key="+url.QueryEscape("k"+markup)).want(http.StatusOK, "discard by "+markup),
	}
	for _, page := range pages {
		if len(page.all("blink")) > 0 || strings.Contains(page.source, "<blink") || strings.ContainsAny(page.source, "\u202e\x1b") {
			t.Errorf("%s holds what a user wrote, unescaped", page.url)
		}
	}
}

func TestConsoleShowsOddPayloads(t *testing.T) {
	shop := openBrokenShop(t)
	payloads := map[string][2]string{
		"binary": {"\xff\x00A", "ff 00 41"},
		"number": {`{"n":12345678901234567890123}`, `"n": 12345678901234567890123`},
		"large":  {strings.Repeat("x", 500_000), "483,616 bytes more"},
		"deep":   {strings.Repeat("[", 5000) + strings.Repeat("]", 5000), "[[[]]]"},
	}
	for key, payload := range payloads {
		shop.submit("", "tasks.order.place", key, payload[0])
	}
	shop.await(len(payloads), `semel.task_pending WHERE state = 'dead'`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	for key, payload := range payloads {
		if page := s.get("key?key="+key).want(http.StatusOK, payload[1]); len(page.source) > 64<<10 {
			t.Errorf("the page of %s has %d bytes", key, len(page.source))
		}
	}
}

func TestConsoleWorksUnderAnyPrefix(t *testing.T) {
	shop := openBrokenShop(t)
	shop.submit("acme", "tasks.order.place", "k1", "{}")
	shop.await(1, `semel.task_pending WHERE state = 'dead'`)
	handler := consoleOf(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	mounted := http.NewServeMux()
	mounted.Handle("/a/tasks/", handler)
	for _, s := range []*site{
		serveSite(t, "/", handler),
		serveSite(t, "/a/tasks", mounted),
		serveSite(t, "/b%20c/", http.StripPrefix("/b c/", handler)),
		serveSite(t, "/d/e:f", http.StripPrefix("/d/e:f", handler)),
	} {
		home := s.get("").want(http.StatusOK, "Needs attention")
		base := strings.TrimSuffix(s.base, "/") + "/"
		seen, todo := map[string]bool{}, []string{home.url.String(), base + "key?key=k1"}
		for ; len(todo) > 0; todo = todo[1:] {
			page := s.send(http.MethodGet, todo[0], nil).want(http.StatusOK)
			for n := range page.root.Descendants() {
				link, _, _ := strings.Cut(attrOf(n, "href")+attrOf(n, "src"), "#")
				if to := page.resolve(link + attrOf(n, "action")); !strings.HasPrefix(to, base) {
					t.Fatalf("%s leads to %s, outside %s", page.url, to, base)
				} else if link != "" && !seen[to] {
					seen[to], todo = true, append(todo, to)
				}
			}
		}
		if !seen[base+"console.css"] || !seen[base+"key?key=k1&scope=acme"] {
			t.Errorf("under %s the links led only to %v", base, seen)
		}
	}
}

func TestConsoleRefusesBadInput(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	s.get("nothing").want(http.StatusNotFound)
	s.get("layout.html").want(http.StatusNotFound)
	for path, want := range map[string]string{
		"?span=1y": "the span must be", "tasks?after=x": "place to continue", "tasks?within=soon": "not a length of time", "tasks?ref=x": "not a ref",
		"tasks?key=%zz": "escape", "key?key=%00": "NUL", "confirm?action=explode": "no action",
		"confirm?action=discard&consumr=other": `no field "consumr"`, "confirm?action=discard&name=pay": `no field "name"`,
	} {
		s.get(path).want(http.StatusBadRequest, want)
	}
	for field, value := range map[string]string{"shown": "", "ref": "", "spread": "-1m", "consumr": "other", "note": strings.Repeat("x", 2000)} {
		form := shop.discardAll()
		form.Set(field, value)
		s.send(http.MethodPost, s.base+"act", form).want(http.StatusBadRequest)
	}
	form := shop.discardAll()
	form.Set("note", strings.Repeat("x", 8<<20))
	s.send(http.MethodPost, s.base+"act", form).want(http.StatusRequestEntityTooLarge)
	shop.wantUntouched()
}
