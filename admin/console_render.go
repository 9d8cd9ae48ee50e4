package admin

import (
	"bytes"
	"embed"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"html/template"
	"maps"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/semel/semel/internal/text"
)

//go:embed console
var consoleFiles embed.FS

// consoleView is what the templates get. A page fills in its own part.
type consoleView struct {
	Access
	Title, Page, Search string
	Problem             string

	Overview *overviewPage
	List     *listPage
	Audit    *auditPage
	Key      *keyPage
	Act      *actPage
	Findings []Finding
	// Records are shown in full, with their actions.
	Records recordCards
}

type recordCards struct {
	Tasks    []Task
	Effects  []Effect
	Messages []Message
}

// actionButtons leads from one record to the confirmation of each action.
type actionButtons struct {
	Ref     string
	Actions []Action
}

// Buttons is empty for a visitor who may not act.
func (v consoleView) Buttons(ref string, actions []Action) actionButtons {
	if v.ReadOnly {
		return actionButtons{}
	}
	return actionButtons{ref, actions}
}

func parseConsoleTemplates() (*template.Template, error) {
	return template.New("").Funcs(template.FuncMap{
		"safe":     text.Safe,
		"clip":     func(s string) string { return text.Clip(s, 240) },
		"lines":    showLines,
		"data":     showData,
		"number":   showNumber,
		"count":    func(n int) string { return showNumber(int64(n)) },
		"plural":   showPlural,
		"age":      func(t time.Time) string { return showDuration(time.Since(t)) },
		"until":    func(t time.Time) string { return showDuration(time.Until(t)) },
		"stamp":    func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") },
		"tone":     toneOf,
		"remedy":   Remedy,
		"wording":  wordingOf,
		"link":     consoleLink,
		"keyLink":  func(scope, key string) string { return "key?" + url.Values{"scope": {scope}, "key": {key}}.Encode() },
		"listPage": func(kind Kind) string { return string(kind) + "s" },
	}).ParseFS(consoleFiles, "console/*.html")
}

// render sends a whole page, or the rest of one that has begun.
func (v *visit) render(status int, title, body string, view consoleView) error {
	return v.send(status, title, view, body, "bottom")
}

// send writes templates, after the top of the page if that is still to come.
func (v *visit) send(status int, title string, view consoleView, parts ...string) error {
	view.Access, view.Title, view.Page = v.access, title, v.page
	if !v.begun {
		parts = append([]string{"top"}, parts...)
	}
	var page bytes.Buffer
	for _, part := range parts {
		if err := v.templates.ExecuteTemplate(&page, part, view); err != nil {
			return err
		}
	}
	if !v.begun {
		v.begun = true
		v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
		v.w.WriteHeader(status)
	}
	_, _ = page.WriteTo(v.w) // The visitor has left.
	return nil
}

// consoleLink is a page with a query of names and values. Empty values are left out.
func consoleLink(page string, pairs ...string) string { return linkWith(page, nil, pairs...) }

func linkWith(page string, base url.Values, pairs ...string) string {
	query := url.Values{}
	maps.Copy(query, base)
	for i := 0; i+1 < len(pairs); i += 2 {
		if query.Del(pairs[i]); pairs[i+1] != "" {
			query.Set(pairs[i], pairs[i+1])
		}
	}
	if len(query) == 0 {
		return "./" + page
	}
	return "./" + page + "?" + query.Encode()
}

// shownBytes is the most of one value that a page shows.
const shownBytes = 16 << 10

// showData lays JSON out, and shows what is not text as a hex dump.
func showData(d Data) string {
	shown, size := d, len(d)
	var laidOut bytes.Buffer
	switch {
	case !utf8.Valid(d):
		shown = d[:min(size, shownBytes/4)]
		laidOut.WriteString(hex.Dump(shown))
	case size > shownBytes:
		shown = bytes.ToValidUTF8(d[:shownBytes], nil)
		laidOut.Write(shown)
	// The layout of deep nesting grows with the square of the depth.
	case bytes.Count(d, []byte("["))+bytes.Count(d, []byte("{")) > 200 || json.Indent(&laidOut, d, "", "  ") != nil:
		laidOut.Write(d)
	}
	s := showLines(laidOut.String())
	if len(shown) < size {
		s += fmt.Sprintf("\n… and %s more", showPlural(size-len(shown), "byte"))
	}
	return s
}

// showLines is [text.Safe] that keeps line breaks and indentation.
func showLines(s string) string {
	lines := strings.Split(strings.TrimRight(s, "\n"), "\n")
	for i, line := range lines {
		lines[i] = text.Safe(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

func showNumber(n int64) string {
	s := strconv.FormatInt(n, 10)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func showPlural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return showNumber(int64(n)) + " " + noun
}

func showDuration(d time.Duration) string {
	switch {
	case d < time.Minute:
		return fmt.Sprintf("%d s", max(d, 0)/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%d h", d/time.Hour)
	}
	return fmt.Sprintf("%d days", d/(24*time.Hour))
}

// toneOf is the style of a state.
func toneOf(state string) string {
	switch state {
	case "done", "sent", string(OK):
		return "good"
	case "dead", "stuck", "rejected", "failed", string(Problem):
		return "bad"
	case "held", "unknown", "conflict", string(Warning):
		return "warn"
	case "running", "retrying", "calling", "sending", "waiting", "undoing":
		return "busy"
	}
	return "plain"
}
