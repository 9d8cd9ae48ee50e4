package admin

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/schema"
)

type keyPage struct {
	*Timeline
	// Drawn is the children in the lineage, and Folded the rest.
	Drawn, Folded []Child
}

// Traceable is false for a sent message that no inbox here has. Its key has no timeline to link to.
func (*keyPage) Traceable(child Child) bool { return child.Consumer != "" || child.State != stateSent }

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
	timeline, err := v.admin.Inspect(ctx, v.Form.Get("scope"), key)
	if err != nil {
		return err
	}
	// The search box knows no scope, and what is pasted may have space around it.
	if len(timeline.Events) == 0 && !v.Form.Has("scope") {
		if len(timeline.OtherScopes) == 1 {
			return v.Redirect(console.Link("key", "key", key, "scope", timeline.OtherScopes[0]))
		}
		if trimmed := strings.TrimSpace(key); trimmed != key && len(timeline.OtherScopes) == 0 {
			return v.Redirect(console.Link("key", "key", trimmed))
		}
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
