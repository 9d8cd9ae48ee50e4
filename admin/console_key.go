package admin

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/schema"
)

type keyPage struct {
	*Timeline
	// Drawn is the children in the lineage, and Folded the rest.
	Drawn, Folded []Child
}

// ChildLink leads to a child's page.
func (p *keyPage) ChildLink(child Child) string {
	return messageLink(p.Scope, child.Key, child.createdAt)
}

// messageLink leads to the page of a message's key. Only the time finds an old one that no inbox has.
func messageLink(scope, key string, createdAt time.Time) string {
	if createdAt.IsZero() {
		return console.KeyLink(scope, key)
	}
	return console.KeyLink(scope, key) + "&created=" + strconv.FormatInt(createdAt.UnixMicro(), 10)
}

// SentLink is the link of a sent message's key. It is empty for any other record.
func (s summary) SentLink() string {
	if s.State != stateSent {
		return ""
	}
	return messageLink(s.Scope, s.Key, s.CreatedAt)
}

// Erased reports whether some of the key's data has been erased.
func (p *keyPage) Erased() bool {
	return slices.ContainsFunc(p.Events, func(e Event) bool { return e.Detail == schema.Erased })
}

// Unfinished reports whether a signal or a cancel has a task to reach.
func (p *keyPage) Unfinished() bool {
	return len(p.Tasks) > 0 || slices.ContainsFunc(p.Events, func(e Event) bool { return e.State == "queued" })
}

const drawnChildren = 5

func (v *visit) key(ctx context.Context) error {
	key := v.Form.Get("key")
	if strings.TrimSpace(key) == "" {
		return v.Redirect("./")
	}
	var createdAt time.Time
	if micros, err := strconv.ParseUint(v.Form.Get("created"), 10, 56); err == nil {
		createdAt = time.UnixMicro(int64(micros))
	}
	key = v.admin.keyMeant(ctx, key)
	timeline, err := v.admin.timeline(ctx, v.Form.Get("scope"), key, createdAt)
	if err != nil {
		return err
	}
	if len(timeline.Events) == 0 && len(timeline.OtherScopes) == 1 && !v.Form.Has("scope") { // The search box knows no scope.
		return v.Redirect(console.KeyLink(timeline.OtherScopes[0], key))
	}
	status := http.StatusOK
	if len(timeline.Events) == 0 && len(timeline.OtherScopes) == 0 {
		status = http.StatusNotFound
	}
	children := timeline.Children
	drawn := min(len(children), drawnChildren)
	return v.Render(status, text.Clip(key, 60), "key", &consoleView{
		Frame:   console.Frame{Search: key},
		Key:     &keyPage{timeline, children[:drawn], children[drawn:]},
		Records: recordCards{timeline.Tasks, timeline.Effects, timeline.Messages},
	})
}
