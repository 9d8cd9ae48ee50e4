package admin_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/net/html"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// site is a console below a prefix, used as a browser without scripts uses it.
type site struct {
	t      *testing.T
	server *httptest.Server
	base   string
}

func asAda(*http.Request) (admin.Access, error) { return admin.Access{Actor: "ada"}, nil }

func consoleOf(t testing.TB, env *testenv.Env, config admin.ConsoleConfig) http.Handler {
	t.Helper()
	a, err := admin.New(admin.Config{Pool: env.Pool, JetStream: env.JS})
	if err != nil {
		t.Fatal(err)
	}
	config.Logger = testenv.Logger(t)
	handler, err := a.Console(config)
	if err != nil {
		t.Fatal(err)
	}
	return handler
}

func serveSite(t *testing.T, prefix string, handler http.Handler) *site {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return &site{t, server, server.URL + prefix}
}

func openSite(t *testing.T, env *testenv.Env, config admin.ConsoleConfig) *site {
	mux := http.NewServeMux()
	mux.Handle("/ops/semel/", consoleOf(t, env, config))
	return serveSite(t, "/ops/semel/", mux)
}

type webPage struct {
	*site
	status int
	header http.Header
	url    *url.URL
	source string
	root   *html.Node
}

// send makes a request. header is names and values.
func (s *site) send(method, address string, form url.Values, header ...string) *webPage {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), method, address, strings.NewReader(form.Encode()))
	if err != nil {
		s.t.Fatal(err)
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	resp, err := s.server.Client().Do(req)
	if err != nil {
		s.t.Fatal(err)
	}
	defer resp.Body.Close()
	body, readErr := io.ReadAll(resp.Body)
	root, err := html.Parse(strings.NewReader(string(body)))
	if err := errors.Join(readErr, err); err != nil {
		s.t.Fatal(err)
	}
	return &webPage{s, resp.StatusCode, resp.Header, resp.Request.URL, string(body), root}
}

func (s *site) get(path string, header ...string) *webPage {
	s.t.Helper()
	return s.send(http.MethodGet, s.base+path, nil, header...)
}

func attrOf(n *html.Node, name string) string {
	for _, a := range n.Attr {
		if a.Key == name {
			return a.Val
		}
	}
	return ""
}

func textOf(n *html.Node) string {
	var b strings.Builder
	for d := range n.Descendants() {
		if d.Type == html.TextNode {
			b.WriteString(d.Data)
		}
	}
	return strings.Join(strings.Fields(b.String()), " ")
}

// all returns the elements with a tag, and with attributes that contain these values.
func (p *webPage) all(tag string, attributes ...string) (found []*html.Node) {
	for n := range p.root.Descendants() {
		matches := n.Type == html.ElementNode && n.Data == tag
		for pair := range slices.Chunk(attributes, 2) {
			matches = matches && strings.Contains(attrOf(n, pair[0]), pair[1])
		}
		if matches {
			found = append(found, n)
		}
	}
	return found
}

func (p *webPage) first(tag string, attributes ...string) *html.Node {
	p.t.Helper()
	found := p.all(tag, attributes...)
	if len(found) == 0 {
		p.t.Fatalf("%s has no <%s> with %q: %s", p.url, tag, attributes, textOf(p.root))
	}
	return found[0]
}

func (p *webPage) resolve(link string) string {
	p.t.Helper()
	to, err := p.url.Parse(link)
	if err != nil {
		p.t.Fatal(err)
	}
	return to.String()
}

// follow opens the first link with such attributes.
func (p *webPage) follow(attributes ...string) *webPage {
	p.t.Helper()
	return p.send(http.MethodGet, p.resolve(attrOf(p.first("a", attributes...), "href")), nil).want(http.StatusOK)
}

// fields is the hidden fields of the page, and these names and values.
func (p *webPage) fields(typed ...string) url.Values {
	values := url.Values{}
	for _, input := range p.all("input", "type", "hidden") {
		if attrOf(input.Parent, "id") != "from" { // That form has the same fields again.
			values.Add(attrOf(input, "name"), attrOf(input, "value"))
		}
	}
	for pair := range slices.Chunk(typed, 2) {
		values.Add(pair[0], pair[1])
	}
	return values
}

// press presses an action's button above a list, with these rows ticked.
func (p *webPage) press(action admin.Action, rows ...int) *webPage {
	p.t.Helper()
	values := p.fields("action", attrOf(p.first("button", "value", string(action)), "value"))
	for _, row := range rows {
		values.Add("ref", attrOf(p.all("input", "type", "checkbox")[row], "value"))
	}
	return p.send(http.MethodGet, p.resolve(attrOf(p.first("form", "class", "rows"), "action")+"?"+values.Encode()), nil).want(http.StatusOK)
}

// confirm submits a confirmation page.
func (p *webPage) confirm(typed ...string) *webPage {
	p.t.Helper()
	return p.send(http.MethodPost, p.resolve(attrOf(p.first("form", "method", "post"), "action")), p.fields(typed...), "Sec-Fetch-Site", "same-origin")
}

func (p *webPage) want(status int, texts ...string) *webPage {
	p.t.Helper()
	text := textOf(p.root)
	if p.status != status {
		p.t.Fatalf("%s: status %d, want %d: %s", p.url, p.status, status, text)
	}
	for _, want := range texts {
		if !strings.Contains(text, want) {
			p.t.Fatalf("%s does not say %q: %s", p.url, want, text)
		}
	}
	return p
}

// brokenShop is a running worker whose tasks die, with their payload as the
// error, until it is mended.
type brokenShop struct {
	*testenv.Env
	t      *testing.T
	mended atomic.Bool
}

func openBrokenShop(t *testing.T) *brokenShop {
	t.Parallel()
	s := &brokenShop{Env: testenv.NewMigrated(t), t: t}
	s.Stream("TASKS", "tasks.>")
	s.Exec(`CREATE TABLE orders (key text NOT NULL)`)
	worker, err := consumer.New(consumer.Config{Pool: s.Pool, JetStream: s.JS, Stream: "TASKS", Name: "shop", Concurrency: 2, Logger: testenv.Logger(t)})
	if err != nil {
		t.Fatal(err)
	}
	consumer.Handle(worker, "tasks.order.>", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[[]byte]) (string, error) {
		if !s.mended.Load() {
			return "", semel.Permanent(fmt.Errorf("cannot take %.200s", task.Data))
		}
		task.Emit("ship", "tasks.ship", "parcel")
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, task.Key)
		return string(task.Data), err
	})
	consumer.Handle(worker, "tasks.ship", func(context.Context, pgx.Tx, *consumer.Task[string]) (string, error) { return "shipped", nil })
	ended := make(chan error, 1)
	go func() { ended <- worker.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := testenv.Receive(t, "the worker's end", ended); err != nil {
			t.Error(err)
		}
	})
	return s
}

func (s *brokenShop) submit(scope, subject, key, payload string) {
	s.t.Helper()
	if err := consumer.Submit(semel.WithScope(s.t.Context(), scope), s.JS, subject, key, []byte(payload)); err != nil {
		s.t.Fatal(err)
	}
}

// kill makes dead tasks with the keys k<from> to k<to>, which then number to.
func (s *brokenShop) kill(from, to int) {
	s.t.Helper()
	for i := from; i <= to; i++ {
		s.submit("", "tasks.order.place", fmt.Sprint("k", i), `{"sku":"a"}`)
	}
	s.await(to, `semel.task_pending WHERE state = 'dead'`)
}

func (s *brokenShop) await(want int, rows string) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(want, " rows in ", rows), func() bool { return s.Count(`SELECT count(*) FROM `+rows) == want })
}
