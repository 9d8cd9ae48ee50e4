//go:build deployment

package admin_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/chromium"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

// browser is one tab of headless Chromium.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func openBrowser(t *testing.T, address string) browser {
	b := browser{t, chromium.Tab(t, 1360, 1000)}
	b.do(chromedp.Navigate(address))
	return b
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	if err := chromedp.Do(b.ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

// load does what leads to another page, and checks the text that is visible there.
func (b browser) load(step chromedp.Action[chromedp.Void], texts ...string) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, testenv.Timeout)
	defer cancel()
	if _, err := chromedp.RunResponse(ctx, step); err != nil {
		b.t.Fatal(err)
	}
	b.sees(texts...)
}

func (b browser) click(selector string, texts ...string) {
	b.t.Helper()
	b.load(chromedp.Click(chromedp.CSS(selector)), texts...)
}

func (b browser) eval(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	if err != nil {
		b.t.Fatal(err)
	}
	return value
}

func (b browser) sees(texts ...string) {
	b.t.Helper()
	visible := strings.Join(strings.Fields(b.eval("document.body.innerText")), " ")
	for _, text := range texts {
		if !strings.Contains(visible, text) {
			b.t.Fatalf("%s does not show %q: %s", b.eval("location"), text, visible)
		}
	}
}

func TestBrowserSettlesAnUnknownEffect(t *testing.T) {
	t.Parallel()
	lab := parkedcases.New(t)
	c := lab.Park("effect_unknown")
	c.Mend()
	b := openBrowser(t, openSite(t, lab.Env, admin.ConsoleConfig{Authorize: asAda}).base)
	b.sees("Needs attention", "effect_unknown", "with 1 held task")
	if got := b.eval(`document.querySelector(".plot svg").getBoundingClientRect().height`); got != "150" {
		t.Errorf("the chart is %s pixels high: the style sheet did not load", got)
	}
	b.load(chromedp.SendKeys(chromedp.CSS("#search"), c.Key+"\r"), "Lineage", "memo quote", "504 Gateway Timeout")
	b.click(`[data-action="resolve-done"]`, "dry run", "cannot be taken back")
	b.do(chromedp.SendKeys(chromedp.CSS(`[name="output"]`), `"ch-77"`), chromedp.SendKeys(chromedp.CSS(`[name="note"]`), "seen at the bank"))
	b.click("#confirm", "1 effect resolved as done")
	c.AwaitSettled()
	if orders := lab.Count(`SELECT count(*) FROM orders WHERE charge = 'ch-77'`); orders != 1 || c.Charges() != 1 {
		t.Errorf("%d orders and %d charges, want 1 of each", orders, c.Charges())
	}
	b.click(`main a[href="audit"]`, "ada", "seen at the bank")
	b.click(`td a`, "resolve-done by ada", "events.placed")
	b.click(`.brand`, "Nothing waits for a person")
}

func TestBrowserFiltersPagesAndActsInBulk(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 110)
	const script = `<img src=x onerror="document.title='ran'"><script>document.title='ran'</script>`
	shop.submit("", "tasks.order.odd", "odd", script)
	shop.await(111, `semel.task_pending WHERE state = 'dead'`)
	shop.mended.Store(true)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	b := openBrowser(t, s.base+"key?key=odd")
	b.sees(script)
	if got := b.eval(`document.title + " " + document.querySelectorAll("main img, script").length`); got != "odd · Semel 0" {
		t.Errorf("the payload changed the page: %s", got)
	}

	b.click(`nav a[href="tasks"]`)
	b.do(chromedp.SendKeys(chromedp.CSS(`.filter [name="subject"]`), "tasks.*.place"))
	b.click("#filter", "all that match")
	b.click(`[rel="next"]`, "First page")
	b.do(chromedp.Click(chromedp.CSS(`[type="checkbox"]`)))
	b.sees("the ticked rows")
	b.click(`button[value="discard"]`, "Discard: 1 task")
	b.click("#confirm", "1 task discarded")

	b.load(chromedp.Navigate(s.base + "tasks?subject=tasks.*.place"))
	b.click(`button[value="redrive"]`, "Redrive: 109 tasks", "subject tasks.*.place")
	b.do(chromedp.Click(chromedp.CSS("#confirm")))
	testenv.Eventually(t, "the progress to give way to the result", func() bool {
		done, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`location.pathname.endsWith("/result") && document.readyState == "complete"`))
		return done // It fails while the page changes.
	})
	b.load(chromedp.Reload(), "109 tasks redriven")
	shop.await(109, `orders`)
	shop.await(1, `semel.task_pending`)

	b.do(chromedp.EmulateViewport(390, 800))
	for _, path := range []string{"", "tasks", "key?key=odd", "audit"} {
		b.load(chromedp.Navigate(s.base + path))
		if got := b.eval(`document.documentElement.scrollWidth <= innerWidth`); got != "true" {
			t.Errorf("%q is wider than a phone", path)
		}
		const inView = `[...document.querySelectorAll(".records td, .lineage .node")].every(e => e.getBoundingClientRect().right <= innerWidth)`
		if got := b.eval(inView); got != "true" {
			t.Errorf("%q has a record that a phone must scroll sideways to read", path)
		}
	}
}

func TestBrowserCannotPostFromAnotherOrigin(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 1)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		_, _ = fmt.Fprintf(w, `<form method="post" action="%sact"><input name="shown" value="%s"><button name="action" value="discard">Go</button></form>`,
			s.base, shop.discardAll().Get("shown"))
	}))
	t.Cleanup(other.Close)
	openBrowser(t, other.URL).click("button", "came from another site")
	shop.wantUntouched()
}

// The proxy strips its prefix and, as many do by default, names the console's own address as the host.
func TestBrowserOnAPhoneBehindATLSProxy(t *testing.T) {
	d := newDesk(t)
	approvals := d.Approvals()
	approvals.Ask("", "refund-17", parkedcases.Request{Checks: 2})
	d.approveAsBob("refund-17")
	approvals.AwaitEnd("refund-17", "done")
	d.Block(d.Config("bank"), "account-1")
	d.Park("limited")
	d.timedOutCharge(time.Hour)
	console, err := url.Parse(serveSite(t, "", consoleOf(t, d.Env, admin.ConsoleConfig{Authorize: asAda})).base)
	d.must(err)
	proxy := httptest.NewTLSServer(http.StripPrefix("/ops/semel", &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(console) }}))
	t.Cleanup(proxy.Close)
	base := proxy.URL + "/ops/semel/"
	b := openBrowser(t, base)
	b.do(chromedp.EmulateViewport(390, 800))
	fits := func(name string) {
		t.Helper()
		const outside = `[...document.querySelectorAll("main :is(td, .node, .twig, button, .button, .notice)")]
			.filter(e => e.getBoundingClientRect().right > innerWidth).map(e => e.innerText).join(" | ")`
		if got := b.eval(outside); got != "" || b.eval(`document.documentElement.scrollWidth <= innerWidth`) != "true" {
			t.Errorf("%s is wider than a phone: %s", name, got)
		}
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		d.must(err)
		d.must(os.WriteFile(filepath.Join(t.ArtifactDir(), name+".png"), picture, 0o600))
	}
	for name, path := range map[string]string{
		"overview": "", "key": "key?key=refund-17", "tree": "tree?key=refund-17", "cancel": "cancel?key=k", "sent": "messages?state=sent",
		"queued": "key?key=post-2", "tasks": "tasks", "doctor": "doctor", "schedules": "schedules",
	} {
		b.load(chromedp.Navigate(base + path))
		fits(name)
	}

	b.load(chromedp.Navigate(base + "effects?consumer=shop"))
	b.click(`button[value="resolve-absent"]`, "takes effect at")
	fits("absent")
	b.click(`.back`)
	if got := b.eval("location"); got != base+"effects?consumer=shop" {
		t.Errorf("going back led to %s", got)
	}
	b.click(`button[value="resolve-done"]`, `"id" (a string)`)
	b.click("#confirm", "it needs an output")
	fits("refused")
	b.do(chromedp.SendKeys(chromedp.CSS(`[name="output"]`), `{"id":"ch_1"}`))
	b.click("#confirm", "1 effect resolved as done")
	fits("result")
	b.load(chromedp.Reload(), "1 effect resolved as done")
	if got := b.eval("location"); !strings.HasPrefix(got, base+"result?") {
		t.Errorf("the result is at %s", got)
	}
}
