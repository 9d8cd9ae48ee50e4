package httpmemo_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/semel/semel/effect/httpmemo"
)

func TestAUserAddsAFormat(t *testing.T) {
	m := newModel(t, echo)
	m.memos.Judge = func(part httpmemo.Part) httpmemo.Verdict {
		if string(part.Data) == "bug" {
			panic("bug")
		}
		return map[string]httpmemo.Verdict{
			"word": httpmemo.More, "tool": httpmemo.Hold, "reason": httpmemo.MayEnd, "end": httpmemo.Last,
			"sorry": httpmemo.Failed, `{"error":"harmless"}`: httpmemo.Last, "odd": 99,
		}[string(part.Data)]
	}
	for name, c := range map[string]struct{ body, shown, problem string }{
		"whole":     {sse("word", "end", "more"), sse("word", "end"), ""},
		"may end":   {sse("word", "reason"), sse("word", "reason"), ""},
		"overruled": {sse(`{"error":"harmless"}`), sse(`{"error":"harmless"}`), ""},
		"built in":  {word, word, "before it was whole"},
		"cut":       {sse("word", "tool", "word"), sse("word"), "before it was whole"},
		"failed":    {sse("word", "sorry", "end"), sse("word"), "reports an error"},
		"panic":     {sse("bug"), "", "Judge panicked"},
		"odd":       {sse("odd"), "", "no Verdict"},
	} {
		before := m.stored()
		got, err := m.ask(name, events, c.body)
		if whole := c.problem == ""; got != c.shown || whole != (err == nil) || whole != (m.stored() > before) {
			t.Errorf("%s: got %q, %v", name, got, err)
		} else if !whole && !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAUserAddsARequestForAToken(t *testing.T) {
	m := newModel(t, echo)
	m.memos.IsTokenRequest = func(req *http.Request) bool { return req.URL.Path == "/login" }
	if got := m.send(httpmemo.Name(m.run(), "turn"), sent{path: "/login", body: "secret"}); got != "secret" || m.stored() > 0 {
		t.Errorf("%d memos after %q", m.stored(), got)
	}
}
