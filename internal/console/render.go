package console

import (
	"bytes"
	"embed"
	"fmt"
	"html/template"
	"maps"
	"net/http"
	"net/url"
	"time"

	"github.com/semel/semel/internal/kit/text"
)

//go:embed pages
var files embed.FS

// A View is what the templates get: a struct that embeds [Frame].
type View interface{ frame() *Frame }

// Frame is what the layout shows on every page.
type Frame struct {
	Access
	Title, Page, Search string
	Problem             string
	// MoveTo is where the browser goes once the page has ended.
	MoveTo string
}

func (f *Frame) frame() *Frame { return f }

// parseTemplates takes kinds and actions as any, because their types are admin's.
func parseTemplates(remedy func(string) string) (*template.Template, error) {
	return template.New("").Funcs(template.FuncMap{
		"safe":     text.Safe,
		"clip":     func(s string) string { return text.Clip(s, 240) },
		"lines":    showLines,
		"phrases":  showPhrases,
		"data":     showData,
		"number":   showNumber,
		"count":    func(n int) string { return showNumber(int64(n)) },
		"plural":   showPlural,
		"age":      func(t time.Time) string { return showDuration(time.Since(t)) },
		"until":    func(t time.Time) string { return showDuration(time.Until(t)) },
		"seconds":  text.Seconds,
		"took":     text.Took,
		"schedule": text.Schedule,
		"stamp":    func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") },
		"tone":     toneOf,
		"remedy":   remedy,
		"wording":  func(action any) Wording { return WordingOf(fmt.Sprint(action)) },
		"link":     Link,
		"keyLink":  KeyLink,
		"listPage": func(kind any) string { return fmt.Sprint(kind) + "s" },
	}).ParseFS(files, "pages/*.html")
}

// Render sends a whole page, or the rest of one that has begun. The page of an action
// that succeeded gets an address of its own, so that reloading it does not act again.
func (v *Visit) Render(status int, title, body string, view View) error {
	if v.r.Method != http.MethodPost || status != http.StatusOK {
		return v.send(status, title, view, body, "bottom")
	}
	page, err := v.draw(title, view, "top", body, "bottom")
	if err != nil {
		return err
	}
	address := v.server.results.keep(v.Access.Actor, title, page)
	if !v.begun {
		return v.Redirect(address)
	}
	view.frame().MoveTo = address // The status has gone out with the progress.
	return v.send(status, title, view, body, "bottom")
}

// Progress sends one part of a page at once, for a visitor who is waiting for the rest.
func (v *Visit) Progress(title, part string, view View) {
	if v.send(http.StatusOK, title, view, part) == nil {
		_ = http.NewResponseController(v.w).Flush() // Behind a buffer the result still comes.
	}
}

// send writes templates, after the top of the page if that is still to come.
func (v *Visit) send(status int, title string, view View, parts ...string) error {
	if !v.begun {
		parts = append([]string{"top"}, parts...)
	}
	page, err := v.draw(title, view, parts...)
	if err == nil {
		v.write(status, page)
	}
	return err
}

func (v *Visit) draw(title string, view View, parts ...string) ([]byte, error) {
	frame := view.frame()
	frame.Access, frame.Title, frame.Page = v.Access, title, v.page
	var page bytes.Buffer
	for _, part := range parts {
		if err := v.server.templates.ExecuteTemplate(&page, part, view); err != nil {
			return nil, err
		}
	}
	return page.Bytes(), nil
}

func (v *Visit) write(status int, page []byte) {
	if !v.begun {
		v.begun = true
		v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
		v.w.WriteHeader(status)
	}
	_, _ = v.w.Write(page) // The visitor has left.
}

// KeyLink leads to a key's page. It names the scope even if that is empty, or the page would search all.
func KeyLink(scope, key string) string {
	return "key?" + url.Values{"scope": {scope}, "key": {key}}.Encode()
}

// Link is a page with a query of names and values. Empty values are left out.
func Link(page string, pairs ...string) string { return linkWith(page, nil, pairs...) }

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
