package console

import (
	"crypto/rand"
	"net/http"
	"regexp"
	"sync"
)

// results holds the pages of the latest actions. The newest takes the place of the oldest.
type results struct {
	mu    sync.Mutex
	pages [64]result
	next  int
}

type result struct {
	id, actor string
	page      []byte
}

// keep returns the page's address. That has the title too, for a copy of the console that lacks the page.
func (r *results) keep(actor, title string, page []byte) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	id := rand.Text()
	r.pages[r.next] = result{id, actor, page}
	r.next = (r.next + 1) % len(r.pages)
	return Link("result", "id", id, "title", title)
}

func (r *results) find(actor, id string) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, kept := range r.pages {
		if kept.id == id && kept.actor == actor {
			return kept.page
		}
	}
	return nil
}

// plainTitle keeps a link from elsewhere from putting an address or a command on the page.
var plainTitle = regexp.MustCompile(`^[\w ,:]{1,60}$`)

func (v *Visit) showResult() error {
	if page := v.server.results.find(v.Access.Actor, v.Form.Get("id")); page != nil {
		v.write(http.StatusOK, page)
		return nil
	}
	title := v.Form.Get("title")
	if !plainTitle.MatchString(title) {
		title = "Result"
	}
	return v.Render(http.StatusOK, title, "forgotten", new(Frame))
}
