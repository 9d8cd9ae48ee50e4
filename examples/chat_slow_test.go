//go:build slow || deployment

package examples_test

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/semel/semel/internal/testing/chromium"
	"github.com/semel/semel/internal/testing/testenv"
)

type chatPage struct {
	t   *testing.T
	tab context.Context
}

func (p chatPage) do(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	must(p.t, chromedp.Do(p.tab, steps...))
}

func onPage[T any](p chatPage, expression string) T {
	p.t.Helper()
	value, err := chromedp.Run(p.tab, chromedp.Evaluate[T](expression))
	must(p.t, err)
	return value
}

func (p chatPage) lines() []string {
	return onPage[[]string](p, `[...document.querySelectorAll("#lines p")].map(p => p.className + ": " + p.innerText)`)
}

func (p chatPage) say(text string) {
	p.t.Helper()
	testenv.Eventually(p.t, "the input to be free", func() bool { return !onPage[bool](p, `document.querySelector("input").readOnly`) })
	p.do(chromedp.SendKeys(chromedp.CSS("input"), text+"\r"))
}

// await waits until the page has n lines, of which the last ends in these words.
func (p chatPage) await(n int, ending string) (lines []string) {
	p.t.Helper()
	testenv.Eventually(p.t, fmt.Sprintf("line %d to end in %q", n, ending), func() bool {
		lines = p.lines()
		return len(lines) == n && strings.HasSuffix(strings.TrimSpace(lines[n-1]), ending)
	})
	return lines
}

func (p chatPage) reload() {
	p.t.Helper()
	_, err := chromedp.RunResponse(p.tab, chromedp.Reload())
	must(p.t, err)
}

func TestChatInABrowserSurvivesAReloadAndAKill(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="document.title='ran'"><script>document.title='ran'</script> &amp; <b>bold</b>`
	env := testenv.New(t)
	web := newFleet(t, env, "chat", "-role", "web", "-listen", "127.0.0.1:0")
	web.start(1)
	var address string
	web.await("the page's address", func() bool {
		address = regexp.MustCompile(`http://127\.0\.0\.1:\d+`).FindString(web.copies[0].Output())
		return address != ""
	})
	worker := []string{"-role", "worker", "-lease", "4s", "-pace", "10ms"}
	doomed := newFleet(t, env, "chat", append([]string{"-stall-at", "STALL"}, worker...)...)
	doomed.start(1)
	p := chatPage{t, chromium.Tab(t, 390, 700)}
	p.do(chromedp.Navigate(address))

	p.say(markup)
	first := p.await(2, "enough.")
	if !strings.Contains(first[1], markup) {
		t.Fatalf("the model's markup is not shown as text: %q", first)
	}

	p.say("up to here STALL and onward")
	halfSaid := p.await(4, "up to here")
	p.reload()
	if again := p.await(4, "up to here"); !slices.Equal(again, halfSaid) {
		t.Fatalf("after a reload the page has %q, and before it had %q", again, halfSaid)
	}

	doomed.kill(1)
	heir := newFleet(t, env, "chat", worker...)
	heir.start(1)
	p.await(4, "enough.")
	p.say("bye")
	testenv.Eventually(t, "the commit to show", func() bool { return onPage[string](p, `document.querySelector("#status").innerText`) == "Committed" })

	committed := web.column(`SELECT who || ': ' || text FROM chat_lines ORDER BY place`)
	if len(committed) != 6 || committed[1] != first[1] || strings.HasPrefix(committed[3], halfSaid[3]) {
		t.Fatalf("want three turns, with the first answer kept and the second made anew: %q", committed)
	}
	if got := p.lines(); !slices.Equal(got, committed) {
		t.Errorf("the page has %q, and the table %q", got, committed)
	}
	if got := onPage[string](p, `document.title + " " + document.querySelectorAll("#lines p *").length`); got != "Semel chat 0" {
		t.Errorf("the markup has changed the page: %s", got)
	}
	p.reload()
	if got := p.await(6, "now."); !slices.Equal(got, committed) {
		t.Errorf("a late reader has %q, and the table %q", got, committed)
	}
	web.drain()
	heir.drain()
}
